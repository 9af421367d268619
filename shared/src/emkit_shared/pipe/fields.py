"""The `--field NAME=COLUMN` option, and InputPaths, which passes the parsed mapping to the row reader."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import click

# Maps an emkit field name to the input column that supplies it.
FieldMapping = Mapping[str, str]

ROW_FIELD_NAMES = (
    *("question", "answer", "system", "messages", "thinking", "prefill", "question_template", "choices", "correct"),
    *("question_id", "family", "panel", "condition", "seed", "sample", "finish_reason", "k", "lr", "train_seed"),
    *("max_tokens", "samples_per_paraphrase", "side", "pair_id"),
)


class InputPaths(tuple[Path, ...]):
    """A command's FILES arguments, together with its --field mapping. An empty tuple means stdin."""

    field_mapping: FieldMapping

    def __new__(cls, paths: Iterable[Path] = (), field_mapping: FieldMapping | None = None) -> Self:
        instance = super().__new__(cls, paths)
        instance.field_mapping = field_mapping or {}
        return instance


def get_field_mapping(files: Sequence[Path]) -> FieldMapping:
    """Return the --field mapping attached to `files`, or an empty mapping if `files` is not an InputPaths."""
    return files.field_mapping if isinstance(files, InputPaths) else {}


def is_score_name(name: str) -> bool:
    """Return whether `name`, the NAME of a --field option, is `aligned`, `coherent` or of the form JUDGE.SCORE."""
    parts = name.split(".")
    return name in ("aligned", "coherent") or (len(parts) == 2 and all(parts))


def parse_field_mapping(context: click.Context, option: click.Parameter, values: Sequence[str]) -> FieldMapping:
    field_mapping: dict[str, str] = {}
    for value in values:
        name, _, column = map(str.strip, value.partition("="))
        if not column:
            raise click.BadParameter(f"write NAME=COLUMN, such as answer=model_output, not {value!a}.")
        if name not in ROW_FIELD_NAMES and not is_score_name(name):
            allowed = f"{', '.join(ROW_FIELD_NAMES)}; or, for a score, aligned, coherent or JUDGE.SCORE"
            raise click.BadParameter(f"unknown NAME {name!a} in {value!a}. Use one of {allowed}.")
        if field_mapping.setdefault(name, column) != column:
            raise click.BadParameter(f"{name!a} has two columns, {field_mapping[name]!a} and {column!a}. Keep one.")
    return field_mapping


def add_input_parameters(command: Any, path_type: click.Path) -> Any:
    """Add the FILES argument and --field option to `command`. It receives both in one `files: InputPaths` value."""

    def build_input_paths(context: click.Context, argument: click.Parameter, paths: Sequence[Path]) -> InputPaths:
        # --field has `is_eager=True`, so click has parsed it before FILES.
        return InputPaths(paths, context.params.pop("field_mapping"))

    command = click.option(
        "--field",
        "field_mapping",
        metavar="NAME=COLUMN",
        multiple=True,
        is_eager=True,
        callback=parse_field_mapping,
        help="Read this column, or dotted path, as the question, answer, choices, seed or another field. Repeatable.",
    )(command)
    return click.argument("files", nargs=-1, type=path_type, callback=build_input_paths)(command)
