"""The options shared by `sft` and `prefix`. This module does not import torch."""

from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

from emkit_shared.model.options import (
    ModelOptions,
    compile_option,
    model_options,
    prompt_modifier_options,
    rendering_options,
    split_model_option,
)
from emkit_shared.pipe import cli
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.params import param_option
from emkit_shared.rows.schema import PROMPT_MODIFIERS

_FILE, _SEED = click.Path(dir_okay=False, path_type=Path), click.IntRange(0, 2**63 - 1)


@dataclass(frozen=True, kw_only=True)
class JobOptions(ModelOptions):
    """The parsed values of the command-line options that all training commands share."""

    files: tuple[Path, ...]
    out: Path
    condition: str | None = None
    eval_file: Path | None = None
    question_template: str | None = None
    prefill: str | None = None
    # The --param labels, which do not affect the job id.
    params: Row = field(default_factory=dict)
    seed: int = 42
    compiled: bool | None = None
    allow_incomplete: bool = False
    mix_conditions: bool = False
    overwrite: bool = False
    finish_stored: bool = False
    checkpoint_seconds: float = 120
    wandb: bool = False

    @property
    def condition_name(self) -> str:
        return self.condition or self.out.resolve().name

    @property
    def prompt_modifiers(self) -> dict[str, str]:
        """The --question-template and --prefill values that are set, keyed by field name with a "train_" prefix."""
        return {f"train_{name}": value for name in PROMPT_MODIFIERS if (value := getattr(self, name))}


def _require_wandb(context: click.Context, option: click.Parameter, enabled: bool) -> bool:
    if enabled and find_spec("wandb") is None:
        raise click.ClickException("--wandb needs the wandb package. Install this tool with its [wandb] extra.")
    return enabled


def make_out_option(required: bool = True) -> Any:
    path_type = click.Path(file_okay=False, path_type=Path)
    return click.option("--out", required=required, type=path_type, help="Output directory.")


job_options = cli.combine_options(
    cli.input_files,
    click.option("--condition", metavar="NAME", help="Condition name in the record.  [default: the name of --out]"),
    param_option,
    click.option("--eval", "eval_file", type=_FILE, help="Rows to compute the held-out loss on."),
    click.option("--seed", type=_SEED, default=JobOptions.seed, help="Seed for initialisation and data order."),
    model_options,
    rendering_options,
    prompt_modifier_options,
    compile_option,
    split_model_option,
    cli.allow_incomplete_option,
    click.option("--mix-conditions", is_flag=True, help="Accept answers sampled from several conditions."),
    cli.overwrite_option,
    click.option(
        "--finish-stored",
        is_flag=True,
        help="Resume or reuse an --out directory written by emkit 0.2.0 or earlier. Uses that release's held-out "
        "split, and selects weights by held-out loss as it did.",
    ),
    click.option(
        "--checkpoint-seconds",
        type=cli.FiniteFloatRange(0),
        default=JobOptions.checkpoint_seconds,
        help="Interval between the checkpoints that a rerun resumes from.",
    ),
    click.option("--wandb", is_flag=True, callback=_require_wandb, help="Log metrics to the project in WANDB_PROJECT."),
)


def make_optimizer_options(defaults: object, **default_descriptions: str) -> Any:
    """Return the optimiser's click options. `defaults` has their defaults; `default_descriptions`, text for --help."""

    def make_option(name: str, param_type: click.ParamType, text: str, metavar: str | None = None) -> Any:
        text += f"  [default: {default_descriptions[name]}]" if name in default_descriptions else ""
        flag = f"--{name.replace('_', '-')}"
        return click.option(flag, type=param_type, default=getattr(defaults, name), metavar=metavar, help=text)

    schedule_help = "Learning rate schedule. cooldown is constant, then decays to zero over the last 30% of the steps."
    snapshot_help = "Also save OUT/step-0, OUT/step-N, ... as conditions, listed in OUT/conditions.jsonl."
    return cli.combine_options(
        make_option("schedule", click.Choice(["constant", "cooldown", "linear", "cosine"]), schedule_help),
        make_option("warmup", click.IntRange(0), "Learning rate warmup steps."),
        make_option("weight_decay", cli.FiniteFloatRange(0), "Decoupled weight decay, as in AdamW."),
        make_option("clip", cli.FiniteFloatRange(0), "Maximum gradient norm; 0 disables clipping."),
        make_option("eval_every", click.IntRange(1), "Steps between evaluations of the held-out loss."),
        make_option("keep_every", click.IntRange(1), snapshot_help, metavar="STEPS"),
    )
