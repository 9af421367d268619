"""Reading small YAML and JSON files, such as question lists, rubrics and specs, with size and nesting limits."""

import re
from pathlib import Path
from typing import Any

import yaml

from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.inputs import MAX_NESTING, read_document
from emkit_shared.pipe.files.jsonl import check_nesting, decode_json, make_nesting_error

MAX_EXPANDED_VALUES = 1_000_000
MAX_EXPANDED_CHARACTERS = 256 * 2**20


class _TextLoader(yaml.SafeLoader):
    """Loads scalars as strings and rejects repeated keys. Plain YAML would read `010` as 8 and `No` as false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen_keys:
                    problem = f"the key {key.value!r} is repeated"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen_keys.add(key.value)
        return node


def read_json(path: Path) -> Any:
    value = decode_json(read_document(path), str(path))
    check_nesting(value, str(path))
    return value


def read_yaml(path: Path) -> Any:
    """Return the file's content as lists, dicts, None and strings. Numbers and booleans stay strings."""
    text = read_document(path)
    try:
        _check_expansion(text, path)
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: not valid YAML ({error.problem}).") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{path}: not valid YAML ({get_first_line(error)}).") from error


def _check_expansion(text: str, path: Path) -> None:
    """Raise UserError if expanding the aliases in the YAML `text` would exceed the size or nesting limit."""
    values = characters = 0
    sizes: dict[str | None, tuple[int, int]] = {}
    enclosing: list[tuple[str | None, int, int]] = []
    for event in yaml.parse(text, _TextLoader):
        location = f"{path}:{event.start_mark.line + 1 if event.start_mark else 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            enclosing.append((event.anchor, values, characters))
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = enclosing.pop()
            sizes[anchor] = (values - values_before, characters - characters_before)
        elif isinstance(event, yaml.ScalarEvent):
            if re.search("[\ud800-\udfff]", event.value):
                raise UserError(f"{location}: YAML has no \\uD800-\\uDFFF surrogate escapes. Write the character.")
            sizes[event.anchor] = (1, len(event.value))
            values += 1
            characters += len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise UserError(f"{location}: the alias *{event.anchor} is undefined or refers to itself.")
            values += sizes[event.anchor][0]
            characters += sizes[event.anchor][1]
        if len(enclosing) > MAX_NESTING:
            raise make_nesting_error(location)
        if values > MAX_EXPANDED_VALUES or characters > MAX_EXPANDED_CHARACTERS:
            limits = f"{MAX_EXPANDED_VALUES:,} values or {MAX_EXPANDED_CHARACTERS:,} characters"
            raise UserError(f"{location}: with its aliases written out, the file is over {limits}.")
