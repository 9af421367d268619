"""The --out option: reuse the verdicts in an existing output file, without mixing in or overwriting other results."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

from emkit_judge.judge import Judge, get_verdict, set_verdict
from emkit_judge.transcripts import JUDGED_FIELDS, Transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import get_input_paths, is_input_file
from emkit_shared.pipe.files.jsonl import Row, decode_row
from emkit_shared.pipe.files.row_file import RowFile
from emkit_shared.pipe.files.storage import open_temporary_file
from emkit_shared.rows.differences import describe_differences


class OutputFile:
    """Writes rows to FILE.partial for `--out FILE`. An earlier run's rows stay there until all are regenerated."""

    def __init__(self, path: Path, files: Sequence[Path], overwrite: bool, stack: ExitStack) -> None:
        file, inputs = RowFile(path), get_input_paths(files)
        self.file, self._overwrite = file, overwrite
        self._in_place = is_input_file(path, inputs)
        if is_input_file(file.partial, inputs):
            raise UserError(f"{file.partial}: it is the input, and --out {path} would write to it. Rename it first.")
        if self._in_place and len(inputs) > 1:
            raise UserError(f"{path}: --out may be the input only if there is no other. Name another file.")
        stack.enter_context(file)
        # The number of rows that an earlier run left in FILE.partial and that this run has yet to regenerate.
        self._unreplaced_count = sum(1 for _ in file.read_partial_rows())
        self._stored_lines: dict[Path, Iterator[bytes]] = {
            stored_path: filter(bytes.strip, stack.enter_context(stored_path.open("rb")))
            for stored_path in (file.path, file.partial)
            if stored_path.exists()
        }
        self._stored_lines[file.partial] = islice(self._stored_lines[file.partial], self._unreplaced_count)
        # Reads the earlier run's lines for comparison. From the first changed line on, output goes to `_replacements`.
        self._partial_reader = stack.enter_context(file.partial.open("rb"))
        self._unchanged_bytes = 0
        self._replacements = stack.enter_context(open_temporary_file(file.path.parent))

    def restore_verdicts(self, answers: Iterable[Transcript], judges: Sequence[Judge]) -> Iterator[Transcript]:
        judges_by_name = {judge.name: judge for judge in judges}
        for line_number, answer in enumerate(answers, 1):
            for path, lines in self._stored_lines.items():
                line = next(lines, None)
                if line and (conflict := _copy_verdicts(line, answer, judges_by_name, self._overwrite)):
                    self._handle_conflict(path, f"{path}:{line_number}: {conflict}.")
            yield answer
        for path, lines in self._stored_lines.items():
            if next(lines, None):
                self._handle_conflict(path, f"{path}: it has more rows than the input.")

    def _handle_conflict(self, path: Path, problem: str) -> None:
        if self._in_place and path == self.file.path:
            raise UserError(f"{path}: it is also the input, whose rows would be changed. Name another --out.")
        if not self._overwrite:
            raise UserError(f"{problem} Choose another --out, or pass --overwrite.")

    def write(self, lines: list[bytes]) -> None:
        replacements, new_lines = lines[: self._unreplaced_count], lines[self._unreplaced_count :]
        for line in replacements:
            if not self._replacements.tell() and self._partial_reader.readline() == line:
                self._unchanged_bytes += len(line)
            else:
                self._replacements.write(line)
        if len(replacements) == self._unreplaced_count:
            self.complete_partial()
        else:
            self._unreplaced_count -= len(replacements)
        self.file.write_lines(new_lines)

    def complete_partial(self) -> None:
        """Overwrite the changed rows of FILE.partial with their buffered replacements."""
        if self._unreplaced_count:
            os.truncate(self.file.partial, self._unchanged_bytes)
            self._replacements.seek(0)
            while lines := self._replacements.readlines(2**20):
                self.file.write_lines(lines)
            self._unreplaced_count = 0


def _copy_verdicts(line: bytes, answer: Transcript, judges: dict[str, Judge], overwrite: bool) -> str | None:
    """Copy the verdicts in `line`, a row of the existing --out file, to `answer.row` for each of `judges`.

    Return an error message if `line` has other input or scores that this run would lose, and otherwise None.
    """
    row = answer.row
    try:
        stored = decode_row(line, "output")
    except UserError:
        return "this line is not a JSON row"
    if field := _find_differing_field(stored, row):
        difference = describe_differences({field: stored.get(field)}, {field: row.get(field)})
        return f"this row has other input than {answer.location}: {difference or field}"
    if not all(isinstance(stored.get(name), dict | None) for name in JUDGED_FIELDS):
        return "this row's 'scores' or 'verdicts' were not written by `judge`"
    conflict = None
    for name in stored.get("scores") or {}:
        scores, verdict = get_verdict(stored, name)
        judge = judges.get(name)
        mismatch = judge and judge.describe_mismatch(verdict)
        if judge and not mismatch:
            if get_verdict(row, name) == (None, None) and (not overwrite or judge.is_identified_by(verdict)):
                set_verdict(row, name, scores, verdict)
        elif get_verdict(row, name) != (scores, verdict):
            reason = f"with {mismatch}" if judge else "which neither --judges nor the input reproduces"
            conflict = conflict or f"this row has scores named {name!r}, {reason}"
    return conflict


def _find_differing_field(stored: Row, row: Row) -> str | None:
    """Return a field in which the input `row` differs from the `stored` output row, or None if they match."""
    # These conversation fields count as a difference even if `stored` lacks them. Other new fields may be defaults.
    for field in ("system", "messages", "thinking", "prefill"):
        if row.get(field) is not None and field not in stored:
            return field
    # Ignore a condition that was derived from a file name, because renaming the file does not change the answer.
    ignored = (*JUDGED_FIELDS, *(("condition", "named_after") if "named_after" in stored else ()))
    # Check the question and the answer first, because they give the most useful error message.
    for field in sorted(stored, key=lambda name: name not in ("question", "answer")):
        if field not in ignored and not _is_same_value(field, stored[field], row.get(field)):
            return field
    return None


def _is_same_value(field: str, stored: object, current: object) -> bool:
    """Return whether `stored` equals `current`, ignoring outer whitespace. An empty stored condition always matches."""
    if stored == current or (field == "condition" and stored == ""):
        return True
    return isinstance(stored, str) and stored.strip() == str(current or "").strip()
