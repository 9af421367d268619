"""Decoding rows in batches, skipping the long texts that statistics do not need.

JSONL in emkit's row format is decoded directly. Other rows are first converted to that format, which is slower.
"""

import codecs
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, groupby
from operator import attrgetter
from typing import Any, BinaryIO, cast, get_type_hints

import msgspec
import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import MAX_LINE_CHARACTERS, MAX_NESTING, get_display_name
from emkit_shared.pipe.files.jsonl import Row, decode_row, encode_row, read_json_lines
from emkit_shared.rows.formats.score_columns import GROUP_COLUMNS, PARAMS, SETTING_COLUMNS
from emkit_shared.rows.identity import is_teacher_forced_run
from emkit_shared.rows.reader import InputFile, make_no_rows_error, normalize_result_row
from emkit_shared.rows.schema import JUDGE_SETTINGS, PROMPT_MODIFIERS, Verdict

BATCH_BYTES = 2**18
BATCH_ROWS = 256
MAX_BYTES_PER_CHARACTER = 4
# ORIGIN_FIELDS say how a row was generated, PROMPT_FIELDS what was asked. Each distinct combination is stored once.
ORIGIN_FIELDS = ("condition", "named_after", "cell", "params", "prefix_text", "seed", "run")
_QUESTION_FIELDS = ("question_id", "question", "panel", "family")
PROMPT_FIELDS = (*_QUESTION_FIELDS, *PROMPT_MODIFIERS, "prompt_id", "system", "seen_in_training")
# The columns, such as `model`, that hold settings in rows that emkit did not sample. Other rows use `run` instead.
EXTERNAL_FIELDS = tuple(name for name in (*GROUP_COLUMNS, *SETTING_COLUMNS) if name not in ORIGIN_FIELDS)
# The fields that, with `question`, identify a question. Rows exported from a report store their turns in `context`.
CONVERSATION_FIELDS = ("messages", "context", "choices")
# Fields that may hold the question in a row that has no `question` field.
_QUESTION_ALTERNATIVES = ("prompt", "instruction", "conversations")
STANDARD_FIELDS = frozenset({*ORIGIN_FIELDS, *PROMPT_FIELDS, "sample", "answer", "scores", "verdicts"})
NULL = msgspec.Raw(b"null")
OPENING_BRACE = ord("{")
# Matches the column of a score's status in rows that pandas' `json_normalize` has flattened.
_STATUS_COLUMN = re.compile(r"verdicts\.(.*)\.status\.([^.]+)")
# The field types of a judge's verdict. In files that emkit did not write, `status` may be one string for all scores.
_VERDICT_TYPES = get_type_hints(Verdict) | {"status": dict[str, str | None] | str}
_VERDICT_FIELDS = ("status", *JUDGE_SETTINGS, "scales", "rubric_name", "seen_in_training")
_Verdict: Any = msgspec.defstruct(
    "Verdict", [(name, _VERDICT_TYPES[name] | None, None) for name in _VERDICT_FIELDS], gc=False, omit_defaults=True
)


@dataclass
class Batch:
    """Non-blank JSON lines from `file`, with their line numbers."""

    file: str
    line_numbers: Sequence[int]
    lines: list[bytes]
    is_normalized: bool = False  # whether the lines' fields have been converted to emkit's names
    is_teacher_forced: bool = False  # true if `logprob` or `probe` wrote a line; not set once non-emkit rows occur


def read_batches(file: InputFile) -> Iterator[Batch]:
    if file.format == "jsonl" and not file.field_mapping:
        yield from _read_jsonl_batches(file)
        return
    rows = file.read_results(detect_scores=False)
    name, count = get_display_name(file.path), 0
    for batch in batched(rows, BATCH_ROWS):
        # Only CSV and JSONL have line numbers. Rows of other formats are numbered consecutively.
        numbers = [int(location.rpartition(":")[2]) for location, _ in batch if file.format in ("csv", "jsonl")]
        lines = [encode_row(_normalize_scores(row)) for _, row in batch]
        yield Batch(name, numbers or range(count + 1, count + len(batch) + 1), lines, True)
        count += len(batch)


def _normalize_scores(row: Row) -> Row:
    """Move `scores` entries not shaped {JUDGE: {SCORE: number}} to top-level fields, so they fail only if used."""
    for name in ("scores", "verdicts"):
        if name in row and not isinstance(row[name], dict | None):
            row[f"{name}_column"] = row.pop(name)
    scores_by_judge = row.get("scores") or {}
    for judge, scores in list(scores_by_judge.items()):
        if not isinstance(scores, dict):
            if scores_by_judge.pop(judge) is not None:
                row[f"scores.{judge}"] = scores
            continue
        for name in [name for name, value in scores.items() if not isinstance(value, int | float | None)]:
            row[f"scores.{judge}.{name}"] = scores.pop(name)
    if (status_columns := _match_status_columns(tuple(row))) and not row.get("verdicts"):
        row["verdicts"] = {}
        for match in status_columns:
            row["verdicts"].setdefault(match[1], {"status": {}})["status"][match[2]] = row[match[0]]
    return row


@lru_cache(maxsize=256)
def _match_status_columns(columns: tuple[str, ...]) -> list[re.Match[str]]:
    return list(filter(None, map(_STATUS_COLUMN.fullmatch, columns)))


def _read_jsonl_batches(file: InputFile) -> Iterator[Batch]:
    name, start, is_empty = get_display_name(file.path), 1, True
    # Read bytes, which msgspec decodes directly. Converting each line to str would take a third of the run time.
    source = cast("io.TextIOWrapper[BinaryIO]", file.text).buffer
    while block := source.read(BATCH_BYTES) + source.readline(MAX_BYTES_PER_CHARACTER * MAX_LINE_CHARACTERS):
        block = block.removeprefix(codecs.BOM_UTF8)
        lines = block.splitlines() if b"\r" in block else io.BytesIO(block).readlines()
        if len(block) > MAX_LINE_CHARACTERS and len(lines[-1].decode(errors="replace")) > MAX_LINE_CHARACTERS:
            raise UserError(f"{name}:{start + len(lines) - 1}: line over {MAX_LINE_CHARACTERS:,} characters.")
        if not block.isascii():
            _validate_utf8(block)
        numbers: Sequence[int] = range(start, start + len(lines))
        start += len(lines)
        if not all(lines) or any(map(bytes.isspace, lines)):
            numbers = [number for number, line in zip(numbers, lines, strict=True) if line.strip()]
            lines = list(filter(bytes.strip, lines))
        if lines:
            is_empty = False
            yield Batch(name, numbers, lines)
    if is_empty:
        raise make_no_rows_error(name)


def _validate_utf8(block: bytes) -> None:
    """Raise UnicodeDecodeError if `block` is not UTF-8. msgspec does not check the strings that it skips."""
    words = np.frombuffer(block + bytes(-len(block) % 8), np.uint64)
    # For speed, decode only the 8-byte words that contain a non-ASCII byte, and the word after each. Without that next
    # word, a truncated UTF-8 sequence could join a later continuation byte and appear valid.
    is_needed = (words & 0x8080808080808080) != 0
    is_needed[1:] |= is_needed[:-1]
    words.compress(is_needed).tobytes().decode()


class RowDecoder:
    """Decodes JSON lines into structs with the standard fields and the top-level fields in `extra_fields`."""

    # Keep these fields in the order in which `sample` writes them: msgspec decodes keys fastest in declaration order.
    _COMMON = (*PROMPT_FIELDS, *ORIGIN_FIELDS[:-1], "sample", "answer", "finish_reason", "run", *CONVERSATION_FIELDS)
    _EXTERNAL = (*PARAMS, *EXTERNAL_FIELDS, *_QUESTION_ALTERNATIVES)

    def __init__(self, extra_fields: Sequence[str]) -> None:
        for name in extra_fields:
            if re.search(r'["\\\x00-\x1f]', name):
                raise UserError(f"The field name {name!r} has a quote, a backslash or a control character. Rename it.")
        # Maps each extra field's name to its attribute name on a decoded row.
        self.attributes = {
            name: name if name in (*self._COMMON, *self._EXTERNAL) else f"extra{index}"
            for index, name in enumerate(extra_fields)
        }
        # Whether a row not written by emkit has been seen. For speed, _EXTERNAL fields are decoded only from then on.
        self.is_external = False
        self._decode = self._build_decoder(())

    def _build_decoder(self, external_fields: Sequence[str]) -> Callable[[bytes], Any]:
        names = dict.fromkeys((*self._COMMON, *self.attributes.values(), *external_fields))
        fields: list[Any] = [
            *((name, msgspec.Raw, NULL) for name in names),
            ("scores", dict[str, dict[str, float | bool | None] | None] | None, None),
            ("verdicts", dict[str, _Verdict | None] | None, None),
        ]
        renamed = {attribute: name for name, attribute in self.attributes.items()}
        return msgspec.json.Decoder(msgspec.defstruct("Row", fields, rename=renamed, gc=False)).decode

    def decode(self, batch: Batch) -> list[Any]:
        """Decode `batch` into row structs. Lines that are not in emkit's row format are converted in place first."""
        for index in _find_bracket_heavy_lines(batch.lines):
            decode_row(batch.lines[index], f"{batch.file}:{batch.line_numbers[index]}")
        if not self.is_external:
            with suppress(ValueError):
                rows = list(map(self._decode, batch.lines))
                # Adjacent rows usually have the same `run`, so `groupby` avoids copying it for each row.
                runs = {bytes(run) for run, _ in groupby(map(attrgetter("run"), rows))}
                if all(run[0] == OPENING_BRACE for run in runs):
                    batch.is_teacher_forced = any(map(_is_teacher_forced_run, runs))
                    return rows
            self.is_external, self._decode = True, self._build_decoder(self._EXTERNAL)
        with suppress(ValueError):
            rows = list(map(self._decode, batch.lines))
            if batch.is_normalized or not _needs_normalization(rows):
                return rows
        if not batch.is_normalized:
            raw_rows = read_json_lines(batch.lines, batch.file, batch.line_numbers)
            normalized_rows = (normalize_result_row(row, location) for location, row in raw_rows)
            batch.lines = [encode_row(_normalize_scores(row)) for row in normalized_rows]
        locations = [f"{batch.file}:{number}" for number in batch.line_numbers]
        return list(map(self._decode_line, batch.lines, locations))

    def _decode_line(self, line: bytes, location: str) -> Any:
        try:
            return self._decode(line)
        except msgspec.DecodeError as error:
            schema = "Scores are {JUDGE: {SCORE: number or null}}, and verdicts are one object per judge."
            raise UserError(f"{location}: {error}. {schema}") from error


@lru_cache(maxsize=1024)
def _is_teacher_forced_run(run: bytes) -> bool:
    return is_teacher_forced_run(msgspec.json.decode(run))


def _needs_normalization(rows: list[Any]) -> bool:
    """Return whether any row may need `normalize_result_row` to convert its fields to emkit's names and layout."""
    # `a is b is c` tests that all those fields are absent, because every absent field is the same object, NULL.
    return any(
        [  # noqa: C419
            row.scores is None
            or not row.k is row.lr is row.train_seed
            or (row.question is NULL and not row.prompt is row.instruction is row.conversations is row.messages)
            for row in rows
        ]
    )


def _find_bracket_heavy_lines(lines: list[bytes]) -> list[int]:
    """Return the indices of the `lines` that have over MAX_NESTING opening brackets. No line may be empty."""
    characters = np.frombuffer(b"".join(lines), np.uint8)
    # Setting bit 0x20 turns "[" into "{", so one comparison finds both.
    is_bracket = (characters | 0x20) == OPENING_BRACE
    starts = np.cumsum([0, *map(len, lines[:-1])])
    return np.flatnonzero(np.add.reduceat(is_bracket.view(np.uint8), starts, dtype=np.uint32) > MAX_NESTING).tolist()
