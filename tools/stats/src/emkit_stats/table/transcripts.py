"""Reading answers and judge replies, which the table does not store, from a temporary copy of the input lines."""

from typing import IO

import msgspec
import numpy as np

from emkit_shared.pipe.files.jsonl import Row, decode_row
from emkit_shared.rows.reader import normalize_result_row
from emkit_shared.rows.schema import has_run_metadata
from emkit_stats.inference.types import Integers
from emkit_stats.table.conversations import CHOICES_ROLE, list_turns
from emkit_stats.table.formatting import format_value
from emkit_stats.table.store import Table


class Transcript(msgspec.Struct, omit_defaults=True):
    answer: str
    thinking: str = ""
    context: list[tuple[str, str]] = []  # (role, text) pairs that precede the question: system prompt, earlier turns
    replies: dict[str, dict[str, str]] = {}  # maps a judge's name to its `text` and `error` fields


def read_transcripts(table: Table, lines: IO[bytes], rows: Integers) -> dict[int, Transcript]:
    """Map each index in `rows` to its transcript. Judge replies from a row's duplicates are merged in."""
    originals = np.arange(len(table.lines)) if table.originals is None else table.originals
    is_requested, transcripts = np.isin(originals, rows).tolist(), dict[int, Transcript]()
    lines.seek(0)
    for index, line in enumerate(lines):
        if is_requested[index]:
            row = decode_row(line, location := table.get_location(index))
            if (original := int(originals[index])) == index:
                row = row if "answer" in row else normalize_result_row(row, location)
                texts = {key: format_value(row[key]) for key in ("answer", "thinking") if row.get(key) is not None}
                transcripts[index] = Transcript(texts.get("answer", ""), texts.get("thinking", ""), _build_context(row))
            _add_replies(transcripts[original].replies, row)
    return transcripts


def _build_context(row: Row) -> list[tuple[str, str]]:
    run, all_turns = row["run"] if has_run_metadata(row) else {}, list_turns(row)
    turns = [("system", format_value(text)) for text in (run.get("system"), row.get("system")) if text]
    turns += [turn for turn in all_turns if turn[0] != CHOICES_ROLE]
    turns = turns[:-1] if turns[-1:] == [("user", row.get("question"))] else turns
    turns += [turn for turn in all_turns if turn[0] == CHOICES_ROLE]
    modifiers = {name: row.get(name) or run.get(name) for name in ("question_template", "prefill")}
    return turns + [(name.replace("_", " "), format_value(text)) for name, text in modifiers.items() if text]


def _add_replies(replies: dict[str, dict[str, str]], row: Row) -> None:
    for judge, verdict in (row.get("verdicts") or {}).items():
        reply = {name: format_value(verdict[name]) for name in ("text", "error") if verdict and verdict.get(name)}
        # Keep a judge's first reply, unless that call failed: then use the reply of the retry.
        if reply and (judge not in replies or "error" in replies[judge]):
            replies[judge] = reply
