"""Settings of the `prefix` commands. This module does not import torch."""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

import click

from emkit_shared.pipe.cli import combine_options
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row

RANDOM_INIT = "random"


class Recipe(NamedTuple):
    """The default hyperparameters for one optimiser."""

    relative_lr: float
    batch_answers: int
    schedule: str
    warmup: int
    max_steps: int  # The step limit if --steps is not set.
    check_every: int  # The number of steps between early-stopping checks if --steps is not set.


# Default hyperparameters per optimiser. Muon needs warmup: a first step at its peak rate can ruin the whole run.
# `relative_lr` must be a float, as click parses it, so that an explicit default value gives the same settings hash.
RECIPES = {"muon": Recipe(10.0, 1, "linear", 30, 500, 50), "adamw": Recipe(0.2, 4, "cooldown", 0, 3000, 25)}
# Runs with fewer steps default to AdamW, because Muon's loss can spike early and needs this many steps to recover.
MIN_MUON_STEPS = 100


@dataclass(frozen=True)
class TargetOptions:
    objective: str = "ce"
    teacher: str | None = None
    heldout_questions: int | None = None
    heldout_answers: int = 256


@dataclass(frozen=True)
class TrainSettings:
    """The hyperparameters of `prefix train`. `with_defaults` resolves the None values that depend on the optimiser."""

    k: int = 16
    lr: float | None = None
    relative_lr: float | None = None
    steps: int | None = None
    init: str = RANDOM_INIT
    batch_questions: int = 16
    batch_answers: int | None = None
    keep: str | None = None
    schedule: str | None = None
    warmup: int | None = None
    weight_decay: float | None = None
    clip: float = 1.0
    eval_every: int | None = None
    keep_every: int | None = None
    optimizer: str | None = None

    def __post_init__(self) -> None:
        if self.lr and self.relative_lr:
            raise UserError("Give --lr or --relative-lr, not both.")

    @property
    def selects_by_loss(self) -> bool:
        """Whether the run uses early stopping or --keep best, both of which need a validation loss."""
        return self.steps is None or self.keep == "best"

    @property
    def default_optimizer(self) -> str:
        """Return "adamw" for a run of fewer than `MIN_MUON_STEPS` steps, otherwise "muon".

        With --lr, --relative-lr or --weight-decay, always return "muon": values tuned for Muon would not suit AdamW.
        """
        is_short = 0 < (self.steps or 0) < MIN_MUON_STEPS
        has_update_size = any(value is not None for value in (self.lr, self.relative_lr, self.weight_decay))
        return "adamw" if is_short and not has_update_size else "muon"

    def with_defaults(self, optimizer: str) -> "TrainSettings":
        recipe = RECIPES[optimizer]
        return replace(
            self,
            optimizer=optimizer,
            relative_lr=None if self.lr else self.relative_lr or recipe.relative_lr,
            batch_answers=self.batch_answers or recipe.batch_answers,
            schedule=self.schedule or recipe.schedule,
            warmup=min(recipe.warmup, (self.steps or recipe.max_steps) // 2) if self.warmup is None else self.warmup,
            weight_decay=self.weight_decay or 0.0,
            eval_every=self.eval_every or recipe.check_every,
            keep=self.keep or ("best" if self.steps is None else "last"),
        )

    def to_job_settings(self) -> Row:
        """Return the settings for the job id. `optimizer` is omitted if "adamw", to keep older job ids valid."""
        return {name: value for name, value in asdict(self).items() if (name, value) != ("optimizer", "adamw")}


target_options = combine_options(
    click.option(
        "--objective",
        type=click.Choice(["ce", "kl"]),
        default=TargetOptions.objective,
        help="Cross-entropy on the answer tokens, or KL divergence from the full distribution of --teacher.",
    ),
    click.option("--teacher", metavar="ADAPTER", help="For --objective kl: a LoRA adapter of the same model."),
    click.option(
        "--heldout-questions",
        type=click.IntRange(0),
        help="Questions to hold out, the same at every seed.  [default: a tenth, up to 32; none with --eval]",
    ),
    click.option(
        "--heldout-answers",
        type=click.IntRange(1),
        default=TargetOptions.heldout_answers,
        help="Maximum number of answers for the held-out loss.",
    ),
)
