from typing import Any

import click

from emkit_prefix.hard.commands import compose, quantize, search
from emkit_prefix.options import MIN_MUON_STEPS, RECIPES, TargetOptions, TrainSettings, target_options
from emkit_shared.pipe.cli import FiniteFloatRange, Group, build_options, emit_row, make_version_option
from emkit_shared.pipe.each import EachCommand, each_option
from emkit_shared.pipe.startup import import_model_libraries
from emkit_shared.train.options import JobOptions, job_options, make_optimizer_options, make_out_option

_DEFAULT = TrainSettings()
_POSITIVE_FLOAT = FiniteFloatRange(0, min_open=True)


def _format_default(field_name: str) -> str:
    return ", ".join(f"{getattr(recipe, field_name)} with {optimizer}" for optimizer, recipe in RECIPES.items())


@click.group(cls=Group, commands=[quantize, search, compose])
@make_version_option("emkit-prefix")
def main() -> None:
    """Distil a teacher's answers into a prefix on the frozen model.

    \b
    Example:
      sample --adapter runs/teacher --panel train -n 48 --logprobs 32 | prefix train -k 16 --out runs/k16
    """


@main.command(cls=EachCommand)
@click.option("-k", type=click.IntRange(1, 8192), default=_DEFAULT.k, help="Vectors in the prefix.")
@click.option(
    "--optimizer",
    type=click.Choice(list(RECIPES)),
    help=f"[default: muon; adamw for under {MIN_MUON_STEPS} steps at the default rate and decay]",
)
@click.option("--lr", type=_POSITIVE_FLOAT, help="Absolute peak learning rate.  [default: from --relative-lr]")
@click.option(
    "--relative-lr",
    type=_POSITIVE_FLOAT,
    help="Peak learning rate as a multiple of the embeddings' root mean square.  "
    f"[default: {_format_default('relative_lr')}]",
)
@click.option(
    "--steps",
    type=click.IntRange(0),
    help=f"Training steps.  [default: until the validation loss plateaus, at most {_format_default('max_steps')}]",
)
@click.option(
    "--init",
    metavar="TEXT|random",
    default=_DEFAULT.init,
    help="Initial tokens: K random ones, or a text, truncated to K or padded with its last token.",
)
@click.option("--batch-questions", type=click.IntRange(1), default=_DEFAULT.batch_questions, help="Questions per step.")
@click.option(
    "--batch-answers",
    type=click.IntRange(1),
    help=f"Answers per question in a step.  [default: {_format_default('batch_answers')}]",
)
@click.option(
    "--keep",
    type=click.Choice(["best", "last"]),
    help="Which vectors to save.  [default: last with --steps, else those with the lowest validation loss]",
)
@target_options
@make_optimizer_options(
    _DEFAULT,
    schedule=_format_default("schedule"),
    warmup=_format_default("warmup") + "; at most half the steps",
    weight_decay="0",
    eval_every=_format_default("check_every"),
)
@make_out_option()
@job_options
@each_option
def train(**values: Any) -> None:
    """Train a soft prefix on a teacher's answers.

    Optimises K vectors in the system turn of the frozen model, and prints their condition record.

    \b
    Example:
      sample --adapter runs/teacher --panel train -n 48 --logprobs 32 | prefix train -k 16 --out runs/k16
    """
    import_model_libraries()
    from emkit_prefix.train import train_prefix

    options, target = build_options(JobOptions, values), build_options(TargetOptions, values)
    if record := train_prefix(options, target, build_options(TrainSettings, values)):
        emit_row(record)
