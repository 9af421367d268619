"""Prompt modifiers, from a row or a condition: `question_template` wraps the question, `prefill` starts the answer."""

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.validation import get_original_fields
from emkit_shared.rows.schema import has_run_metadata, is_legacy_row

PLACEHOLDER = "{question}"


def get_prompt_modifier(row: Row, name: str, location: str) -> str | None:
    """Return `row[name]` (`prefill` or `question_template`). None if empty, or if emkit 0.1.0 never applied it."""
    value = row.get(name)
    if value is None or value == "" or (is_legacy_row(row) and name in get_original_fields(row)):
        return None
    if not isinstance(value, str):
        raise UserError(f"{location}: {name!r} must be text. Rename it if it only labels the row.")
    return value


def resolve_override(name: str, row_value: str | None, override: str | None, location: str) -> str | None:
    """Return setting `name` from the row (`row_value`) or condition (`override`). Raise UserError if they differ."""
    if row_value and override and row_value != override:
        raise UserError(f"{location}: the row has the {name} {row_value!r}, so it cannot get {override!r}. Keep one.")
    return row_value or override


def check_question_template(template: str, location: str) -> None:
    if PLACEHOLDER not in template:
        raise UserError(f"{location}: the question template {template[:40]!r} has no {PLACEHOLDER} for the question.")
    if f"{{{PLACEHOLDER}}}" in template:
        raise UserError(f"{location}: a question template is not Jinja. Write {PLACEHOLDER} with single braces.")


def fill_question(template: str | None, question: str, location: str) -> str:
    """Return `template` with `question` in place of {question}. Other braces are literal, so JSON is allowed."""
    if template is None:
        return question
    check_question_template(template, location)
    return template.replace(PLACEHOLDER, question)


def check_prefill_not_repeated(prefill: str | None, answer: object, location: str) -> None:
    """Raise UserError if `answer` already starts with `prefill`, because the model would read that text twice."""
    if prefill and prefill.strip() and isinstance(answer, str) and answer.lstrip().startswith(prefill.strip()):
        problem = f"the answer already begins with the prefill {prefill[:40]!r}, which would then be read twice"
        raise UserError(f"{location}: {problem}. Keep only what follows it in the answer, or leave out the prefill.")


def has_condition_prefill(row: Row) -> bool:
    """Return whether the row's `prefill` came from the condition that sampled it, and not from its question."""
    return has_run_metadata(row) and row["run"].get("prefill") is not None
