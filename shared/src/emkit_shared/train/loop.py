"""The training loop, which minimises the mean loss over each batch's answer tokens."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from emkit_shared.forward.objective import count_targets
from emkit_shared.forward.packing import Example
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice, show_progress
from emkit_shared.train.checkpoint import Checkpoint
from emkit_shared.train.optimizers import make_optimizer
from emkit_shared.train.parallel import DataParallel, TrainableState, Weights
from emkit_shared.train.schedule import Schedule


class DivergenceError(Exception):
    """Raised when the loss becomes NaN or infinite. Holds the last `weights` with a finite loss, and their `step`."""

    def __init__(self, step: int, weights: Weights) -> None:
        self.step, self.weights = step, weights


def estimate_optimizer_bytes(weights: Weights) -> int:
    """Return the memory that training adds: the gradients, Adam's two moments, and two backups of `weights`."""
    return 5 * sum(weight.nbytes for weight in weights.values())


@dataclass
class TrainingLoop:
    """A resumable loop that optimises the weights of `trainable`, with the steps and learning rates of `schedule`."""

    trainable: TrainableState
    schedule: Schedule
    peak_lr: float
    # Returns a zero-based step's examples. It must be deterministic, because checkpoints store no random state.
    get_batch: Callable[[int], Sequence[Example]]
    heldout: Sequence[Example] = ()
    parallel: DataParallel = DataParallel()  # noqa: RUF009
    # The examples whose loss selects the best weights and triggers early stopping, if `schedule` enables either.
    validation: Sequence[Example] = ()
    interruptible = False

    def __post_init__(self) -> None:
        self.weights = self.trainable.weights
        self._parameters = list(self.weights.values())
        self.optimizer = make_optimizer(self._parameters, self.peak_lr, self.schedule)
        self.step, self.last_step = 0, self.schedule.steps
        self.history: list[Row] = []
        # The metric for --keep best and early stopping. Only runs from emkit <= 0.2.0 use the held-out loss for these.
        self._selection_metric = "validation_loss" if self.validation else "heldout_loss"
        # The weights with the lowest validation loss, and their step. Set only if `schedule.keep_best`.
        self.best: Weights = {}
        self.best_step = 0
        # Copies of the weights before the last two updates, keyed by step. They are saved if the loss becomes NaN.
        self._backups: dict[int, list[Tensor]] = {}

    def get_losses(self, name: str) -> dict[int, float]:
        """Return a dict from step number to the value of the metric `name`."""
        return {row["step"]: row[name] for row in self.history if name in row}

    @property
    def has_plateaued(self) -> bool:
        losses = self.get_losses(self._selection_metric)
        return any(self.schedule.has_plateaued(losses, step) for step in losses)

    def run(self) -> None:
        for _ in self.iter_steps():
            pass

    def iter_steps(self) -> Iterator[None]:
        """Train, yielding before each update. The loss is known by then, so checkpointing can check it for NaN."""
        self._start_time = time.monotonic() - (self.history[-1]["seconds"] if self.history else 0)
        if (self.heldout or self.validation) and not self.history:
            self._record(None, None)
        batch = self.get_batch(self.step) if self.step < self.last_step else ()
        with show_progress("Training", self.last_step, self.step) as advance:
            while self.step < self.last_step:
                self._loss_and_norm = self._compute_gradient(batch)
                yield
                # Queue the update and build the next batch before reading the loss, which blocks until the GPU is done.
                lr = self._update()
                batch = self.get_batch(self.step)
                self._record(self._read_finite_loss(self._loss_and_norm, self.step - 1), lr)
                advance(1)
        self._read_finite_loss(torch.nn.utils.get_total_norm(self._parameters).detach()[None], self.step)

    def create_checkpoint(self) -> Checkpoint:
        self._read_finite_loss(self._loss_and_norm, self.step)
        tensors = {f"best/{name}": tensor for name, tensor in self.best.items()}
        for name, weight in self.weights.items():
            parts = {"weight": weight, **self.optimizer.state.get(weight, {})}
            tensors |= {f"{part}/{name}": tensor for part, tensor in parts.items()}
        state = {"step": self.step, "end": self.last_step, "best_step": self.best_step, "history": self.history}
        return Checkpoint(state, tensors)

    def restore(self, checkpoint: Checkpoint) -> None:
        stored, tensors = checkpoint
        self.step, self.last_step, self.history = stored["step"], stored["end"], stored["history"]
        losses = self.get_losses("heldout_loss")
        # Older checkpoints have no "best_step". Their best step is the one with the lowest held-out loss.
        self.best_step = stored.get("best_step", min(losses, key=losses.__getitem__, default=0))
        for key, tensor in tensors.items():
            part, name = key.split("/", 1)
            weight = self.weights[name]
            if part == "weight":
                weight.detach().copy_(tensor)
            elif part == "best":
                self.best[name] = tensor.clone()
            else:
                self.optimizer.state[weight][part] = tensor.to(weight.device, copy=True)

    def _compute_gradient(self, batch: Sequence[Example]) -> Tensor:
        """Set each weight's `grad` to the clipped gradient of the mean loss. Return (loss, unclipped gradient norm)."""
        target_count, clip = count_targets(batch), self.schedule.clip
        total = self.parallel.compute_total_loss(self.trainable, batch, with_gradient=True)
        gradients = [weight.grad for weight in self._parameters if weight.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients) / target_count
        scale = (clip / (norm + 1e-6)).clamp(max=1) if clip else torch.ones_like(norm)
        torch._foreach_mul_(gradients, scale / target_count)
        return torch.stack([total / target_count, norm])

    def _update(self) -> float:
        copies = self._backups.pop(self.step - 2, None) or [torch.empty_like(weight) for weight in self._parameters]
        with torch.no_grad():
            torch._foreach_copy_(copies, self._parameters)
        self._backups[self.step] = copies
        lr = self.peak_lr * self.schedule.get_lr_multiplier(self.step, self.last_step)
        self.optimizer.param_groups[0]["lr"] = lr
        self.optimizer.step()
        self.step += 1
        return lr

    def _record(self, loss: float | None, lr: float | None) -> None:
        schedule = self.schedule
        row: Row = {"step": self.step, "seconds": None, "loss": loss, "lr": lr}
        if self.heldout and schedule.is_evaluation_step(self.step, self.last_step):
            row["heldout_loss"] = self._compute_mean_loss(self.heldout)
            print_notice(f"Step {self.step}: held-out loss {row['heldout_loss']:.4f}")
        is_validation_step = schedule.is_validation_step(self.step, self.last_step)
        if self.validation and is_validation_step:
            row["validation_loss"] = self._compute_mean_loss(self.validation)
        if self._selection_metric in row and is_validation_step:
            losses = self.get_losses(self._selection_metric) | {self.step: row[self._selection_metric]}
            if schedule.keep_best and (not self.best or losses[self.step] < losses[self.best_step]):
                self.best = {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}
                self.best_step = self.step
            self.last_step = schedule.compute_last_step(losses, self.step, self.last_step)
        row["seconds"] = round(time.monotonic() - self._start_time, 3)
        self.history.append(row)

    def _compute_mean_loss(self, examples: Sequence[Example]) -> float:
        total = self.parallel.compute_total_loss(self.trainable, examples, with_gradient=False)
        return self._read_finite_loss(total[None] / count_targets(examples), self.step)

    def _read_finite_loss(self, values: Tensor, step: int) -> float:
        """Return the loss, `values[0]`. If any value is not finite, raise DivergenceError (UserError at step 0)."""
        scalars = values.tolist()
        if all(map(math.isfinite, scalars)):
            return scalars[0]
        if step - 1 in self._backups:
            raise DivergenceError(step - 1, dict(zip(self.weights, self._backups[step - 1], strict=True)))
        raise UserError("The loss is not finite before any update. Check the model's weights, or try --dtype float32.")
