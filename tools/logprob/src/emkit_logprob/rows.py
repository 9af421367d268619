"""Validate the input rows of `logprob`, and convert benchmark formats to emkit's fields."""

import hashlib

from emkit_logprob.benchmark_formats import normalize_benchmark_row
from emkit_logprob.choices import check_no_ignored_choices, has_choices, normalize_choices
from emkit_logprob.options import ScoringOptions
from emkit_shared.forward.teacher_forcing.rows import InputRows, check_fields_unset, check_prompt_fields
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.tables import parse_list_cell
from emkit_shared.pipe.hashes import HASH_DIGITS, encode_canonical, hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.pipe.validation import format_field_names, get_original_fields
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.formats.datasets import ANSWER_NAMES, get_last_text
from emkit_shared.rows.messages import LOSS_KEYS, is_empty, parse_flag
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import PROMPT_MODIFIERS, has_run_metadata
from emkit_shared.rows.unsupported_fields import check_not_rendered

_SCORED_FIELDS = ("system", "messages", "question", "thinking", "answer", "choices", "correct", *PROMPT_MODIFIERS)


class ScoringRows(InputRows):
    """The validated input rows of `logprob`. Each has `answer` or `choices`; a row from `sample` may have both."""

    def __init__(self, options: ScoringOptions) -> None:
        self._letters, self._scored_digest = options.letters, hashlib.sha256()
        self._answer_count = self._choices_count = self._unkeyed_count = 0
        super().__init__(options)
        self.check_no_writer_field()
        # A hash of the rows' `_SCORED_FIELDS` only, so the input's file name and judges' scores do not affect it.
        self.scored_hash = self._scored_digest.hexdigest()[:HASH_DIGITS]
        if options.against and not self._answer_count:
            raise UserError("--against measures KL on answers, and the input has only choices. Remove the flag.")
        if (options.per_token or options.letters) and not self._choices_count:
            flag = "--letters" if options.letters else "--per-token"
            raise UserError(f"{flag} is for rows with 'choices', and the input has none. Remove the flag.")
        if self._unkeyed_count:
            print_notice(
                f"{self._unkeyed_count} of {self._choices_count} rows with choices have no 'correct' index, so they "
                "get no lm.correct. If another column holds it, pass --field correct=COLUMN."
            )

    def prepare_row(self, row: Row, location: str) -> Row:
        row = _normalize_row(row, location, self._letters)
        self._answer_count += "answer" in row
        self._choices_count += has_choices(row)
        self._unkeyed_count += has_choices(row) and "correct" not in row
        self._scored_digest.update(encode_canonical(list(map(row.get, _SCORED_FIELDS))))
        return row


def _normalize_row(row: Row, location: str, letters: bool) -> Row:
    if not has_run_metadata(row):
        _check_answer_not_masked(row, location)
        row = normalize_benchmark_row(row, location)
        check_no_ignored_choices(row, location)
        check_fields_unset(row, location, ("n_tokens", "choice_logprobs", "choice_tokens"))
    if has_choices(row):
        row = normalize_choices(row, location, letters)
    elif row.get("answer") is None:
        raise UserError(
            f"{location}: no 'answer' or 'choices' to score (found: {format_field_names(row)}). "
            "Pass --field answer=COLUMN or --field choices=COLUMN."
        )
    question = Question.from_row(row, location)
    if not question.text.strip():
        raise UserError(f"{location}: the question is empty.")
    scored_texts = [Answer.from_row(row, location).text] if "answer" in row else row["choices"]
    if not has_run_metadata(row):
        prompt_texts = [message.content for message in question.messages]
        check_prompt_fields(row, location, prompt_texts)
        for text in (*prompt_texts, *scored_texts):
            check_not_rendered(text, location)
    if has_choices(row) and row.get("question_id") in (None, ""):
        # Hash the choices into the id too, since many questions are just "Which of the following is true?".
        row["question_id"] = hash_json([question.text, sorted(row["choices"])])
    row["question"] = question.text
    # Drop the token probabilities that `sample --logprobs` stored: they are large, and may be another condition's.
    row.pop("soft_targets", None)
    return row


def _check_answer_not_masked(row: Row, location: str) -> None:
    """Raise UserError if the dataset excludes the answer's turn from the loss, for example with `weight: 0`."""
    for turns in map(get_original_fields(row).get, ("messages", "conversations", *ANSWER_NAMES)):
        turns = parse_list_cell(turns) if isinstance(turns, str) else turns
        if isinstance(turns, list) and get_last_text(turns, "assistant") == row.get("answer", False):
            for key, unmasked_value in LOSS_KEYS.items():
                if not is_empty(value := turns[-1].get(key)) and parse_flag(value) != unmasked_value:
                    problem = f"the last turn's {key!r} is {str(value)[:40]}, yet it would be scored"
                    raise UserError(f"{location}: {problem}. Remove the row, or that key.")
