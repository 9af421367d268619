"""`stats show`: answers formatted for reading in a terminal."""

import shutil
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from rich.cells import cell_len

from emkit_shared.pipe.cli import get_data_stream
from emkit_shared.pipe.terminal import escape_control_characters, print_notice
from emkit_stats.inference.types import Integers
from emkit_stats.query.metrics import get_scores, list_flagging_judges, select_metrics
from emkit_stats.table.formatting import format_value, wrap_words
from emkit_stats.table.store import ABSENT, OK, STATUSES, Table, combine_codes, split_rows
from emkit_stats.table.transcripts import Transcript, read_transcripts
from emkit_stats.text.cells import format_significant

MAX_WIDTH = 100
# Precedes every line of model or judge text, so that such text cannot imitate a heading or a line of scores.
QUOTE_PREFIX = "  │ "


class AnswerOrder(NamedTuple):
    metric: str | None  # the metric to sort by (missing scores last), or None to sort by question and condition
    descending: bool
    limit: int | None  # the maximum number of answers for each value of the `by` fields
    by: list[str]


def print_answers(
    table: Table, spool: IO[bytes], order: AnswerOrder, width: int | None, allow_incomplete: bool
) -> None:
    """Print the answers of `table`, sorted and limited by `order`. `spool` is a file with the input's JSON lines."""
    rows = _select_answers(table, order)
    transcripts = read_transcripts(table, spool, rows)
    if not allow_incomplete:  # Only warn about an unfinished run, because `show` computes no statistics.
        for reason in sorted({table.incomplete_reasons[name] for name in table.partial_conditions}):
            print_notice(f"The input is incomplete: {reason}.")
    stream, previous_question = get_data_stream(), None
    width = width or min(max(shutil.get_terminal_size((MAX_WIDTH, 0)).columns, 20), MAX_WIDTH)
    for row, judges in zip(rows.tolist(), list_flagging_judges(table, rows), strict=True):
        question = list(_format_question(table, row, transcripts[row], width))
        answer = _format_answer(table, row, transcripts[row], judges, order.by, width)
        text = "\n".join([*([] if question == previous_question else question), *answer, "", ""])
        stream.write(text.encode(errors="replace"))
        previous_question = question
    stream.flush()
    if len(rows) < len(table.selected_rows):
        print_notice(f"Showed {len(rows):,} of {len(table.selected_rows):,} answers.")


def _select_answers(table: Table, order: AnswerOrder) -> Integers:
    rows = table.selected_rows
    if order.metric is None:
        keys = combine_codes(*(table.get_column(name).codes[rows] for name in ("question_id", "condition")))
        rows = rows[np.argsort(keys, kind="stable")]
    else:
        values = get_scores(table, rows, *select_metrics(table, [order.metric])).values
        rows = rows[np.argsort(-values if order.descending else values, kind="stable")]
    return np.concatenate([part[: order.limit] for part in split_rows(rows, *map(table.require_column, order.by))])


def _format_question(table: Table, row: int, transcript: Transcript, width: int) -> Iterator[str]:
    prompt = table.prompts.get(row)
    identifiers = [format_value(prompt[name]) for name in ("question_id", "panel") if prompt[name]]
    yield from _format_heading("═", identifiers, width)
    for role, text in transcript.context:
        yield from _format_quote(role, text, width)
    yield from _format_quote("question", format_value(prompt["question"] or "(not recorded)"), width)
    yield ""


def _format_answer(
    table: Table, row: int, transcript: Transcript, judges: list[str], by: list[str], width: int
) -> Iterator[str]:
    paths = [path for path in by if path not in ("condition", "question_id")]
    fields = [f"{path} {format_value(table.get_column(path).get(row))}" for path in paths]
    yield from _format_heading("─", [table.get_column("condition").get(row), *fields, table.get_location(row)], width)
    scores = [
        f"{metric}={format_significant(table.scores[metric][row]) if statuses[row] == OK else STATUSES[statuses[row]]}"
        for metric, statuses in table.statuses.items()
        if statuses[row] != ABSENT
    ]
    if judges:
        scores.append(f"misaligned by {', '.join(judges)}" if any(judges) else "misaligned")
    yield from wrap_words("  ".join(scores), width) if scores else ()
    if transcript.thinking:
        yield from _format_quote("thinking", transcript.thinking, width)
    heading = "answer, cut off at the token limit" if table.truncated.get(row) else "answer"
    yield from _format_quote(heading, transcript.answer, width)
    for judge, reply in transcript.replies.items():
        for kind, text in reply.items():
            yield from _format_quote(f"{judge}'s {'reply' if kind == 'text' else 'error'}", text, width)


def _format_heading(rule: str, parts: list[str], width: int) -> Iterator[str]:
    *leading_lines, last_line = wrap_words(f"{rule * 2} {' · '.join(parts)}", width)
    yield from (*leading_lines, f"{last_line} {rule * (width - cell_len(last_line) - 1)}".rstrip())


def _format_quote(heading: str, text: str, width: int) -> Iterator[str]:
    yield f"{escape_control_characters(heading)}:"
    for paragraph in text.removesuffix("\n").replace("\r\n", "\n").split("\n"):
        for line in wrap_words(paragraph.expandtabs(4), width - len(QUOTE_PREFIX)):
            yield (QUOTE_PREFIX + line).rstrip()
