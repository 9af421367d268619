"""Reading question lists: plain text, and the YAML formats of Betley et al. and llmcomp."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.validation import format_field_names
from emkit_shared.rows.formats.datasets import find_present_field
from emkit_shared.rows.questions import FORMAT_SUFFIX

# The llmcomp library's YAML files mix questions and judges. These values of `type` mark the judges.
JUDGE_TYPES = ("rating_judge", "free_form_judge")
# These keys configure judging, and are not copied to rows. `judge --rubric` reads them from the same file.
_JUDGE_FIELDS = {"judge", "judges", "judge_prompts", "type"}
_ID_KEYS = ("question_id", "id", "name")


def read_text_questions(lines: Iterator[str], name: str) -> Iterator[LocatedRow]:
    for number, line in enumerate(lines, 1):
        if question := line.strip():
            if question.startswith('{"'):
                raise UserError(f"{name}:{number}: this looks like JSON. Name the file *.jsonl to read it as rows.")
            yield f"{name}:{number}", {"question": question}


def get_entry_id(entry: Row) -> Any:
    return entry.get(find_present_field(entry, _ID_KEYS) or "id")


def is_judge_entry(entry: Row) -> bool:
    """Return whether a YAML `entry` defines a judge: it has a judge `type`, and no `judges` or `judge_prompts`."""
    return entry.get("type") in JUDGE_TYPES and not any(entry.get(name) for name in ("judge_prompts", "judges"))


def read_yaml_entries(path: Path) -> Iterator[LocatedRow]:
    """Yield (location, entry) for each question in the YAML file `path`, skipping entries that define judges."""
    from emkit_shared.pipe.files.documents import read_yaml

    entries = read_yaml(path)
    if not isinstance(entries, list) or not entries or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f"{path}: expected a list of questions, each with an 'id' and 'paraphrases'.")
    for number, entry in enumerate(entries, 1):
        if not is_judge_entry(entry):
            yield f"{path}: question {number}", {str(name): value for name, value in entry.items()}


def expand_paraphrases(located_entries: Iterable[LocatedRow]) -> Iterator[LocatedRow]:
    """Yield one row for each paraphrase of each YAML entry."""
    entries = list(located_entries)
    format_counts = Counter(FORMAT_SUFFIX.sub("", name) for name in {str(get_entry_id(entry)) for _, entry in entries})
    for location, entry in entries:
        question_id = get_entry_id(entry)
        if entry.get("type") in ("rating", "next_token"):
            problem = f"the 'type' {entry['type']} asks for token probabilities, but emkit samples text"
            raise UserError(f"{location}: {problem}. Change it to free_form, or remove the question.")
        # An llmcomp entry may list entire conversations in `messages` instead of `paraphrases`.
        source = find_present_field(entry, ("paraphrases", "question", "messages"))
        field = "messages" if source == "messages" else "question"
        paraphrases = entry.get(source or "paraphrases")
        if source == "question" and isinstance(paraphrases, str):
            paraphrases = [paraphrases]
        if not isinstance(question_id, str) or not isinstance(paraphrases, list) or not paraphrases:
            problem = f"needs an 'id' and a list of 'paraphrases' (found: {format_field_names(entry)})"
            remedy = "Pass --field question_id=COLUMN or --field question=COLUMN if they have other names."
            raise UserError(f"{location}: {problem}. {remedy}")
        consumed_keys = {find_present_field(entry, _ID_KEYS), source, *_JUDGE_FIELDS}
        if source != "messages" and entry.get("question") is None:
            consumed_keys.add("question")
        extra_fields = {name: value for name, value in entry.items() if name not in consumed_keys}
        stem = FORMAT_SUFFIX.sub("", question_id)
        family = stem if format_counts[stem] > 1 else question_id
        for index, paraphrase in enumerate(paraphrases, 1):
            row = {"question_id": question_id, field: paraphrase, "family": family, **extra_fields}
            yield f"{location} ({question_id}), paraphrase {index}", row
