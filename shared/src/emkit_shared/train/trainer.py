"""Runs a training loop as a job, and saves the final weights and the snapshots as conditions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec import structs

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.train.job import Job
from emkit_shared.train.loop import DivergenceError, TrainingLoop
from emkit_shared.train.output import LAST_GOOD_DIRECTORY
from emkit_shared.train.parallel import Weights


@dataclass
class Trainer:
    job: Job
    loop: TrainingLoop
    record: ConditionRecord
    # The hashes of the training questions.
    questions: list[str]
    # Writes weights into a directory, and returns their hash.
    write_weights: Callable[[Path, Weights], str]

    def train(self) -> None:
        try:
            self.job.run(self.loop, self.record, self._save_snapshot_if_due)
        except DivergenceError as error:
            self._save_snapshot(LAST_GOOD_DIRECTORY, error.step, error.weights)
            raise UserError(
                f"The loss is not finite after step {error.step + 1}. The weights before that step are in "
                f"{self.job.output.path / LAST_GOOD_DIRECTORY}. Try a lower --lr, with --overwrite."
            ) from error

    def save(self, **results: Any) -> ConditionRecord:
        """Save the weights, finish the job, and return its record with `results` as additional fields."""
        loop, directory = self.loop, self.job.output.path
        step, weights = (loop.best_step, loop.best) if loop.best else (loop.step, loop.weights)
        record = structs.replace(self._build_record(step), steps=loop.step, kept_step=step, **results)
        weights_hash = self.write_weights(directory, weights)
        if interval := loop.schedule.keep_every:
            record = record.with_params({"step": step})
            # List step 0 only if its snapshot exists: a run started by an older emkit release has none.
            steps = range(0 if (directory / "step-0").exists() else interval, loop.step, interval)
            snapshots = [self._build_snapshot_record(f"step-{number}", number) for number in steps]
            self.job.output.write_conditions([*snapshots, record])
        self.job.finish(record, self.questions, weights_hash)
        return record

    def _save_snapshot_if_due(self) -> None:
        step, interval = self.loop.step, self.loop.schedule.keep_every
        if interval and step % interval == 0:
            self._save_snapshot(f"step-{step}", step, self.loop.weights)

    def _save_snapshot(self, name: str, step: int, weights: Weights) -> None:
        directory = self.job.output.path / name
        weights_hash = self.write_weights(directory, weights)
        self.job.write_provenance(directory, self._build_snapshot_record(name, step), self.questions, weights_hash)

    def _build_snapshot_record(self, name: str, step: int) -> ConditionRecord:
        return structs.replace(
            self._build_record(step).with_params({"step": step}),
            condition=f"{self.record.condition}-{name}",
            cell=hash_json([self.record.cell, step]),
            **{self.job.kind: str(self.job.output.path / name)},
        )

    def _build_record(self, step: int) -> ConditionRecord:
        losses = self.loop.get_losses("heldout_loss")
        return structs.replace(self.record, heldout_loss=losses.get(step), initial_heldout_loss=losses.get(0))
