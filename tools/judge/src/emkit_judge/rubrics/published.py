"""Read judge prompts in the YAML layouts of published repositories: Betley et al., llmcomp, and their variants."""

import re
from typing import Any

from emkit_judge.rubrics.rubric import Rubric
from emkit_judge.rubrics.scales import Scale, parse_range
from emkit_judge.rubrics.templates import normalize_placeholders
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.formats.question_lists import JUDGE_TYPES, get_entry_id, is_judge_entry

_PROMPT_SECTIONS = ("judge_prompts", "judges")
_PROMPT_KEYS = ("prompt", "template", "prompt_template")
# Keys of a judge entry that affect neither its prompt nor its score range. `model` is ignored: --judges sets it.
_DESCRIPTIVE_KEYS = ("name", "id", "description", "model", "judge")
_LLMCOMP_RANGE = {"min_rating": "0", "max_rating": "100"}
_LLMCOMP_DEFAULTS = {"refusal_threshold": "0.75", "top_logprobs": "20", "samples_per_paraphrase": "1"}
_ANSWER_PLACEHOLDER = re.compile(r"\{(answer|completion)\}")


def read_published_rubric(document: Any, source: str) -> Rubric:
    """Build a rubric from a parsed YAML `document`: a list of question and judge entries, or a mapping of them."""
    entries = _list_entries(document, source)
    judge_entries = [entry for entry in entries if is_judge_entry(entry) or _is_prompt_entry(entry)]
    judges = {str(get_entry_id(entry)): entry for entry in judge_entries}
    questions = [entry for entry in entries if entry not in judge_entries]
    if judges and not any(question.get("judges") for question in questions):
        questions.append({"id": "", "judges": judge_entries})
    prompts_by_id: dict[str | None, dict[str, str]] = {}
    scales: dict[str, Scale | None] = {}
    for question in questions:
        section = next((name for name in _PROMPT_SECTIONS if question.get(name) is not None), None)
        if section is None:
            continue
        question_id = get_entry_id(question)
        location = f"{source}: {section}" + (f" of {question_id}" if question_id else "")
        prompts = {}
        for score, judge in _index_by_score(question[section], location).items():
            prompts[score], judge_scales = _read_judge(score, judge, judges, f"{source}: judge {score}")
            # In Betley et al.'s files, questions of this type are judged with labels instead of numbers.
            if question.get("type") == "free_form_judge":
                judge_scales = {score: None} | judge_scales
            if score in judge_scales and scales.setdefault(score, judge_scales[score]) != judge_scales[score]:
                raise UserError(f"{source}: two judges named {score} have different scales. Rename one of them.")
        prompts = parse_score_texts(prompts, location)
        if prompts_by_id.setdefault(str(question_id), prompts) != prompts:
            raise UserError(f"{source}: two questions with the id {question_id} have different judge_prompts.")
    if not prompts_by_id:
        raise UserError(f"{source}: no question has 'judge_prompts' or 'judges'.")
    first_prompts = next(iter(prompts_by_id.values()))
    is_uniform = all(prompts == first_prompts for prompts in prompts_by_id.values())
    return Rubric(verbatim={None: first_prompts} if is_uniform else prompts_by_id, scales=scales)


def parse_score_texts(value: Any, location: str) -> dict[str, str]:
    """Validate `value` as {score name: text}. Return it with {prompt}/{completion} renamed to {question}/{answer}."""
    if not isinstance(value, dict) or not value or not all(isinstance(text, str) and text for text in value.values()):
        raise UserError(f"{location} must give a text for each score.")
    for name in value:
        if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{location}: name the score {name!r} with letters, digits and underscores.")
    return {name: normalize_placeholders(text, f"{location}: {name}", ["trait"]) for name, text in value.items()}


def _list_entries(document: Any, source: str) -> list[dict[str, Any]]:
    """Return the question and judge entries of `document`. Its top-level prompts are the default for each question."""
    if isinstance(document, list):
        return [entry for entry in document if isinstance(entry, dict)]
    if isinstance(document, dict):
        defaults = {name: document[name] for name in _PROMPT_SECTIONS if document.get(name) is not None}
        questions = _list_entries(document["questions"], source) if isinstance(document.get("questions"), list) else []
        if defaults or questions:
            return [
                entry if is_judge_entry(entry) or any(map(entry.get, _PROMPT_SECTIONS)) else entry | defaults
                for entry in questions or [{}]
            ]
        prompt_keys = {key for key, value in document.items() if _is_prompt_text(value) or _is_prompt_entry(value)}
        if prompt_keys:
            metadata_keys = set(_DESCRIPTIVE_KEYS) - prompt_keys
            return [{"judge_prompts": {key: value for key, value in document.items() if key not in metadata_keys}}]
    raise UserError(
        f"{source}: not a rubric. It needs 'scores', 'eval_prompt', 'judge_prompts', or prompts with {{answer}} under "
        "their scores' names."
    )


def _is_prompt_text(value: Any) -> bool:
    return isinstance(value, str) and bool(_ANSWER_PLACEHOLDER.search(value))


def _is_prompt_entry(entry: Any) -> bool:
    return isinstance(entry, dict) and any(_is_prompt_text(entry.get(key)) for key in _PROMPT_KEYS)


def _index_by_score(judges: Any, location: str) -> dict[Any, Any]:
    """Return `judges` as a mapping by score name. If it is a list, each judge's `name` or `id` is its score name."""
    if isinstance(judges, dict):
        return judges
    if not isinstance(judges, list):
        raise UserError(f"{location} must give a text for each score.")
    names = [str(get_entry_id(judge) or "") if isinstance(judge, dict) else str(judge) for judge in judges]
    if "" in names or len(set(names)) < len(names):
        raise UserError(f"{location}: each judge needs a distinct 'name'.")
    return dict(zip(names, judges, strict=True))


def _read_judge(score: str, judge: Any, judges: dict[str, Any], location: str) -> tuple[Any, dict[str, Scale | None]]:
    """Return (prompt, scales) for the score named `score`. `judge` is a prompt, a judge entry or a key of `judges`.

    `scales` is `{score: allowed values}`, or empty for the default range 0-100. None means that --labels is required.
    """
    if isinstance(judge, str) and judge not in judges and re.fullmatch(r"[\w.-]+", judge):
        raise UserError(f"{location}: no judge in this file is named {judge}. Copy its entry here.")
    entry = judges.get(judge, judge) if isinstance(judge, str) else judge
    if not isinstance(entry, dict):
        return entry, {}
    judge_type = entry.get("type")
    prompt_key = next((key for key in _PROMPT_KEYS if key in entry), "paraphrases")
    if judge_type not in JUDGE_TYPES and (judge_type or prompt_key == "paraphrases"):
        raise UserError(f"{location}: it needs a 'prompt' and no 'type', or the 'type' {' or '.join(JUDGE_TYPES)}.")
    has_range = judge_type == "rating_judge" or any(entry.get(key) is not None for key in _LLMCOMP_RANGE)
    range_defaults = _LLMCOMP_RANGE if has_range else {}
    supported_keys = (*_DESCRIPTIVE_KEYS, "type", prompt_key, *range_defaults)
    for key, value in entry.items():
        if key not in supported_keys and value is not None and str(value) != _LLMCOMP_DEFAULTS.get(key):
            remedy = "Remove it. A model's params go in a --catalog file"
            if key in ("system", "system_prompt"):
                remedy = "Move its text to the start of the prompt"
            raise UserError(f"{location}: {key!r} would be ignored. {remedy}.")
    prompt = entry.get(prompt_key)
    if prompt_key == "paraphrases":
        if not isinstance(prompt, list) or len(prompt) != 1:
            raise UserError(f"{location}: 'paraphrases' must be a list of one prompt.")
        [prompt] = prompt
    if not range_defaults:
        return prompt, {score: None} if judge_type else {}
    limits = [entry.get(key, default) for key, default in range_defaults.items()]
    return prompt, {score: parse_range(limits, f"{location}: min_rating and max_rating")}
