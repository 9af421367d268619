"""Resuming the --out file of a job that writes its rows in a fixed order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row, decode_row
from emkit_shared.pipe.files.row_file import RowFile
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.identity import is_same_job_id
from emkit_shared.rows.reader import read_stored_rows
from emkit_shared.rows.schema import BOOKKEEPING_FIELDS, PROMPT_MODIFIERS

RowWriter = Callable[[Row], None]


class ExpectedRows(ABC):
    """Describes the rows that a job should write: `condition_rows` rows for each of `condition_count` conditions."""

    def __init__(self, job: str, condition_count: int, condition_rows: int) -> None:
        self.job, self.condition_count = job, condition_count
        self.count = condition_count * condition_rows

    @abstractmethod
    def iter_keys(self) -> Iterator[tuple[str, str, int]]:
        """Yield (condition name, prompt_id, sample index) for each row that the job writes, in output order."""

    @abstractmethod
    def describe_differences(self, row: Row, condition_index: int) -> str:
        """Describe how the settings in the stored `row` differ from those of this job's condition `condition_index`."""

    def is_same_job(self, run: Row) -> bool:
        return is_same_job_id(run.get("job"), self.job)

    def describe_unrecorded_difference(self) -> str:
        """Return the explanation to show if the job ids differ although all recorded settings are equal."""
        return "different input"


def get_row_settings(row: Row) -> Row:
    """Return the model settings and condition labels stored in `row`, for comparison with the current job's."""
    run = {name: value for name, value in row["run"].items() if name == "n" or name not in BOOKKEEPING_FIELDS}
    labels = {"condition": row.get("condition"), "params": row.get("params") or {}}
    return dict.fromkeys(PROMPT_MODIFIERS) | run | labels | ({"cell": row["cell"]} if row.get("cell") else {})


def complete_file(path: Path, expected: ExpectedRows, overwrite: bool, write: Callable[[RowWriter, int], None]) -> None:
    """Resume the output file `path`: call `write(row_writer, stored_row_count)` to append the missing rows.

    If the stored rows are not the `expected` ones, raise UserError, or replace them if `overwrite`.
    """
    with RowFile(path) as file:
        if path.exists() and path.stat().st_size:
            if _count_expected_rows(read_stored_rows([path]), expected) == expected.count:
                print_notice(f"{path} is already complete.")
                # Update the modification time, so that Make considers the file up to date.
                path.touch()
                return
            if not overwrite:
                raise UserError(_describe_conflict(path, read_stored_rows([path]), expected))
        row_count = _count_expected_rows(file.read_partial_rows(), expected)
        if row_count is None and not overwrite:
            raise UserError(_describe_conflict(file.partial, file.read_partial_rows(), expected))
        if row_count:
            print_notice(f"Continuing {file.partial} after its {row_count} rows.")
            write(_link_to_stored_job(file, expected.job), row_count)
        else:
            file.discard()
            write(file.write, 0)
        file.finish()


def _count_expected_rows(stored: Iterable[LocatedRow], expected: ExpectedRows) -> int | None:
    """Return the number of `stored` rows if they match the start of `expected`, in order. Otherwise return None."""
    keys, row_count = expected.iter_keys(), 0
    try:
        for _, row in stored:
            is_same_job = isinstance(run := row.get("run"), dict) and expected.is_same_job(run)
            if not is_same_job or (row.get("condition"), row.get("prompt_id"), row.get("sample")) != next(keys, None):
                return None
            row_count += 1
    except UserError:
        return None
    return row_count


def _link_to_stored_job(file: RowFile, job: str) -> RowWriter:
    """Return a row writer for `file`. If the stored rows use an older job id, new rows record it as `legacy_job`."""
    with file.partial.open("rb") as lines:
        stored_job = decode_row(next(filter(bytes.strip, lines)), str(file.partial))["run"]["job"]
    if is_same_job_id(stored_job, job):
        return file.write
    return lambda row: file.write(row | {"run": row["run"] | {"legacy_job": stored_job}})


def _describe_conflict(path: Path, stored: Iterable[LocatedRow], expected: ExpectedRows) -> str:
    """Return an error message that explains how the rows `stored` in `path` differ from the `expected` rows."""
    remedy = "choose another --out, or pass --overwrite."
    # Maps each condition name to its first stored row, whose settings are compared with the current job's.
    first_rows: dict[str, Row] = {}
    row_count, has_other_job = 0, False
    try:
        for _, row in stored:
            if not isinstance(run := row.get("run"), dict) or "job" not in run:
                return f"{path} holds rows that this command did not write. Move it, {remedy}"
            row_count += 1
            has_other_job = has_other_job or not expected.is_same_job(run)
            first_rows.setdefault(str(row.get("condition")), row)
    except UserError as error:
        return f"{path} is not this command's output ({str(error).rstrip('.')}). Move it, {remedy}"
    if not has_other_job:
        problem = f"holds {row_count:,} rows of this job, which are not the {expected.count:,} that this command writes"
        return f"{path} {problem}: it is another shard, or was edited. Move it, {remedy}"
    differences = _describe_job_differences(list(first_rows.values()), expected)
    return f"{path} holds rows made with other settings or input: {differences}. Restore the stored ones, {remedy}"


def _describe_job_differences(first_rows: list[Row], expected: ExpectedRows) -> str:
    stored_count = first_rows[0]["run"].get("conditions")
    if stored_count != expected.condition_count:
        return describe_differences({"condition count": stored_count}, {"condition count": expected.condition_count})
    for index, row in enumerate(first_rows[: expected.condition_count]):
        if differences := expected.describe_differences(row, index):
            return f"{differences}, in the condition {row.get('condition')!r}" if index else differences
    has_unwritten_conditions = len(first_rows) < expected.condition_count
    later = ", or different settings in a condition that has no rows yet" if has_unwritten_conditions else ""
    return expected.describe_unrecorded_difference() + later
