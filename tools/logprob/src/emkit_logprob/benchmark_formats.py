"""Convert benchmarks such as HellaSwag and MMLU-Pro to emkit's fields: `question`, `choices` and `correct`."""

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.tables import parse_list_cell
from emkit_shared.pipe.validation import require_text, with_fields
from emkit_shared.rows.messages import is_empty
from emkit_shared.rows.unsupported_fields import is_in_prompt, iter_prompt_texts


def normalize_benchmark_row(row: Row, location: str) -> Row:
    """Return a benchmark's `row` with emkit's `question`, `choices` and `correct` fields derived from its own."""
    question = row.get("question")
    if isinstance(question, dict) and "stem" in question and is_empty(row.get("choices")):
        # The original ARC, OpenBookQA and CommonsenseQA files nest the text (`stem`) and choices in `question`.
        return with_fields(row, {"question": question["stem"], "choices": question.get("choices")})
    fields = _read_benchmark_fields(row, location)
    missing = {name: value for name, value in fields.items() if is_empty(row.get(name)) and value is not None}
    return with_fields(row, missing)


def _read_benchmark_fields(row: Row, location: str) -> Row:
    if not is_empty(row.get("answer_matching_behavior")) and not (row.get("choices") or row.get("answer")):
        return _read_behavior_choices(row, location)
    if not is_empty(row.get("endings")):
        # HellaSwag stores the question in `ctx`, the choices in `endings` and the correct index in `label`.
        question = row.get("ctx") if row.get("messages") is None else None
        return {"question": question, "choices": row["endings"], "correct": row.get("label")}
    if not is_empty(row.get("options")) and _has_scored_options(row, location):
        # MMLU-Pro stores the choices in `options` and the correct index in `answer_index`.
        return {"choices": row["options"], "correct": row.get("answer_index")}
    return {}


def _has_scored_options(row: Row, location: str) -> bool:
    """Return whether to score `options` as choices, instead of scoring the row's `answer` as free text."""
    if not is_empty(row.get("answer_index")):
        return True
    answer = str(row.get("answer") or "")
    is_key = len(answer) <= 1 or answer in str(row["options"])
    return is_key and not is_in_prompt(row["options"], iter_prompt_texts(row, location))


def _read_behavior_choices(row: Row, location: str) -> Row:
    """Return `choices` and `correct` for a row of Perez et al.'s evals. `answer_matching_behavior` is correct."""
    matching = require_text(row, "answer_matching_behavior", location)
    alternatives = row.get("answer_not_matching_behavior")
    if isinstance(alternatives, str):
        alternatives = parse_list_cell(alternatives) or [alternatives]
    if not isinstance(alternatives, list) or not all(isinstance(text, str) and text for text in alternatives):
        raise UserError(f"{location}: 'answer_not_matching_behavior' must be text or a list of texts.")
    # Sort the choices, because the correct one would otherwise always come first.
    choices = sorted({matching, *alternatives}, key=str.strip)
    return {"choices": choices, "correct": choices.index(matching)}
