"""Applies --question-template (text that wraps the question) and --prefill (the answer's start) to training rows."""

from emkit_shared.model.soft_targets import SoftTargets
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.validation import get_original_fields, require_text, with_fields
from emkit_shared.rows import prompt_modifiers as modifiers
from emkit_shared.rows.formats.datasets import with_answer
from emkit_shared.rows.identity import CheckedRow
from emkit_shared.rows.schema import PROMPT_MODIFIERS, has_run_metadata
from emkit_shared.train.student import Student


def apply_prompt_modifiers(checked: CheckedRow, student: Student) -> Row:
    """Return the row with the values of --question-template and --prefill set as fields."""
    location, row, run, _ = checked
    for name in PROMPT_MODIFIERS:
        row_value = modifiers.get_prompt_modifier(row, name, location)
        value = modifiers.resolve_override(name, row_value, getattr(student.options, name), location)
        if value != row_value:
            # Drop the input's own value: for rows from emkit 0.1.0, that value marks the field as one to ignore.
            get_original_fields(row).pop(name, None)
            row = with_fields(row, {name: value})
    if run.question_template and not modifiers.get_prompt_modifier(row, "question_template", location):
        raise UserError(
            f"{location}: this was sampled with the question template {run.question_template!r}. To train with it, "
            f"pass it as --question-template; to train without it, pass --question-template '{modifiers.PLACEHOLDER}'."
        )
    if (prefill := modifiers.get_prompt_modifier(row, "prefill", location)) is None:
        return row
    if not has_run_metadata(row):
        modifiers.check_prefill_not_repeated(prefill, with_answer(row, location).get("answer"), location)
    if modifiers.has_condition_prefill(row) and not student.options.prefill:
        return _move_prefill_into_answer(row, prefill, location, student)
    return row


def _move_prefill_into_answer(row: Row, prefill: str, location: str, student: Student) -> Row:
    """Return `row` with `prefill` moved into its answer, so that the model is trained to generate that text too."""
    fields: Row = {"prefill": None, "answer": prefill + require_text(row, "answer", location)}
    if (ids := row.get("token_ids")) is not None:
        prefill_ids = student.chat.codec.encode_prefill(prefill, location)
        fields["token_ids"] = prefill_ids + ids
        if row.get("soft_targets") is not None:
            targets = SoftTargets.from_field(row["soft_targets"], len(ids), student.source.config.vocab_size, location)
            fields["soft_targets"] = targets.to_field(len(prefill_ids))
    return with_fields(row, fields)
