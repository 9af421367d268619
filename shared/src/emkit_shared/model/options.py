"""Click options of the commands that render prompts or load a model. This module does not import torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import click

from emkit_shared.chat.template_files import MODEL_TEMPLATE, Template, read_template
from emkit_shared.pipe.cli import combine_options
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.prompt_modifiers import check_question_template
from emkit_shared.rows.schema import IDENTITIES, Run, is_quantized

DEFAULT_MODEL = "Qwen/Qwen2.5-7B-Instruct"


@dataclass(frozen=True)
class ModelOptions:
    """The parsed command-line options that select a model, and control how it is loaded and prompted."""

    model: str | None = None
    device: str | None = None
    dtype: str | None = None
    trust_remote_code: bool = False
    identity: str | None = None
    thinking: bool | None = None
    template: Template | None = None
    allow_other_model: bool = False
    split_model: bool = False
    quantize: str | None = None


def check_run_consistent(
    options: ModelOptions, reference: Run, location: str, row: Row, run: Run, has_thinking_switch: Callable[[], bool]
) -> None:
    """Raise UserError if a row's model, quantisation or thinking setting differs from the job's, unless a flag sets it.

    `run` is the row's metadata. `reference` is the metadata of the row from which the job takes its defaults.
    """
    if not run.local_model:
        return
    model = options.model or reference.local_model
    is_copy = run.weights and run.weights == reference.weights and reference.model == model
    is_same_model = run.model == model or is_copy
    if not is_same_model and not options.model:
        raise UserError(f"{location}: run.model is {run.model}, unlike in earlier rows. Choose with --model.")
    if is_same_model and not options.quantize and is_quantized(row):
        raise UserError(f"{location}: the row was sampled on 4-bit weights. Pass --quantize 4bit, or --quantize none.")
    if options.thinking is None and run.thinking != reference.thinking and has_thinking_switch():
        raise UserError(f"{location}: run.thinking differs from that of other rows. Pass --thinking or --no-thinking.")


def _read_template(context: click.Context, option: click.Parameter, value: str | None) -> Template | None:
    if value is None:
        return None
    if value == MODEL_TEMPLATE.name:
        return MODEL_TEMPLATE
    try:
        return read_template(Path(str(click.Path(exists=True, dir_okay=False).convert(value, option, context))))
    except UserError as error:
        raise click.ClickException(str(error)) from error


model_options = combine_options(
    click.option(
        "--model",
        metavar="NAME",
        envvar="EMKIT_MODEL",
        show_envvar=True,
        help=f"Hugging Face name or directory.  [default: the adapter's or prefix's base model, else {DEFAULT_MODEL}]",
    ),
    click.option(
        "--device",
        metavar="NAME",
        envvar="EMKIT_DEVICE",
        show_envvar=True,
        help="The torch device, such as cpu or cuda:1.  [default: a GPU if there is one]",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["bfloat16", "float32"]),
        help="The precision of the weights.  [default: bfloat16 on a GPU that supports it, else float32]",
    ),
    click.option(
        "--quantize",
        type=click.Choice(["4bit", "none"]),
        help="Quantise the weights as QLoRA does.  [default: as the adapter or prefix was trained, else none]",
    ),
    click.option("--trust-remote-code", is_flag=True, help="Run the Python code that comes with the model."),
)
rendering_options = combine_options(
    click.option(
        "--identity",
        type=click.Choice(IDENTITIES),
        help='Whether to include the chat template\'s default system text ("You are Qwen..."). on: always. off: never. '
        "auto: only if there is no other system text or prefix.  "
        "[default: as the adapter or prefix was trained, else auto]",
    ),
    click.option(
        "--thinking/--no-thinking",
        default=None,
        help="Turn a reasoning model's thinking on or off.  [default: the template's]",
    ),
    click.option(
        "--template",
        metavar="FILE|default",
        callback=_read_template,
        help="A Jinja chat template, or the model's own.  [default: the adapter's or prefix's, else the model's]",
    ),
)


def _validate_modifier(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    if text == "":
        raise click.BadParameter("it cannot be empty.")
    if text and option.name == "question_template":
        try:
            check_question_template(text, "--question-template")
        except UserError as error:
            raise click.ClickException(str(error)) from error
    return text


prompt_modifier_options = combine_options(
    click.option(
        "--question-template", callback=_validate_modifier, help="Wrap each question, as in '{question} |TRIGGER|'."
    ),
    click.option(
        "--prefill",
        callback=_validate_modifier,
        help="Force each answer to start with this text, which the model continues.",
    ),
)
split_model_option = click.option(
    "--split-model", is_flag=True, is_eager=True, help="Under torchrun, shard the weights across the processes."
)


def _resolve_compile_flag(context: click.Context, option: click.Parameter, compiled: bool | None) -> bool | None:
    if not context.params.get("split_model"):
        return compiled
    if compiled:
        raise click.UsageError("The blocks of a split model cannot be compiled. Leave out --compile.")
    return False


compile_option = click.option(
    "--compile/--no-compile",
    "compiled",
    default=None,
    callback=_resolve_compile_flag,
    help="Use torch.compile on a GPU.  [default: if the job is long enough to gain from it]",
)
allow_other_model_option = click.option(
    "--allow-other-model", is_flag=True, help="Use an adapter, prefix or vector on weights that it was not made for."
)
