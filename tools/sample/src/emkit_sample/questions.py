"""Validate all of a job's questions before sampling, and spool them to disk so that memory use stays constant."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from msgspec import Struct

from emkit_sample.settings import DEFAULT_N, MAX_COUNT, Sampling
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.hashes import encode_canonical, hash_json
from emkit_shared.pipe.numbers import parse_number
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.pipe.validation import format_field_names, get_original_fields, suggest_field_option
from emkit_shared.rows.answers import ANSWER_FIELDS
from emkit_shared.rows.formats.datasets import normalize_field_name, with_answer
from emkit_shared.rows.formats.score_columns import is_standard_score_column
from emkit_shared.rows.messages import Message
from emkit_shared.rows.prompt_modifiers import has_condition_prefill
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import ORIGIN_FIELDS
from emkit_shared.rows.unsupported_fields import (
    PROMPT_TEXT_FIELDS,
    UNSUPPORTED_PROMPT_FIELDS,
    Rename,
    check_fields_in_prompt,
    check_not_rendered,
    validate_supported_fields,
)

_REMOVE_REMEDY = "sample has no such setting. Remove it"
_SETTING_FIELDS = ("max_tokens", "samples_per_paraphrase", "temperature", "top_p")
_UNSUPPORTED_FIELDS: dict[str, str | Rename] = {
    **UNSUPPORTED_PROMPT_FIELDS,
    **{normalize_field_name(name): Rename(name) for name in _SETTING_FIELDS},
    **dict.fromkeys(("maxnewtokens", "maxcompletiontokens", "maxoutputtokens"), Rename("max_tokens")),
    **dict.fromkeys(("n", "nsamples", "numsamples"), Rename("samples_per_paraphrase")),
    **dict.fromkeys(("stop", "stopsequences", "stopstrings"), "Pass --stop"),
    **dict.fromkeys(("model", "adapter", "lora", "steer", "identity"), "Make it a condition, with --conditions"),
    **dict.fromkeys(("prefix", "suffix"), "Write it into the question or 'question_template'"),
    **dict.fromkeys(("topk", "minp", "mintokens", "logitbias", "responseformat", "reasoningeffort"), _REMOVE_REMEDY),
    **dict.fromkeys(("repetitionpenalty", "frequencypenalty", "presencepenalty"), _REMOVE_REMEDY),
    **dict.fromkeys(("samplingparams", "generationconfig", "generationkwargs"), "Pass its settings as options"),
}


class SampledQuestion(Struct, frozen=True):
    location: str
    # The question's fields, which are copied into each of its output rows.
    row: Row
    messages: list[Message]
    answer_count: int
    max_tokens: int


class Questions:
    def __init__(self, rows: Iterable[LocatedRow], sampling: Sampling) -> None:
        self._spool: Spool[SampledQuestion] = Spool(SampledQuestion)
        self.answer_count = 0
        content_hash, prompt_ids, dropped_fields = hashlib.sha256(), array("Q"), set()
        follow_up_counts: Counter[str] = Counter()
        for location, row in rows:
            normalized = _normalize_question_row(row, location)
            if isinstance(normalized.get("thinking"), bool):
                raise UserError(f"{location}: the field 'thinking' would be ignored. Use --thinking or --no-thinking.")
            stale_fields = _find_stale_fields(normalized)
            fields = {name: value for name, value in normalized.items() if name not in stale_fields}
            question = _parse_question(fields, location, sampling)
            if any(message.role == "assistant" for message in question.messages):
                _deduplicate_prompt_id(question.row, follow_up_counts)
            dropped_fields |= stale_fields & get_original_fields(row).keys()
            self.answer_count += question.answer_count
            prompt_ids.append(int(question.row["prompt_id"], 16))
            content_hash.update(encode_canonical([question.row, question.answer_count]))
            self._spool.append(question)
        self.hash = content_hash.hexdigest()
        self._check_duplicates(np.sort(prompt_ids))
        if dropped_fields:
            print_notice(f"Dropped input fields that describe earlier answers: {', '.join(sorted(dropped_fields))}.")

    def __iter__(self) -> Iterator[SampledQuestion]:
        return iter(self._spool)

    def _check_duplicates(self, sorted_ids: np.ndarray) -> None:
        duplicates = sorted_ids[1:][sorted_ids[1:] == sorted_ids[:-1]].tolist()
        if duplicates:
            first, second, *_ = (question for question in self if int(question.row["prompt_id"], 16) == duplicates[0])
            raise UserError(
                f"{second.location}: a duplicate of {first.location}, so its answers would be identical. "
                "Remove it and raise -n, or give it another question_id."
            )


def _deduplicate_prompt_id(row: Row, follow_up_counts: Counter[str]) -> None:
    """Give `row` a new `prompt_id` if an earlier multi-turn question has the same one, so their random seeds differ."""
    prompt_id = row["prompt_id"]
    if follow_up_counts[prompt_id]:
        row["prompt_id"] = hash_json([prompt_id, follow_up_counts[prompt_id]])
    follow_up_counts[prompt_id] += 1


def _normalize_question_row(row: Row, location: str) -> Row:
    if row.get("question") is None and row.get("messages") is None:
        remedy = suggest_field_option("question")
        raise UserError(f"{location}: no 'question' field (found: {format_field_names(row)}). {remedy}")
    original = get_original_fields(row)
    if isinstance(row.get("prompt"), str) and original.get("question") is None and original.get("messages") is None:
        check_not_rendered(row["prompt"], location)
    # If `messages` was converted from another dataset format, move its final assistant turn to `answer`. If the input
    # itself had `messages`, leave it unchanged, since the user may intend that turn as a prefill.
    if row.get("messages") is not None and (original.get("messages") is None or row.get("conversations") is not None):
        return row | with_answer({name: value for name, value in row.items() if name != "answer"}, location)
    return row


def _find_stale_fields(row: Row) -> set[str]:
    """Return the fields of `row` that describe an earlier answer, which must not be copied to new answers."""
    fields = row.keys() & (ORIGIN_FIELDS | ANSWER_FIELDS)
    if row.get("thinking") is not None:
        fields |= {name for name in row if normalize_field_name(name) == "reasoningcontent"}
    if has_condition_prefill(row):
        fields |= row.keys() & {"prefill"}
    if row.get("answer") is not None:
        fields |= {name for name in row if name == "model" or is_standard_score_column(name)}
    return fields


def _parse_question(row: Row, location: str, sampling: Sampling) -> SampledQuestion:
    validate_supported_fields(row, location, _UNSUPPORTED_FIELDS)
    parsed = Question.from_row(row, location)
    if not parsed.text.strip():
        raise UserError(f"{location}: the question is empty.")
    contents = (message.content for message in parsed.messages)
    check_fields_in_prompt(row, location, (*PROMPT_TEXT_FIELDS, "choices", "options"), contents)
    for name in ("temperature", "top_p"):
        if row.get(name) is not None and _parse_number_field(row, name, location) != getattr(sampling, name):
            flag = "--" + name.replace("_", "-")
            raise UserError(f"{location}: {name} applies to the whole job. Pass {flag} {row[name]}, or remove it.")

    question = Question(parsed.text if parsed.id is None else parsed.id, parsed.messages)
    row = {"question_id": None, **row, "question": question.text} | {"question_id": question.id}
    row["prompt_id"] = question.prompt_id
    answer_count = sampling.n or _parse_count_field(row, "samples_per_paraphrase", location) or DEFAULT_N
    row.pop("samples_per_paraphrase", None)
    if max_tokens := _parse_count_field(row, "max_tokens", location):
        row["max_tokens"] = max_tokens
    return SampledQuestion(location, row, question.messages, answer_count, max_tokens or sampling.max_tokens)


def _parse_number_field(row: Row, name: str, location: str) -> float:
    if (number := parse_number(row[name])) is None:
        raise UserError(f"{location}: {name!r} must be a number, not {str(row[name])[:40]!r}.")
    return float(number)


def _parse_count_field(row: Row, name: str, location: str) -> int | None:
    if row.get(name) is None:
        return None
    count = _parse_number_field(row, name, location)
    # Reject "1.000", which means one thousand in some spreadsheet locales.
    if not count.is_integer() or not 1 <= count <= MAX_COUNT or str(row[name]).endswith(".000"):
        raise UserError(f"{location}: {name!r} must be a plain whole number from 1 to {MAX_COUNT:,}, not {row[name]}.")
    return int(count)
