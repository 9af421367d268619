"""Rejecting rows whose fields disagree on the answer or the question, such as `answer` and a different `response`."""

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.tables import parse_list_cell
from emkit_shared.pipe.validation import get_original_fields
from emkit_shared.rows.answers import split_leading_thinking
from emkit_shared.rows.formats import datasets
from emkit_shared.rows.formats.datasets import find_prompt_field, get_last_text, is_finished_conversation
from emkit_shared.rows.prompt_modifiers import PLACEHOLDER, check_prefill_not_repeated, get_prompt_modifier
from emkit_shared.rows.schema import has_legacy_verdict
from emkit_shared.rows.unsupported_fields import is_in_prompt, iter_prompt_texts

_ANSWER_SOURCES = (*datasets.ANSWER_NAMES, "conversations")
_ALTERNATIVE_FIELDS = frozenset({*_ANSWER_SOURCES, "messages"})
_TEXT_FIELDS = _ALTERNATIVE_FIELDS | {"question", "answer"}


def check_unambiguous(row: Row, location: str) -> None:
    """Raise UserError if `row` holds two different answers or questions, such as in `answer` and in `response`."""
    if "prefill" in row:
        check_prefill_not_repeated(get_prompt_modifier(row, "prefill", location), row.get("answer"), location)
    # Skip rows that emkit 0.1.0 judged. Their scores refer to `question` and `answer`, whatever other fields hold.
    if not has_legacy_verdict(row):
        if not _ALTERNATIVE_FIELDS.isdisjoint(row) and len(_TEXT_FIELDS.intersection(get_original_fields(row))) > 1:
            _check_duplicate_fields(row, location)
        check_prompt_is_used(row, location)


def check_prompt_is_used(row: Row, location: str) -> None:
    """Raise UserError if the row's `prompt` field has text that is in neither its question nor its messages."""
    # Skip Alpaca rows and --dry-run output, where `prompt` was generated from the question.
    if row.get("prompt") is None or find_prompt_field(row) != "prompt" or row.get("prompt_token_ids") is not None:
        return
    original = get_original_fields(row)
    source = datasets.find_present_field(original, ("question", "messages", "conversations"))
    if not source:
        return
    texts = list(iter_prompt_texts(row, location))
    if isinstance(template := row.get("question_template"), str):
        texts += [template.replace(PLACEHOLDER, text) for text in texts]
    if not is_in_prompt(row["prompt"], texts):
        # If the conversation already ends with an answer, do not suggest `--field question=prompt`: it adds a turn.
        is_finished = source != "question" and original.get("answer") is None and is_finished_conversation(original)
        remedy = _format_remedy("question", [source] if is_finished else ["prompt", source], row)
        raise UserError(f"{location}: the field 'prompt' would be ignored, as {source!r} lacks its text. {remedy}")


def _check_duplicate_fields(row: Row, location: str) -> None:
    original = {name for name, value in get_original_fields(row).items() if value is not None}
    alternatives = {name: text for name in _ANSWER_SOURCES if (text := datasets.get_answer_text(row.get(name)))}
    answers = dict(alternatives)
    if "messages" in original and is_finished_conversation(row):
        answers["messages"] = get_last_text(row["messages"], "assistant") or ""
    if row.get("answer") is not None and ("answer" in original or "messages" in original):
        answers["answer" if "answer" in original else "messages"] = str(row["answer"])
    if row.get("thinking") is not None:
        # Compare without leading `<think>` blocks, which an earlier tool may have removed from `answer` only.
        answers = {name: split_leading_thinking(text)[1] for name, text in answers.items()}
    _check_texts_agree(answers, "answer", row, location)

    questions = {"question": row["question"]} if "question" in original else {}
    # Compare the last user message only if `question` is unset. A set `question` may have been derived from it.
    if "messages" in original and row.get("question") is None:
        questions["messages"] = get_last_text(row["messages"], "user")
    if "conversations" in alternatives and isinstance(row["conversations"], list):
        questions["conversations"] = get_last_text(row["conversations"][:-1], "user")
    elif alternatives and (name := find_prompt_field(row)):
        questions[name] = datasets.get_prompt_text(row, location)
    question_texts = {name: text for name, text in questions.items() if isinstance(text, str)}
    _check_texts_agree(question_texts, "question", row, location)


def _check_texts_agree(texts: dict[str, str], field: str, row: Row, location: str) -> None:
    names = list({text.strip(): name for name, text in reversed(texts.items())}.values())
    if len(names) > 1:
        remedy = _format_remedy(field, [names[-1], names[0]], row)
        raise UserError(f"{location}: {names[-1]!r} and {names[0]!r} hold different {field}s. {remedy}")


def _format_remedy(field: str, names: list[str], row: Row) -> str:
    """Return advice that suggests one `--field FIELD=NAME` option for each of the conflicting columns `names`."""
    options = []
    for name in names:
        turns = parse_list_cell(get_original_fields(row)[name]) if name in ("messages", "conversations") else None
        index = -2 if field == "question" and get_last_text(turns, "assistant") is not None else -1
        options.append(f"--field {field}={name}" + (f".{index}" if turns else ""))
    return f"Select the model's {field} with {' or '.join(options)}."
