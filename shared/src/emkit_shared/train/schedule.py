"""A training run's length, optimiser settings, learning rate schedule and early stopping rule."""

from dataclasses import dataclass
from math import ceil, cos, pi, sqrt
from statistics import fmean, variance

# The `cooldown` schedule decays the learning rate to zero over this final fraction of the steps.
COOLDOWN_FRACTION = 0.3
# Early stopping ends a run once doubling the step count lowers the validation loss by less than this many nats.
PLATEAU_THRESHOLD = 0.01
_MIN_CHECKS = 3


@dataclass(frozen=True)
class Schedule:
    steps: int
    # The learning rate curve after warmup: "constant", "cooldown", "linear" or "cosine".
    lr_shape: str
    warmup: int
    weight_decay: float
    clip: float
    eval_every: int
    # Steps between early stopping checks. If set, `steps` is only an upper limit.
    check_every: int | None = None
    keep_best: bool = False
    # Steps between snapshots, each of which is saved as a separate condition.
    keep_every: int | None = None
    optimizer: str = "adamw"

    def get_lr_multiplier(self, step: int, last_step: int) -> float:
        """Return the fraction of the peak learning rate for the zero-based `step`, in a run of `last_step` steps."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        remaining = (last_step - step) / (last_step - self.warmup)
        return {
            "constant": 1.0,
            "cooldown": min(1.0, (last_step - step) / (COOLDOWN_FRACTION * last_step)),
            "linear": remaining,
            "cosine": (1 - cos(pi * remaining)) / 2,
        }[self.lr_shape]

    def is_validation_step(self, step: int, last_step: int) -> bool:
        """Return whether to compute the validation loss after `step`, for early stopping or --keep best."""
        return step % (self.check_every or self.eval_every) == 0 or step == last_step

    def is_evaluation_step(self, step: int, last_step: int) -> bool:
        is_due = any(interval and step % interval == 0 for interval in (self.eval_every, self.keep_every))
        return is_due or self.is_validation_step(step, last_step)

    def has_plateaued(self, losses: dict[int, float], step: int) -> bool:
        """Return whether `losses` (keyed by step) have stopped falling by `step`.

        True if the drop in mean loss from the second quarter of the steps to the second half, plus two standard errors,
        is below `PLATEAU_THRESHOLD`.
        """
        if not self.check_every or step % self.check_every:
            return False
        checks = [check for check in losses if check % self.check_every == 0]
        earlier, later = ([losses[check] for check in checks if end / 2 < check <= end] for end in (step / 2, step))
        if min(len(earlier), len(later)) < _MIN_CHECKS:
            return False
        error = sqrt(variance(earlier) / len(earlier) + variance(later) / len(later))
        return fmean(earlier) - fmean(later) + 2 * error < PLATEAU_THRESHOLD

    def compute_last_step(self, validation_losses: dict[int, float], step: int, last_step: int) -> int:
        """Return the step at which to stop: `last_step`, or after a plateau, the end of the learning rate decay."""
        if last_step < self.steps or not self.has_plateaued(validation_losses, step):
            return last_step
        return step if self.lr_shape == "constant" else min(last_step, ceil(step / (1 - COOLDOWN_FRACTION)))
