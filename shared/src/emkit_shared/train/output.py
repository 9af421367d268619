"""Manages and locks a job's --out directory. Deletes only files with the names that training commands write."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from emkit_shared.conditions.provenance import PROVENANCE_FILE
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.jsonl import Row, encode_row, make_row_writer
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.files.storage import lock_exclusively, open_for_writing, write_atomically
from emkit_shared.rows.conditions import ConditionRecord

METRICS_FILE = "metrics.jsonl"
CONDITIONS_FILE = "conditions.jsonl"
LAST_GOOD_DIRECTORY = "last-good"
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_config.json", "prefix.safetensors")


class OutputDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.work_directory = path / ".unfinished"
        self.checkpoint = self.work_directory / "checkpoint.safetensors"
        # New input goes to `incoming` and is renamed to `input` once accepted, so a rejected rerun keeps the old copy.
        self.input, self.incoming = self.work_directory / "input.jsonl", self.work_directory / "incoming.jsonl"
        # Created when a job starts, to distinguish a killed job's weights from weights that another program wrote.
        self.start_marker = self.work_directory / "begun"
        self._open_files = ExitStack()

    def __enter__(self) -> Self:
        self._created = not self.path.exists()
        self.work_directory.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            lock_exclusively(stack.enter_context((self.work_directory / "lock").open("w")), self.path)
            self._open_files = stack.pop_all()
        partial_files = (path for name in _WEIGHT_FILES for path in self.path.glob(f".{name}.*.tmp"))
        for stale_file in (self.incoming, *self.work_directory.glob(".*.tmp"), *partial_files):
            stale_file.unlink(missing_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        with self._open_files:
            self.incoming.unlink(missing_ok=True)
            if not self.input.exists() and not self.checkpoint.exists():
                shutil.rmtree(self.work_directory, ignore_errors=True)
                if self._created:
                    with suppress(OSError):
                        self.path.rmdir()

    @property
    def is_finished(self) -> bool:
        return (self.path / PROVENANCE_FILE).exists()

    @property
    def has_weights(self) -> bool:
        return any((self.path / name).exists() for name in _WEIGHT_FILES)

    def find_replaceable_files(self) -> list[Path]:
        """Return the non-empty files that a new job would delete or overwrite."""
        directories = (self.path, *sorted(self.path.glob("step-[0-9]*")), self.path / LAST_GOOD_DIRECTORY)
        paths = [directory / name for directory in directories for name in _WEIGHT_FILES]
        paths += [self.path / METRICS_FILE, self.path / CONDITIONS_FILE]
        return [path for path in paths if path.exists() and path.stat().st_size]

    def open_spool(self, path: Path, item_type: Any) -> Spool[Any]:
        spool: Spool[Any] = Spool(item_type, path)
        self._open_files.callback(spool.close)
        return spool

    def accept_input(self) -> None:
        if self.incoming.exists():
            self.incoming.replace(self.input)

    def list_snapshots(self) -> list[Path]:
        directories = (*self.path.glob("step-[0-9]*"), self.path / LAST_GOOD_DIRECTORY)
        return [directory for directory in directories if (directory / PROVENANCE_FILE).exists()]

    def write_conditions(self, records: Iterable[ConditionRecord]) -> None:
        with write_atomically(self.path / CONDITIONS_FILE) as temporary:
            temporary.write_bytes(b"".join(map(encode_row, records)))

    def remove_results(self) -> None:
        for directory in self.list_snapshots():
            _remove_condition(directory)
            with suppress(OSError):
                directory.rmdir()
        _remove_condition(self.path)
        for path in (self.path / METRICS_FILE, self.path / CONDITIONS_FILE, self.checkpoint):
            path.unlink(missing_ok=True)

    def remove_work_files(self) -> None:
        self.checkpoint.unlink(missing_ok=True)
        self.input.unlink(missing_ok=True)


@contextmanager
def open_metrics_log(path: Path, restored: list[Row], wandb_run: Row | None) -> Iterator[Callable[[list[Row]], None]]:
    """Yield a function that takes the full history and logs its new rows to `path` and to any `wandb_run`.

    The file is rewritten from `restored`, which discards the rows that a killed run logged after its checkpoint.
    """
    with ExitStack() as stack:
        wandb_log = stack.enter_context(_start_wandb(wandb_run, path.parent)) if wandb_run else None
        write = make_row_writer(stack.enter_context(open_for_writing(path, "w")), flush=True)
        logged_count, restored_count = 0, len(restored)

        def log_new_rows(history: list[Row]) -> None:
            nonlocal logged_count
            for row in history[logged_count:]:
                write(row)
                logged_count += 1
                if wandb_log and logged_count > restored_count:
                    wandb_log.log({name: value for name, value in row.items() if value is not None}, step=row["step"])

        log_new_rows(restored)
        yield log_new_rows


def _start_wandb(run: Row, directory: Path) -> Any:
    import wandb

    try:
        return wandb.init(project=os.environ.get("WANDB_PROJECT", "emkit"), dir=directory, resume="allow", **run)
    except wandb.Error as error:
        raise UserError(f"--wandb: {get_first_line(error)}") from error


def _remove_condition(directory: Path) -> None:
    # Remove the weights first: weights without a provenance file would look like another program's adapter.
    for name in (*_WEIGHT_FILES, PROVENANCE_FILE):
        (directory / name).unlink(missing_ok=True)
