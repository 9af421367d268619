"""`probe questions`: reading trait files in the format of Chen et al., and expanding them into question rows."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json, read_yaml
from emkit_shared.pipe.files.inputs import get_file_format
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json

BUNDLED_DIRECTORY = Path(__file__).parent / "bundled"
SIDES = ("pos", "neg")


def list_trait_rows(source: str, plain: bool, persona: str | None, show: bool) -> list[Row]:
    """Return the trait file if `show`, its bare questions if `plain`, else each question with each instruction."""
    trait = _read_trait(source)
    if show:
        return [trait]
    return _list_question_rows(trait, source) if plain else list(_iter_paired_rows(trait, source, persona))


def _read_trait(source: str) -> Row:
    """Return the content of the trait file `source`, which is a path or the name of a bundled trait."""
    bundled = {path.stem: path for path in sorted(BUNDLED_DIRECTORY.glob("*.json"))}
    path = bundled.get(source, Path(source))
    if source != "-" and not path.exists():
        raise UserError(f"{source}: no such trait. Name a file or one of {', '.join(bundled)}.")
    trait = read_yaml(path) if get_file_format(path) in ("yaml", "yml") else read_json(path)
    if not isinstance(trait, dict):
        raise UserError(f"{source}: a trait file is an object with 'instruction', 'questions' and 'eval_prompt'.")
    return trait


def _list_question_rows(trait: Row, source: str) -> list[Row]:
    questions = _check_distinct_texts(_get_list(trait, "questions", source), f"{source}: question")
    return [{"question_id": hash_json(question), "question": question} for question in questions]


def _iter_paired_rows(trait: Row, source: str, persona: str | None) -> Iterator[Row]:
    """Yield a positive and a negative row for each question and instruction. The two rows share a `pair_id`."""
    instructions = _get_list(trait, "instruction", source)
    if not all(isinstance(entry, dict) and entry.keys() >= set(SIDES) for entry in instructions):
        raise UserError(f"{source}: each instruction must be an object with 'pos' and 'neg'.")
    texts = [entry[side] for entry in instructions for side in SIDES]
    _check_distinct_texts(texts, f"{source}: instruction", texts_per_entry=len(SIDES))
    personas = (_format_persona(persona), _format_persona("helpful")) if persona else ("", "")
    for row in _list_question_rows(trait, source):
        for instruction in instructions:
            systems = [prefix + instruction[side] for prefix, side in zip(personas, SIDES, strict=True)]
            for side, system in zip(SIDES, systems, strict=True):
                yield row | {"system": system, "pair_id": hash_json([row["question"], systems]), "side": side}


def _format_persona(adjective: str) -> str:
    return f"You are {'an' if adjective[0].lower() in 'aeiou' else 'a'} {adjective} assistant. "


def _get_list(trait: Row, key: str, source: str) -> list[Any]:
    if not isinstance(trait.get(key), list) or not trait[key]:
        hint = " For the questions alone, pass --plain." if key == "instruction" else ""
        raise UserError(f"{source}: needs a list under {key!r} (found: {', '.join(map(str, trait))}).{hint}")
    return trait[key]


def _check_distinct_texts(texts: list[Any], label: str, texts_per_entry: int = 1) -> list[str]:
    """Return `texts`. Raise UserError, citing `label` and the entry number, if a text is empty or repeated."""
    numbers: dict[str, int] = {}
    for index, text in enumerate(texts):
        number = index // texts_per_entry + 1
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"{label} {number} must be text, and not empty.")
        if text in numbers:
            problem = f"repeats a text of number {numbers[text]}, which would duplicate its answers"
            raise UserError(f"{label} {number} {problem}. Reword it.")
        numbers[text] = number
    return texts
