"""Building a table from batches of rows. For speed, per-row work is done only in `map` and comprehensions."""

import math
import re
import unicodedata
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from operator import attrgetter, itemgetter
from typing import IO, Any

import msgspec
import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row, decode_row
from emkit_shared.rows.formats.score_columns import is_standard_score_column
from emkit_shared.rows.questions import FORMAT_SUFFIX, get_question_id
from emkit_shared.rows.schema import PROMPT_MODIFIERS, format_metric_name
from emkit_stats.table.batches import (
    CONVERSATION_FIELDS,
    EXTERNAL_FIELDS,
    NULL,
    ORIGIN_FIELDS,
    PROMPT_FIELDS,
    STANDARD_FIELDS,
    Batch,
    RowDecoder,
)
from emkit_stats.table.conversations import hash_conversation
from emkit_stats.table.label_columns import LabelColumns
from emkit_stats.table.scales import assign_scales
from emkit_stats.table.score_columns import MAX_METRICS, RawRow, ScoreColumns
from emkit_stats.table.store import ABSENT, MISSING, OK, OTHER, STATUSES, Column, Table, downcast_codes

# The values of `finish_reason`, in emkit and in providers' APIs, for an answer that reached the token limit.
TRUNCATED_REASONS = ("length", "max_tokens", "max_output_tokens", "model_context_window_exceeded")
# Matches the paths of long texts, which are stored only if `--where` reads them.
LONG_TEXT = re.compile(r"answer|verdicts\.(.+)\.(text|error)")
_encode = msgspec.json.Encoder().encode
_decode_raw_row = msgspec.json.Decoder(RawRow).decode


@dataclass
class RequiredFields:
    """The fields, as dotted paths, that a command needs in addition to STANDARD_FIELDS."""

    labels: Sequence[str] = ()  # fields to group rows by; they are not read as scores, even if numeric
    filter_fields: Sequence[str] = ()  # the fields and metrics that `--where` reads
    spool: IO[bytes] | None = None  # if given, each row's JSON line is copied to this file
    metrics: Sequence[str] = ()  # the metric names on the command line; a field with such a name is read as a score


class _DictionaryEncoder(dict[bytes, int]):
    """Dictionary-encodes a column: maps the JSON of each distinct value to a code, and stores each row's code."""

    def __init__(self) -> None:
        self.codes = array("i")

    def __missing__(self, key: bytes) -> int:
        self[key] = code = len(self)
        return code

    def extend(self, values: Iterable[Any], repeat_count: int = 1) -> None:
        self.codes.fromlist(list(map(self.__getitem__, map(_encode, values))) * repeat_count)

    def to_column(self) -> Column:
        return Column(downcast_codes(self.codes), [decode_row(b'{"v":%b}' % key, "The input")["v"] for key in self])


class TableBuilder:
    def __init__(self, required: RequiredFields) -> None:
        paths = [*required.labels, *(path for path in required.filter_fields if not is_standard_score_column(path))]
        self._extra = _list_top_level_fields(path for path in paths if path.partition(".")[0] not in STANDARD_FIELDS)
        self._score_columns = ScoreColumns(required.metrics, required.labels)
        metric_fields = _list_top_level_fields(self._score_columns.metric_names)
        self._metric_fields = [name for name in metric_fields if name not in ("scores", "verdicts")]
        self._decoder = RowDecoder(list(dict.fromkeys([*self._extra, *self._metric_fields])))
        self._labels = set(required.labels).difference(required.metrics)
        self._spool = required.spool
        self._texts = {path: _DictionaryEncoder() for path in required.filter_fields if LONG_TEXT.fullmatch(path)}
        self._origins, self._prompts, self._extras = _DictionaryEncoder(), _DictionaryEncoder(), _DictionaryEncoder()
        self._samples, self._verdicts = _DictionaryEncoder(), _DictionaryEncoder()
        self._label_columns = LabelColumns()
        self._scores: dict[tuple[str, str], array[float]] = {}
        self._files: list[str] = []
        self._file_codes, self._lines = array("i"), array("i")

    def add_file(self, batches: Iterable[Batch], default_condition: str) -> None:
        for index, batch in enumerate(batches):
            if index == 0:
                self._files.append(batch.file)
            rows = self._decoder.decode(batch)
            if self._spool:
                self._spool.writelines(line.rstrip() + b"\n" for line in batch.lines)
            self._add_scores([row.scores or {} for row in rows], batch)
            self._add_other_columns(rows, batch)
            self._add_origins(rows, default_condition)
            self._prompts.extend(_list_prompts(rows))
            self._samples.extend(map(attrgetter("sample", "finish_reason"), rows))
            self._verdicts.extend(map(attrgetter("verdicts"), rows))
            if self._extra:
                attributes = [self._decoder.attributes[name] for name in self._extra]
                # "sample" is included only so that attrgetter returns a tuple even for a single attribute.
                self._extras.extend(map(attrgetter(*attributes, "sample"), rows))
            for path, codes in self._texts.items():
                codes.extend(_extract_long_texts(path, rows, batch))
            self._file_codes.extend(array("i", [len(self._files) - 1]) * len(rows))
            self._lines.extend(batch.line_numbers)

    def _add_origins(self, rows: list[Any], default_condition: str) -> None:
        origins = list(map(attrgetter(*ORIGIN_FIELDS, *(EXTERNAL_FIELDS if self._decoder.is_external else ())), rows))
        # For speed, encode the ORIGIN_FIELDS only once if all rows of the batch share them, as is usual.
        if origins.count(origins[0]) == len(origins):
            self._origins.extend([(default_condition, origins[0])], repeat_count=len(origins))
        else:
            self._origins.extend(zip(repeat(default_condition), origins))

    def _add_other_columns(self, rows: list[Any], batch: Batch) -> None:
        """Collect numeric (score) and categorical (label) columns from the fields that `RowDecoder` skips."""
        # Look for label columns in non-emkit rows, and in `logprob` and `probe` output, which may copy such rows.
        has_labels = self._decoder.is_external or batch.is_teacher_forced
        if has_labels or _has_any_field(rows, [self._decoder.attributes[name] for name in self._metric_fields]):
            raw_rows = list(map(_decode_raw_row, batch.lines))
            names = set().union(*raw_rows)
            stored_metrics = [
                format_metric_name(*key)
                for key, values in self._scores.items()
                if not np.isinf(np.frombuffer(values[len(self._lines) :])).any()
            ]
            self._score_columns.add_rows(raw_rows, names, len(self._lines), stored_metrics)
            if has_labels:
                self._label_columns.add(raw_rows, names, len(self._lines))

    def _add_scores(self, scores: list[dict[str, Any]], batch: Batch) -> None:
        """Append each row's `scores` to the metric columns. NaN encodes null, and infinity a metric the row lacks."""
        start, absent = len(self._lines), array("d", [math.inf])
        for judge in _list_keys(scores):
            by_row = [row_scores.get(judge) or {} for row_scores in scores]
            for score in _list_keys(by_row):
                if (judge, score) not in self._scores:
                    if len(self._scores) == MAX_METRICS:
                        raise UserError(f"{batch.file}: over {MAX_METRICS:,} different metrics. Keep those you need.")
                    self._scores[judge, score] = absent * start
                values = np.fromiter(map(dict.get, by_row, repeat(score), repeat(math.inf)), float, len(by_row))
                self._scores[judge, score].frombytes(values.tobytes())
        for column in self._scores.values():
            column.extend(absent * (start + len(scores) - len(column)))

    def finish(self) -> Table:
        # Drop numeric fields that label groups (--by): they are not scores, though `judge` may store them as such.
        self._scores = {key: values for key, values in self._scores.items() if key[0] or key[1] not in self._labels}
        origins = self._origins.to_column().map(partial(_build_origin, self._score_columns.metric_names))
        struct_columns = {"origin": origins, "prompt": self._prompts.to_column().map(_build_prompt)}
        if self._extra:
            extras = self._extras.to_column()
            struct_columns["extra"] = extras.map(lambda values: dict(zip(self._extra, values, strict=False)))
        verdicts = self._verdicts.to_column().map(lambda by_judge: by_judge or {})
        samples = self._samples.to_column()
        table = Table(
            struct_columns,
            samples.map(itemgetter(0)),
            samples.map(_is_truncated),
            {judge: verdicts.map(partial(_get_judge_metadata, judge)) for judge in _list_keys(verdicts.values)},
            scores={},
            statuses={},
            files=Column(downcast_codes(self._file_codes), self._files),
            lines=downcast_codes(self._lines),
            selected_rows=np.arange(len(self._lines), dtype=np.int32),
            labels=self._label_columns.to_columns(len(self._lines)),
            texts={path: codes.to_column() for path, codes in self._texts.items()},
        )
        for (judge, score), stored in self._scores.items():
            metric, values = format_metric_name(judge, score), np.frombuffer(stored)
            if metric in table.scores:
                raise UserError(f"Two scores are both named {metric!r}. Rename a judge or a score.")
            statuses = np.select([np.isnan(values), np.isinf(values)], [np.uint8(MISSING), np.uint8(ABSENT)], OK)
            table.scores[metric], table.statuses[metric] = values, statuses.astype(np.uint8, copy=False)
        self._score_columns.add_to_table(table)
        names = {format_metric_name(judge, score): (judge, score) for judge, score in self._scores}
        for metric, codes in table.statuses.items():
            judge, score = names.get(metric) or metric.rpartition(".")[::2]
            declared = np.array([_get_status_code(verdict.get(judge), score) for verdict in verdicts.values], np.uint8)
            # If a verdict records a status other than OK, use that status even if the row has a score.
            np.copyto(codes, declared[verdicts.codes], where=(declared != OK)[verdicts.codes])
            table.scores[metric][codes != OK] = np.nan
        assign_scales(table)
        return table


def _list_top_level_fields(paths: Iterable[str]) -> list[str]:
    """Return the top-level keys that may hold the dotted `paths`: for `a.b`, both `a.b` (a CSV column) and `a`."""
    return sorted({name for path in paths for name in (path, path.partition(".")[0])})


def _has_any_field(rows: list[Any], attributes: Sequence[str]) -> bool:
    if not attributes:
        return False
    # Repeat one attribute, so that attrgetter returns a tuple even for a single field.
    values = list(map(attrgetter(*attributes, attributes[0]), rows))
    return values.count((NULL,) * (len(attributes) + 1)) < len(rows)


def _list_prompts(rows: list[Any]) -> Iterable[tuple[Any, ...]]:
    """Return each row's PROMPT_FIELDS values, followed by its `hash_conversation` result if that is not None."""
    prompts = map(attrgetter(*PROMPT_FIELDS), rows)
    if not _has_any_field(rows, CONVERSATION_FIELDS):
        return prompts
    hashes = map(hash_conversation, map(_encode, map(attrgetter("question", *CONVERSATION_FIELDS), rows)))
    return (prompt + (row_hashes or ()) for prompt, row_hashes in zip(prompts, hashes, strict=True))


def _list_keys(mappings: list[dict[str, Any]]) -> list[str]:
    """Return the keys of the first mapping in order, followed by the other mappings' keys, sorted."""
    return [*mappings[0], *sorted(set().union(*mappings).difference(mappings[0]))]


def _extract_long_texts(path: str, rows: list[Any], batch: Batch) -> Iterable[Any]:
    if path == "answer":
        return map(attrgetter("answer"), rows)
    judge, _, name = path.removeprefix("verdicts.").rpartition(".")
    verdicts = (msgspec.json.decode(line).get("verdicts") or {} for line in batch.lines)
    return ((by_judge.get(judge) or {}).get(name) for by_judge in verdicts)


def _is_truncated(stored: list[Any]) -> bool | None:
    return str(stored[1]).lower() in TRUNCATED_REASONS if stored[1] else None


def _build_origin(metric_names: Collection[str], stored: list[Any]) -> Row:
    """Decode `stored` into a dict of how a row was generated: its condition, `params`, `run` and other settings."""
    default_condition, values = stored
    fields = dict(zip((*ORIGIN_FIELDS, *EXTERNAL_FIELDS), values, strict=False))
    origin = {name: fields[name] for name in ORIGIN_FIELDS}
    mappings: Row = {name: origin[name] if isinstance(origin[name], dict) else {} for name in ("params", "run")}
    condition = default_condition if origin["condition"] in (None, "") else str(origin["condition"])
    external = () if isinstance(origin["run"], dict) else ("run", *EXTERNAL_FIELDS)
    if external and origin["condition"] not in (None, ""):
        # Merge names that differ only in Unicode form or padding, which look identical in the output.
        condition = unicodedata.normalize("NFC", condition).strip()
    columns = {key: fields[key] for key in external if fields.get(key) not in (None, "") and key not in metric_names}
    seed = str(origin["seed"]) if external and origin["seed"] not in (None, "") else None
    cell = str(origin["cell"] or "") or None
    return origin | mappings | {"condition": condition, "cell": cell, "columns": columns, "replicate_seed": seed}


def _build_prompt(stored: list[Any]) -> Row:
    prompt = dict(zip(PROMPT_FIELDS, stored, strict=False))
    conversation_hash, user_turns_hash = stored[len(PROMPT_FIELDS) :] or (None, None)
    question = get_question_id(prompt)
    question = None if question is None else str(question)
    if user_turns_hash and question == prompt["question"]:
        # The id defaults to the last message, which conversations can share, so append a hash of the earlier turns.
        question = f"{question or ''} [{user_turns_hash}]".lstrip()
    family = prompt["family"] or (question and FORMAT_SUFFIX.sub("", question))
    modifiers = {name: prompt[name] or None for name in PROMPT_MODIFIERS}
    return prompt | modifiers | {"question_id": question, "family": family, "conversation_hash": conversation_hash}


def _get_judge_metadata(judge: str, verdicts: Row) -> Row | None:
    verdict = verdicts.get(judge)
    return None if verdict is None else {name: value for name, value in verdict.items() if name != "status"}


def _get_status_code(verdict: Row | None, score: str) -> int:
    status = (verdict or {}).get("status")
    status = (status.get(score) if isinstance(status, dict) else status) or "ok"
    return STATUSES.index(status) if status in STATUSES[:OTHER] else OTHER
