"""Formatting, sorting, shortening and wrapping values for use as labels."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from rich.cells import cell_len, chop_cells

from emkit_shared.pipe.numbers import parse_boolean, parse_number
from emkit_shared.pipe.terminal import escape_control_characters

ELLIPSIS = "…"
MAX_LABEL_WIDTH = 36
MAX_LISTED_VALUES = 4
# Matches a word and the separators after it. Numbers such as 0.5 and 1e-4 are one word.
_TOKEN = re.compile(r"(?:(?<=\d)(?:\.|[eE]-)(?=\d)|[^\W_])+[\W_]*|[\W_]+")


def matches_text(value: Any, text: str) -> bool:
    """Return whether the command-line string `text` equals `value`, compared as booleans, numbers or strings."""
    formatted = format_value(value)
    if parse_boolean(value) is not None:
        return parse_boolean(value) == parse_boolean(text)
    return formatted == text or (parse_number(value) is not None and parse_number(value) == parse_number(text))


def get_natural_sort_key(value: Any) -> tuple[Any, ...]:
    """Return a sort key that orders numbers first, `layer2` before `layer10`, and None last."""
    if (number := parse_number(value)) is not None:
        return 0, number
    return 1 + (value is None), re.sub("[0-9]+", lambda digits: digits[0].zfill(20), format_value(value))


def mask_value(name: str, field: str, value: Any) -> str:
    """Replace the value of `field` in the condition name `name` by `*`: `lora-step200` becomes `lora-step*`."""
    if parse_number(value) is None:
        spans = [match.span() for match in re.finditer(rf"(?<![^\W_]){re.escape(format_value(value))}(?![^\W_])", name)]
    else:
        # A hyphen before a number is a minus sign only if `value` is negative.
        sign = "-" if format_value(value).startswith("-") else ""
        numbers = re.finditer(sign + r"[0-9]+(?:\.[0-9]+)?(?:[eE]-?[0-9]+)?", name)
        spans = [match.span() for match in numbers if parse_number(match[0]) == parse_number(value)]
    after_field = [span for span in spans if name[: span[0]].rstrip("-_= ").endswith(field.rpartition(".")[2])]
    for start, end in (after_field or spans)[-1:]:
        return f"{name[:start]}*{name[end:]}"
    return name


def shorten_labels(names: Iterable[str], width: int = MAX_LABEL_WIDTH) -> dict[str, str]:
    """Map each name to a unique label of up to `width` columns, by eliding words that names share, then the middle."""
    tokens = {name: _TOKEN.findall(name) for name in names}
    labels = {name: name for name in tokens}
    long_names = [name for name in tokens if cell_len(name) > width]
    counts, dropped = Counter(token for name in long_names for token in dict.fromkeys(tokens[name])), set[str]()
    for token, count in counts.most_common():
        if count < 2 or all(cell_len(labels[name]) <= width for name in long_names):
            break
        candidate = labels | {name: _drop_tokens(tokens[name], dropped | {token}) for name in long_names}
        # Labels must stay unique and keep a letter, because a bare number such as `…1` is uninformative.
        if len(set(candidate.values())) == len(candidate) and all(
            any(map(str.isalpha, candidate[name])) for name in long_names
        ):
            labels, dropped = candidate, dropped | {token}
    shortened = {name: _truncate_middle(label, width) for name, label in labels.items()}
    counts = Counter(shortened.values())
    return {name: label if counts[label] == 1 else labels[name] for name, label in shortened.items()}


def wrap_label(label: str, width: int) -> str:
    """Wrap `label` at word boundaries where possible, so that `rank16` is not split into `rank1` and `6`."""
    lines = [""]
    for token in _TOKEN.findall(label):
        lines += [""] if len(lines[-1]) > 1 and cell_len(lines[-1] + token) > width else []
        lines[-1] += token
    return "\n".join(part for line in lines for part in wrap_words(line, width + 4))


def wrap_words(text: str, width: int) -> Iterator[str]:
    """Yield the lines of `text` wrapped to `width` terminal columns. A CJK character takes two columns."""
    line, line_width = "", 0
    for word in re.findall(" *[^ ]+", escape_control_characters(text)):
        if line_width and line_width + cell_len(word) > width:
            yield line
            line, line_width, word = "", 0, word.lstrip(" ")
        if cell_len(word) > width:
            *full_lines, word = chop_cells(word, width)
            yield from full_lines
        line, line_width = line + word, line_width + cell_len(word)
    yield line


def format_list(values: Sequence[Any]) -> str:
    names = list(map(format_value, values[:MAX_LISTED_VALUES]))
    suffix = f" and {len(values) - MAX_LISTED_VALUES} more" if len(values) > MAX_LISTED_VALUES else ""
    return ", ".join(map(shorten_labels(names).__getitem__, names)) + suffix


def _drop_tokens(tokens: list[str], dropped: set[str]) -> str:
    text = "".join(ELLIPSIS if token in dropped else token for token in tokens)
    return re.sub(f"[-_/ ]*{ELLIPSIS}+", ELLIPSIS, text)


def _truncate_middle(label: str, width: int) -> str:
    if cell_len(label) <= width:
        return label
    return chop_cells(label, width // 2)[0] + ELLIPSIS + chop_cells(label[::-1], (width - 1) // 2)[0][::-1]


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
