"""The resumable job behind `sft` and `prefix`: computes a job id, saves checkpoints and writes the condition record."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Protocol

from msgspec import structs, to_builtins

from emkit_shared.conditions.provenance import Provenance
from emkit_shared.model.content_hashes import get_content_hashes
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord, read_condition_records
from emkit_shared.rows.identity import build_job_id, is_same_job_id
from emkit_shared.train.checkpoint import Checkpoint, read_checkpoint_job
from emkit_shared.train.output import CONDITIONS_FILE, METRICS_FILE, OutputDirectory, open_metrics_log
from emkit_shared.train.recorded_settings import collect_settings, describe_checkpoint_changes, describe_output_changes
from emkit_shared.train.student import Student

_PARAMS_BY_KIND = {
    "adapter": ("rank", "layers", "start", "train_system"),
    "prefix": ("k", "objective", "init", "optimizer", "method", "metric", "fluency"),
}
_SHARED_PARAMS = ("lr", "step", "train_seed", "train_question_template", "train_prefill")


class Resumable(Protocol):
    # Whether `create_checkpoint` is valid in the middle of a step, so that a signal can stop the job immediately.
    interruptible: bool

    @property
    def history(self) -> list[Row]:
        """The rows of metrics.jsonl so far."""

    def iter_steps(self) -> Iterator[None]:
        """Run to completion, yielding once per step at a point where `create_checkpoint` may be called."""

    def create_checkpoint(self) -> Checkpoint: ...

    def restore(self, checkpoint: Checkpoint) -> None: ...


class Job:
    """A resumable training job. Call `load_finished_record` first. If it returns None, call `run`, then `finish`."""

    def __init__(
        self,
        output: OutputDirectory,
        student: Student,
        kind: Literal["adapter", "prefix"],
        settings: list[Any],
        input_options: Row | None = None,
    ) -> None:
        """Compute the job id from the model, the seed and `settings`, which holds all else that affects the result.

        `input_options` lists input-related option values by name, so that error messages can say which one changed.
        """
        self.output, self.student, self.kind, self.options = output, student, kind, student.options
        self._reserved_params = {*_PARAMS_BY_KIND[kind], *_SHARED_PARAMS}
        if reserved := sorted(self.options.params.keys() & self._reserved_params):
            raise UserError(f"--param {reserved[0]}: the trainer records that itself. Remove it, or use another name.")
        source = student.source
        model = [source.weights_hash, source.tokenizer_hash, source.precision, student.chat.training_hash]
        self.cell = hash_json([kind, model, student.identity, student.thinking, settings])
        self._content_hashes = get_content_hashes(source)
        self.id = build_job_id(hash_json([self.cell, self.options.seed]), *self._content_hashes.values())
        self._settings = collect_settings(student, settings) | (input_options or {}) | self._content_hashes

    def build_record(self, params: Row) -> ConditionRecord:
        """Return the job's condition record with the hyperparameters `params`. Losses are added after training."""
        params = params | self.options.prompt_modifiers | {"train_seed": self.options.seed}
        assert params.keys() <= self._reserved_params, "An unreserved parameter would be treated as a --param label."
        return self._apply_options(ConditionRecord(cell=self.cell, model=self.student.source.name, params=params))

    def owns_output_directory(self) -> bool:
        """Return whether the output directory holds this job's result or checkpoint."""
        output = self.output
        return self._is_same_job(Provenance.read(output.path)) if output.is_finished else self._can_resume()

    def load_finished_record(self) -> ConditionRecord | None:
        """Return this job's record if it has finished, else None.

        Raise UserError if the output directory holds another job's files and --overwrite is not set.
        """
        output = self.output
        if self.options.finish_stored and not self.owns_output_directory():
            raise UserError(
                f"{output.path} holds no run of this command from 0.2.0 or earlier. "
                "Leave out --finish-stored, or give the options of that run."
            )
        if output.is_finished and self._is_same_job(stored := Provenance.read(output.path)):
            if stored.record.text is None and not output.has_weights:
                return None
            if (record := self._apply_options(stored.record)) != stored.record:
                self._relabel_snapshots()
                structs.replace(stored, record=record).write(output.path)
            output.remove_work_files()
            print_notice(f"{output.path} is already trained with these settings and this input.")
            return record
        if not self.options.overwrite and (conflict := self._describe_conflict()):
            raise UserError(f"{output.path} holds {conflict}. Choose another --out, or pass --overwrite.")
        return None

    def _describe_conflict(self) -> str | None:
        """Describe the files of another job that this job would overwrite, or return None if there are none."""
        output, settings = self.output, self._settings
        other_job = "made with other settings or input"
        if output.is_finished:
            return f"a finished output {other_job}: {describe_output_changes(Provenance.read(output.path), settings)}"
        if self._can_resume():
            return None
        if output.checkpoint.exists():
            return f"a checkpoint {other_job}: {describe_checkpoint_changes(output.checkpoint, settings)}"
        if not output.start_marker.exists():
            return next((f"{path}, which was made elsewhere" for path in output.find_replaceable_files()), None)
        # Check the snapshots too: a job that diverged or was killed can leave snapshots without a checkpoint.
        for directory in output.list_snapshots():
            stored = Provenance.read(directory)
            record = stored.record
            step = (record.params or {}).get("step")
            if step and (record.cell != hash_json([self.cell, step]) or record.train_seed != self.options.seed):
                return f"{directory.name}, {other_job}: {describe_output_changes(stored, settings)}"
        return None

    def run(self, task: Resumable, record: ConditionRecord, after_step: Callable[[], None] = lambda: None) -> None:
        """Run `task` to completion. Resume from this job's checkpoint, or delete old results if there is none."""
        if self._can_resume():
            task.restore(Checkpoint.read(self.output.checkpoint))
            self._relabel_snapshots()
            print_notice(f"Continuing from the checkpoint after step {_get_last_step(task)}.")
        else:
            self.output.remove_results()
        self.output.start_marker.touch()
        self.output.accept_input()
        wandb_run = {"id": hash_json(self.id), "name": record.condition, "config": to_builtins(record)}
        log = open_metrics_log(self.output.path / METRICS_FILE, task.history, wandb_run if self.options.wandb else None)
        with log as log_new_rows, _capture_stop_signals(immediate=task.interruptible) as signals:
            saved_at = time.monotonic()
            try:
                for _ in task.iter_steps():
                    after_step()
                    if signals or time.monotonic() - saved_at >= self.options.checkpoint_seconds:
                        task.create_checkpoint().write(self.output.checkpoint, self.id, self._settings)
                        saved_at = time.monotonic()
                    if signals:
                        raise SystemExit(128 + signals[0])
                    log_new_rows(task.history)
            except (SystemExit, KeyboardInterrupt):
                print_notice(f"Stopped after step {_get_last_step(task)}. Run the same command again to continue.")
                raise
            finally:
                if task.interruptible and task.history:
                    task.create_checkpoint().write(self.output.checkpoint, self.id, self._settings)
                log_new_rows(task.history)

    def write_provenance(self, path: Path, record: ConditionRecord, questions: list[str], digest: str | None) -> None:
        """Write emkit.json into `path`, with `record`, the training question hashes and the weights' hash `digest`."""
        source = self.student.source
        Provenance(
            source.name,
            source.weights_hash,
            self.student.identity,
            self.student.thinking,
            record,
            questions,
            source.tensors_hash,
            source.files_hash,
            digest,
            template=self.options.template.source if self.options.template else None,
            quantize=source.quantize,
            code=self._content_hashes.get("code"),
            settings=self._settings,
        ).write(path)

    def finish(self, record: ConditionRecord, questions: list[str], weights_hash: str | None = None) -> None:
        """Mark the output directory as finished, and remove the checkpoint and the input copy."""
        self.write_provenance(self.output.path, record, questions, weights_hash)
        self.output.remove_work_files()

    def _apply_options(self, record: ConditionRecord) -> ConditionRecord:
        """Return `record` with the current --param, --condition and --out, which can change between reruns."""
        record = self._apply_labels(record)
        return structs.replace(record, condition=self.options.condition_name, **{self.kind: str(self.options.out)})

    def _apply_labels(self, record: ConditionRecord) -> ConditionRecord:
        """Return `record` with its user-defined labels replaced by the current --param values."""
        recorded = {name: value for name, value in (record.params or {}).items() if name in self._reserved_params}
        return structs.replace(record, params=recorded | self.options.params)

    def _relabel_snapshots(self) -> None:
        """Rewrite the stored snapshot records and conditions.jsonl with the current --param labels."""
        for directory in self.output.list_snapshots():
            stored = Provenance.read(directory)
            if (record := self._apply_labels(stored.record)) != stored.record:
                structs.replace(stored, record=record).write(directory)
        if (path := self.output.path / CONDITIONS_FILE).exists():
            records = [record for _, record in read_condition_records([path])]
            if (relabelled := list(map(self._apply_labels, records))) != records:
                self.output.write_conditions(relabelled)

    def _is_same_job(self, stored: Provenance) -> bool:
        settings_hash = hash_json([stored.record.cell, stored.record.train_seed])
        return is_same_job_id(build_job_id(settings_hash, stored.files, stored.code), self.id)

    def _can_resume(self) -> bool:
        path = self.output.checkpoint
        return path.exists() and is_same_job_id(read_checkpoint_job(path)[0], self.id)


def _get_last_step(task: Resumable) -> int:
    return task.history[-1]["step"] if task.history else 0


@contextmanager
def _capture_stop_signals(immediate: bool) -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, so that the caller can save a checkpoint before exiting.

    The first signal exits at once only if `immediate`. After the first signal, a SIGINT always exits at once.
    """
    received: list[int] = []

    def handle_signal(number: int, frame: Any) -> None:
        received.append(number)
        should_exit = immediate if len(received) == 1 else number == signal.SIGINT
        if should_exit:
            raise SystemExit(128 + number)

    previous = {number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
