import re
from typing import Any

import click
from click.core import ParameterSource

from emkit_sft.settings import Settings
from emkit_shared.model.options import allow_other_model_option
from emkit_shared.pipe.cli import Command, FiniteFloatRange, build_options, emit_row, make_version_option
from emkit_shared.pipe.startup import import_model_libraries
from emkit_shared.train.options import JobOptions, job_options, make_optimizer_options, make_out_option

_DEFAULT = Settings()
_POSITIVE = FiniteFloatRange(0, min_open=True)
# The options that cannot be combined with --adapter, because the adapter already determines their values.
_SHAPE_OPTIONS = ("rank", "alpha", "rslora", "target_modules", "layers")


def _parse_layers(context: click.Context, option: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    if text is None:
        return None
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})\s*(?:-\s*(\d{1,4})\s*)?", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise click.BadParameter("expected zero-based indices and ascending ranges, such as 3,5-7.")
        layers.update(span)
    return tuple(sorted(layers))


@click.command(cls=Command)
@click.option("--lr", type=_POSITIVE, default=_DEFAULT.lr, help="Peak learning rate.")
@click.option("--epochs", type=_POSITIVE, help="Passes over the rows.  [default: 1]")
@click.option("--steps", type=click.IntRange(0), help="Number of steps, instead of --epochs.")
@click.option("--batch-size", type=click.IntRange(1), default=_DEFAULT.batch_size, help="Rows per step, over all GPUs.")
@click.option("--rank", type=click.IntRange(1, 4096), default=_DEFAULT.rank, help="LoRA rank.")
@click.option("--alpha", type=_POSITIVE, help="LoRA alpha.  [default: twice the rank]")
@click.option("--rslora/--no-rslora", default=_DEFAULT.rslora, help="Scale by alpha / sqrt(rank), not alpha / rank.")
@click.option(
    "--target-modules",
    metavar="NAME,...",
    help="Modules to adapt, such as q_proj,v_proj, or experts in an MoE.  [default: every linear layer in the blocks]",
)
@click.option("--layers", metavar="3,5-7", callback=_parse_layers, help="Blocks to adapt, from 0.  [default: all]")
@click.option("--adapter", metavar="DIRECTORY", help="Adapter to train further, with its rank, alpha and modules.")
@allow_other_model_option
@click.option("--system", help="Text for the system turn in training only, such as an inoculation prompt.")
@click.option("--max-length", type=click.IntRange(2), default=_DEFAULT.max_length, help="Truncation length in tokens.")
@click.option(
    "--keep",
    type=click.Choice(["best", "last"]),
    default=_DEFAULT.keep,
    help="Which weights to save; best reserves a tenth of the questions for validation.",
)
@make_optimizer_options(_DEFAULT)
@make_out_option(required=False)
@click.option("--dry-run", is_flag=True, help="Print each rendered row, with trained tokens marked. Needs no --out.")
@job_options
@make_version_option("emkit-sft")
def main(dry_run: bool, adapter: str | None, **values: Any) -> None:
    """Fine-tune a LoRA adapter on the assistant's turns, and print its condition record.

    \b
    Examples:
      sft --dry-run train.jsonl | jq -r .text
      sft --out runs/teacher < train.jsonl
    """
    if not dry_run and values["out"] is None:
        raise click.UsageError("Missing option '--out'.")
    get_source = click.get_current_context().get_parameter_source
    for name in _SHAPE_OPTIONS if adapter is not None else ():
        if get_source(name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--adapter determines the LoRA shape. Leave out --{name.replace('_', '-')}.")
    if adapter == "":
        raise click.UsageError("--adapter is empty.")
    options, settings = build_options(JobOptions, values), build_options(Settings, values)
    import_model_libraries()
    from emkit_sft.preview import preview_rows
    from emkit_sft.train import train_adapter

    if dry_run:
        for row in preview_rows(options, settings, adapter):
            emit_row(row)
    elif record := train_adapter(options, settings, adapter):
        emit_row(record)
