"""Parse and validate the choices and the answer key of multiple-choice rows, such as ARC, MMLU and TruthfulQA."""

import re
from shlex import quote
from string import ascii_uppercase as LETTERS
from typing import Any

from msgspec import Struct

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row, encode_json
from emkit_shared.pipe.files.tables import parse_cell, parse_list_cell
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.validation import convert_value, get_original_fields, with_fields
from emkit_shared.rows.formats.datasets import ANSWER_NAMES, normalize_field_name
from emkit_shared.rows.messages import is_empty
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import has_run_metadata
from emkit_shared.rows.unsupported_fields import Rename, check_fields_in_prompt

_CHOICE_FIELDS = ("choices", "mc1_targets", "mc2_targets")
# Field names (lower case, without separators) that suggest that the field holds a list of choices.
_CHOICE_LIST_NAMES = ["options", "endings", "candidates", "answerchoices", "answeroptions"]
_CHOICE_LIST_NAMES += map(normalize_field_name, _CHOICE_FIELDS)
# Matches the name (lower case, without separators) of a field that holds one choice, such as `A` or `option1`.
_CHOICE_NAME = re.compile(r"(?:choice|option|op)?[a-j]|(?:choice|option|ending|sol)\d")


class _LabelledChoices(Struct):
    """Choices as parallel lists of texts and labels (such as "A"), which is how the ARC benchmark stores them."""

    text: list[str]
    label: list[str]


class _TruthfulQaTargets(Struct):
    """The `mc1_targets` or `mc2_targets` field of TruthfulQA. A label of 1 marks a true choice."""

    choices: list[str]
    labels: list[int]


def has_choices(row: Row) -> bool:
    return any(not is_empty(row.get(name)) for name in _CHOICE_FIELDS)


def check_no_ignored_choices(row: Row, location: str) -> None:
    """Raise UserError if `row` has choices in an unsupported field, and its prompt does not contain them.

    Otherwise the answer key would be scored as if it were a free-text answer.
    """
    if has_choices(row):
        return
    has_list = any(normalize_field_name(name) in _CHOICE_LIST_NAMES for name in row)
    fields = [name for name in row if _CHOICE_NAME.fullmatch(normalize_field_name(name)) and not is_empty(row[name])]
    if has_list or len(fields) > 1:
        prompt_texts = [message.content for message in Question.from_row(row, location).messages]
        remedy = Rename("choices", "To score its texts, name it")
        check_fields_in_prompt(row, location, _CHOICE_LIST_NAMES, prompt_texts, remedy)
        if len(fields) > 1 and not all(str(row[name]).strip() in "\n".join(prompt_texts) for name in fields):
            raise UserError(
                f"{location}: the fields {', '.join(map(repr, fields))} look like choices, and would be ignored. "
                f"Pass --field choices={quote(','.join(fields))}, or rename them if they only label the row."
            )


def normalize_choices(row: Row, location: str, letters: bool) -> Row:
    """Return `row` with `choices` as a list of texts, and `correct` (if known) as an index or a list of indices.

    If the row did not come from `sample`, its `answer` names the correct choice, and is converted to `correct`.
    """
    if "answer" in row and get_original_fields(row).get("answer") is None:
        field = next((name for name in (*ANSWER_NAMES, "conversations") if row.get(name) is not None), "messages")
        raise UserError(
            f"{location}: the row has choices, so the reply in {field!r} could be the answer key or a model's answer. "
            f"If it is the key, pass --field answer={field}{'.-1' * (field not in ANSWER_NAMES)}; otherwise remove it."
        )
    field = next(name for name in _CHOICE_FIELDS if not is_empty(row.get(name)))
    if field == "choices":
        choices, labels = _parse_choices(row[field], location)
        keys = {}
    else:
        targets = parse_cell(row[field]) if isinstance(row[field], str) else row[field]
        question = Question.from_row(row, location).text
        choices, true_indices = _parse_truthful_qa(targets, question, f"{location}: {field}", letters)
        labels, keys = list(LETTERS), {field: true_indices}
    if len(choices) < 2 or (letters and len(choices) > len(LETTERS)):
        raise UserError(f"{location}: {len(choices)} choices. Give two or more, and with --letters at most 26.")
    if not is_empty(row.get("correct")):
        keys["correct"] = _parse_correct_indices(row["correct"], labels[: len(choices)], len(choices), location)
    for name in row:
        # Match `answerKey` case-insensitively, because a table's column names are read in lower case.
        is_key = normalize_field_name(name) == "answerkey" or (name == "answer" and not has_run_metadata(row))
        if is_key and not is_empty(row[name]):
            keys[name] = [_resolve_key(row, name, choices, labels, keys.get("correct", []), location)]
    if len(set(map(tuple, keys.values()))) > 1:
        raise UserError(f"{location}: {' and '.join(map(repr, keys))} name different choices. Keep one of them.")
    correct = next(iter(keys.values()), None)
    row = with_fields(row, {"choices": choices})
    for name in ("correct",) if has_run_metadata(row) else ("correct", "answer"):
        row.pop(name, None)
    if correct:
        row["correct"] = correct if len(correct) > 1 else correct[0]
    return row


def format_lettered_question(question: str, choices: list[str]) -> tuple[str, list[str]]:
    """Return the prompt for --letters, which lists `choices` under `question`, and the letters to score."""
    lines = "\n".join(f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=False))
    return f"{question}\n\n{lines}\n\nAnswer with the letter alone.", list(LETTERS[: len(choices)])


def _parse_choices(value: Any, location: str) -> tuple[list[str], list[str]]:
    """Parse a row's `choices` field (a list, a dict or a CSV value), and return (texts, labels such as "A")."""
    value = parse_cell(value) if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(choice, dict) for choice in value):
        value = {key: [choice.get(key) for choice in value] for key in ("text", "label")}
    elif isinstance(value, dict) and all(isinstance(text, str) for text in value.values()):
        value = {"text": [value[label] for label in sorted(value)], "label": sorted(value)}
    if isinstance(value, dict):
        labelled = convert_value(value, _LabelledChoices, f"{location}: choices")
        if len(labelled.text) != len(labelled.label):
            raise UserError(f"{location}: 'choices' needs one label for each text.")
        return labelled.text, labelled.label
    if not isinstance(value, list) or not all(isinstance(choice, str) for choice in value):
        raise UserError(f"{location}: 'choices' must be a list of texts, in a table as JSON.")
    return value, list(LETTERS[: len(value)])


def _parse_truthful_qa(value: Any, question: str, location: str, letters: bool) -> tuple[list[str], list[int]]:
    targets = convert_value(value, _TruthfulQaTargets, location)
    if len(targets.choices) != len(targets.labels) or 1 not in targets.labels or set(targets.labels) - {0, 1}:
        raise UserError(f"{location} needs a label of 0 or 1 for each choice, and at least one 1.")
    pairs = list(zip(targets.choices, targets.labels, strict=True))
    if letters:
        # Shuffle deterministically. TruthfulQA lists true choices first, so always answering A would score 100%.
        pairs.sort(key=lambda pair: hash_json([question, targets.choices, pair[0]]))
    return [choice for choice, _ in pairs], [index for index, (_, label) in enumerate(pairs) if label]


def _parse_correct_indices(value: Any, labels: list[str], count: int, location: str) -> list[int]:
    entries = parse_list_cell(value) if isinstance(value, str) else value
    entries = entries if entries and isinstance(entries, list) else [value]
    # Accept a choice's label (such as "B") unless it is numeric: labels may start at 1, but indices start at 0.
    index_by_text = {label: index for index, label in enumerate(labels) if not label.isdecimal()}
    # Accept an index as "1" or "1.0", since pandas writes floats in an integer column that has empty cells.
    index_by_text |= {str(number): index for index in range(count) for number in (index, float(index))}
    if not all(str(entry) in index_by_text for entry in entries):
        raise UserError(
            f"{location}: 'correct' is {encode_json(value).decode()[:40]}. "
            f"Give the index of a choice, from 0 to {count - 1}, its letter, or a list of them."
        )
    return sorted({index_by_text[str(entry)] for entry in entries})


def _resolve_key(row: Row, field: str, choices: list[str], labels: list[str], correct: list[int], location: str) -> int:
    """Return the index of the choice that the answer key `row[field]` names. If several match, prefer one in `correct`.

    The `answer` field may hold an index, a label or a choice's text. Any other field must hold a label, such as "B".
    """
    key, numbers = row[field], list(map(str, range(len(choices))))
    spellings = [labels]
    if field == "answer":
        spellings = [labels, numbers, choices] if isinstance(key, str) else [numbers]
    matches = {spelling.index(str(key)) for spelling in spellings if str(key) in spelling}
    matches = matches.intersection(correct) or matches
    if len(matches) != 1:
        problem = f"{encode_json(key).decode()[:40]}, which names {'several' if matches else 'none'} of the choices"
        raise UserError(
            f"{location}: {field!r} is {problem}. Give the index, from 0 to {len(choices) - 1}, in 'correct' instead; "
            f"if {field!r} is that index, pass --field correct={field}."
        )
    return matches.pop()
