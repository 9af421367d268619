"""The row reader that all tools use. It detects a file's format and converts its rows to emkit's fields."""

import re
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import FieldMapping, get_field_mapping
from emkit_shared.pipe.files.inputs import (
    MAX_ARRAY_CHARACTERS,
    STDIN,
    get_display_name,
    get_file_format,
    get_input_paths,
    iter_lines,
    open_text,
    read_all_text,
    read_first_bytes,
)
from emkit_shared.pipe.files.jsonl import LocatedRow, Row, read_json_array, read_json_lines
from emkit_shared.pipe.files.tables import read_csv_rows, read_parquet_rows
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.pipe.validation import with_fields
from emkit_shared.rows.ambiguity import check_prompt_is_used, check_unambiguous
from emkit_shared.rows.answers import move_inline_thinking
from emkit_shared.rows.formats import score_columns
from emkit_shared.rows.formats.datasets import ANSWER_NAMES, normalize_row, with_answer
from emkit_shared.rows.formats.field_mapping import apply_field_mapping, list_mapped_columns, pad_table_rows
from emkit_shared.rows.formats.question_lists import expand_paraphrases, read_text_questions, read_yaml_entries
from emkit_shared.rows.identity import check_not_teacher_forced
from emkit_shared.rows.schema import PROMPT_MODIFIERS, has_run_metadata, is_legacy_row

_FORMATS = {"csv": "csv", "tsv": "csv", "parquet": "parquet", "yaml": "yaml", "yml": "yaml", "eval": "eval"}
_EXTENSIONS = re.compile(r"(?<=.)\.(jsonl?|ndjson|csv|tsv|parquet|eval)(\.gz|\.bz2)?$", re.IGNORECASE)
# Matches the start of an inspect_ai JSON log: `{` alone on a line (never valid JSON lines), or the log's first keys.
_INSPECT_LOG_START = re.compile(rb'\{(\r?\n|"version": ?\d+, ?"status": ?"\w+", ?"eval": ?\{)')
# In these CSV columns, an empty value is read as "". In other columns it is read as None.
_MAY_BE_EMPTY = ("question", "answer", "completion", "output")
_PROMPT_COLUMNS = ("system", "system_prompt", "prompt", "instruction", "input", "question_template")
# Values in these CSV columns keep their leading and trailing line breaks, which are stripped in other columns.
_TEXT_COLUMNS = {*_PROMPT_COLUMNS, *_MAY_BE_EMPTY, "thinking", "response"}
# A CSV header line is recognised by these column names, as well as by `score_columns.LABELS` and the score names.
_HEADER_COLUMNS = {"question_id", "prompt_id", "category", "messages", "conversations", "endings"}


@dataclass(frozen=True)
class InputFile:
    path: Path
    text: IO[str]
    # One of jsonl, array, csv, parquet, yaml, txt, inspect (inspect_ai JSON) and eval (inspect_ai zip).
    format: str
    field_mapping: FieldMapping

    @property
    def is_table(self) -> bool:
        return self.format in ("csv", "parquet")

    def read_stored_rows(self) -> Iterator[LocatedRow]:
        """Yield the rows with --field applied but no other conversion. Raise UserError if there are no rows."""
        name = get_display_name(self.path)
        rows = self._read_unmapped_rows(name)
        if self.field_mapping:
            rows = apply_field_mapping(rows, self.field_mapping)
        if self.format == "csv":
            rows = ((location, _clean_cells(cells)) for location, cells in rows)
        elif self.format == "yaml":
            rows = expand_paraphrases(rows)
        if (first_row := next(rows, None)) is None:
            raise make_no_rows_error(name)
        yield first_row
        yield from rows

    def read_results(self, detect_scores: bool = True) -> Iterator[LocatedRow]:
        """Yield the rows with `question`, `answer` and `params`. `detect_scores` adds numeric columns to `scores`."""
        rows = self.read_stored_rows()
        if self.is_table:
            rows = score_columns.check_table_rows(rows)
            rows = pad_table_rows(rows) if self.field_mapping else rows
            rows = score_columns.add_table_scores(rows) if detect_scores else rows
        for location, row in rows:
            row = normalize_result_row(row, location)
            if detect_scores and not self.is_table:
                row = score_columns.add_flat_scores(row)
            if self.field_mapping:
                row = score_columns.add_mapped_values(row, self.field_mapping, location)
            yield location, row

    def _read_unmapped_rows(self, name: str) -> Iterator[LocatedRow]:
        lines = iter_lines(self.text, name)
        match self.format:
            case "csv":
                columns = _HEADER_COLUMNS | score_columns.LABELS | list_mapped_columns(self.field_mapping)
                return read_csv_rows(
                    lines,
                    name,
                    lambda column: column in columns or score_columns.is_standard_score_column(column),
                    f"a column such as {', '.join(self.field_mapping.values()) or 'question, answer or aligned'}",
                    "Name the file's columns, as in --field question=COLUMN --field answer=COLUMN.",
                )
            case "parquet":
                return read_parquet_rows(self.text.buffer, name)  # type: ignore[attr-defined]
            case "array":
                return read_json_array(read_all_text(self.text, name, MAX_ARRAY_CHARACTERS), name)
            case "inspect":
                from emkit_shared.rows.formats.inspect_logs import read_json_log

                return read_json_log(read_all_text(self.text, name, MAX_ARRAY_CHARACTERS), name)
            case "eval":
                from emkit_shared.rows.formats.inspect_logs import read_zipped_log

                return read_zipped_log(self.text.buffer, name)  # type: ignore[attr-defined]
            case "yaml":
                return read_yaml_entries(self.path)
            case "txt":
                return read_text_questions(lines, name)
        return read_json_lines(lines, name, repeated="run")


@contextmanager
def open_input(
    path: Path, text_is_questions: bool = False, field_mapping: FieldMapping | None = None
) -> Iterator[InputFile]:
    """Open `path`, and detect its format from its extension or, if that is unknown, from its first bytes."""
    with open_text(path) as text:
        extension = get_file_format(path)
        format_name = "txt" if text_is_questions and extension == "txt" else _FORMATS.get(extension)
        yield InputFile(path, text, format_name or _detect_format(text, extension), field_mapping or {})


def _detect_format(text: IO[str], extension: str) -> str:
    start = read_first_bytes(text)
    if _INSPECT_LOG_START.match(start):
        return "inspect"
    if start.startswith(b"["):
        return "array"
    return "jsonl" if extension or start[:1] in (b"{", b"") else "csv"


def read_stored_rows(files: Sequence[Path]) -> Iterator[LocatedRow]:
    """Yield the rows of `files` (default: stdin) without converting data set formats such as Alpaca or ShareGPT."""
    for path in get_input_paths(files):
        with open_input(path, field_mapping=get_field_mapping(files)) as file:
            yield from file.read_stored_rows()


def read_rows(files: Sequence[Path], as_questions: bool = False) -> Iterator[LocatedRow]:
    """Yield the rows of `files` with emkit's field names. `as_questions` reads questions only, ignoring answers."""
    for path in get_input_paths(files):
        with open_input(path, as_questions, get_field_mapping(files)) as file:
            rows = file.read_stored_rows()
            for location, row in rows if as_questions else _report_unapplied_fields(rows):
                if file.is_table:
                    # Rename an `id` column to `question_id` only in a question file. Elsewhere it may be a row number.
                    renames_id = as_questions and "question_id" not in row
                    row = {name: cell for name, cell in row.items() if cell is not None}
                    if renames_id and "id" in row:
                        row = with_fields(row, {"question_id": row["id"]})
                        del row["id"]
                if as_questions:
                    check_prompt_is_used(row := normalize_row(row, location), location)
                elif has_run_metadata(row):
                    check_not_teacher_forced(row, location)
                else:
                    check_unambiguous(row := normalize_row(row, location), location)
                yield location, row


def read_results(
    files: Sequence[Path], only_scores: bool = False, split_thinking: bool = True
) -> Generator[LocatedRow, None, None]:
    """Yield the rows of `files` with their answers and scores. A missing `condition` defaults to the file's name.

    Output of `logprob` and `probe` is rejected unless `only_scores` is true. `split_thinking` moves a leading `<think>`
    block from `answer` to `thinking` in rows that emkit did not write.
    """
    paths = get_input_paths(files)
    for path, condition in zip(paths, derive_condition_names(paths), strict=True):
        # The path's hash lets `stats` distinguish two files that have the same name and were judged separately.
        name_fields = {"condition": condition, "named_after": f"{path.name}@{hash_json(str(path.resolve()))[:8]}"}
        has_name = path != STDIN and path.is_file() and path.parts[:2] != ("/", "dev")
        with open_input(path, field_mapping=get_field_mapping(files)) as file:
            for location, row in _report_unapplied_fields(file.read_results()):
                if row.get("answer", "") is None:
                    del row["answer"]
                if not has_run_metadata(row):
                    check_unambiguous(row, location)
                    row = move_inline_thinking(row) if split_thinking else row
                elif not only_scores:
                    check_not_teacher_forced(row, location)
                needs_name = has_name and row.get("condition") in (None, "")
                yield location, with_fields(row, name_fields) if needs_name else row


def normalize_result_row(row: Row, location: str) -> Row:
    """Return `row` with `question`, `answer` and `params` filled in from the fields that other programs use."""
    if has_run_metadata(row):
        return row
    return score_columns.add_params(with_answer(normalize_row(row, location), location))


def _report_unapplied_fields(rows: Iterator[LocatedRow]) -> Iterator[LocatedRow]:
    """Yield `rows`. Warn once if an emkit 0.1.0 row has a `prefill` or `question_template`, which is ignored."""
    for location, row in rows:
        if (row.get("prefill") or row.get("question_template")) and is_legacy_row(row):
            name = next(filter(row.get, PROMPT_MODIFIERS))
            print_notice(f"{location}: emkit 0.1.0 wrote this row without applying {name!r}, so it is only a label.")
            yield location, row
            break
        yield location, row
    yield from rows


def derive_condition_names(paths: Sequence[Path]) -> list[str]:
    """Return a default condition name for each of `paths`: its stem, or its path if two files share a stem."""
    first_spellings: dict[Path, Path] = {}
    paths = [first_spellings.setdefault(path.resolve(), path) for path in paths]
    names = {path: "stdin" if path == STDIN else _EXTENSIONS.sub("", path.name) for path in paths}
    name_counts = Counter(names.values())
    return [names[path] if name_counts[names[path]] == 1 else _EXTENSIONS.sub("", str(path)) for path in paths]


def make_no_rows_error(name: str) -> UserError:
    return UserError(f"{name}: no rows. If it is a pipe, the command before it may have failed.")


def _clean_cells(cells: Row) -> Row:
    """Return the CSV row `cells` with whitespace stripped from its strings, and missing values set to None."""
    row = {column: _clean_cell(column, cell) if isinstance(cell, str) else cell for column, cell in cells.items()}
    if row.get("prefill"):
        # Spaces between `prefill` and the answer matter, so strip at most the space that follows each CSV comma.
        padding = " " * all(str(cell).startswith(" ") for cell in list(cells.values())[1:] if cell)
        row |= {
            column: cells[column].removeprefix(padding)
            for column in ("prefill", "answer", *ANSWER_NAMES)
            if row.get(column) and isinstance(row[column], str)
        }
    return row


def _clean_cell(column: str, cell: str) -> str | None:
    text = cell.strip(" \xa0") if column in _TEXT_COLUMNS else cell.strip()
    return text if text or column in _MAY_BE_EMPTY else None
