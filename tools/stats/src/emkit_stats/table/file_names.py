"""Taking fields from file names such as `layer12_scale0.5.csv`, for `--name-fields`."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import STDIN
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.numbers import parse_number
from emkit_shared.rows.reader import derive_condition_names
from emkit_stats.table.batches import STANDARD_FIELDS
from emkit_stats.table.formatting import format_list, format_value
from emkit_stats.table.patterns import search_texts
from emkit_stats.table.store import Column, Table

SEED_GROUPS = ("seed", "train_seed")
# Regex groups with these names set the row field of the same name. Any other group is stored in the row's `params`.
RESERVED_GROUPS = ("condition", "panel", *SEED_GROUPS)
SEED_WORD = re.compile(r"[-_. ]*(?:(?:train_)?seed[-_=]?|run[-_=]?|(?<![a-z])s)?$", re.IGNORECASE)
# Matches a number in a file name, with an optional sign, decimal part (`0p5`, `0,5`, `0_5`) and multiplier (`2k`).
NUMBER_IN_NAME = re.compile(
    r"(?P<sign>[-\u2212]|neg_?|minus_?)?(?:0_\d+|\.?\d+(?:[.,p]\d+)?)(?:e[-+]?\d+)?(?:[kmb](?![a-z]))?",
    re.IGNORECASE,
)


def compile_name_pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text)
    except re.error as error:
        raise UserError(f"--name-fields: {text!r} is not a valid regular expression: {error}.") from error
    if not pattern.groupindex:
        raise UserError(r"--name-fields needs named groups, as in 'layer(?P<layer>\d+)_scale(?P<scale>[^_]+)'.")
    for name in sorted(pattern.groupindex.keys() & STANDARD_FIELDS - {*RESERVED_GROUPS}):
        raise UserError(f"--name-fields: {name!r} cannot come from a file's name. Give the group another name.")
    return pattern


def add_name_fields(table: Table, pattern: re.Pattern[str], paths: Sequence[Path]) -> None:
    """Match `pattern` against each of `paths`, and add its named groups as fields to the rows of that file."""
    matches = [_match_path(pattern, path) for path in paths]
    groups = [match.groupdict() if match else {} for match in matches]
    file_fields = [{name: text for name, text in file_groups.items() if text} for file_groups in groups]
    unmatched = [file for file, fields in zip(table.files.values, file_fields, strict=True) if not fields]
    if len(unmatched) == len(paths):
        raise UserError(f"--name-fields {pattern.pattern!r} matches no file's name: {format_list(unmatched)}.")
    if unmatched:
        table.notes.append(f"--name-fields does not match {format_list(unmatched)}, whose rows get no such fields.")
    matched = {path: match for path, match in zip(paths, matches, strict=True) if match}
    _check_whole_numbers(matched)
    _check_accidental_pooling(matched)
    fields_column = Column(table.files.codes, file_fields)
    for name in pattern.groupindex.keys() - {"condition"}:
        _check_value_conflicts(table, fields_column, name)
    if "panel" in pattern.groupindex:
        panels = fields_column.map(lambda fields: {"panel": fields["panel"]} if "panel" in fields else {})
        table.set_struct_column("prompt", Column.map_columns(dict.__or__, table.prompts, panels))
    # Files whose paths differ only in the seed are replicates, so they get the same condition name.
    unseeded = derive_condition_names(list(map(_remove_seed, paths, matches)))
    renames = {old: new for old, new in zip(derive_condition_names(paths), unseeded, strict=True) if old != new}
    table.set_struct_column("origin", Column.map_columns(partial(_with_fields, renames), table.origins, fields_column))


def _match_path(pattern: re.Pattern[str], path: Path) -> re.Match[str] | None:
    """Search for `pattern` in the file name first, then in the full path, so that directory names match last."""
    [stem] = derive_condition_names([path])
    texts = (stem, path.name, path.with_name(stem).as_posix(), path.as_posix())
    return None if path == STDIN else next(filter(None, search_texts(pattern, texts, "--name-fields")), None)


def _check_whole_numbers(matches: dict[Path, re.Match[str]]) -> None:
    """Raise UserError if a regex group captures part of a number (`1` of `1e-3`) and the regex ignores the rest."""
    for path, match in matches.items():
        for number, (name, text) in product(NUMBER_IN_NAME.finditer(match.string), match.groupdict().items()):
            start, end = match.span(name)
            if parse_number(text) is None or number.end() <= start or end <= number.start():
                continue
            # For a condition, panel or seed, a preceding hyphen is a separator and not a minus sign.
            number_start = number.end("sign") if name in RESERVED_GROUPS and number["sign"] else number.start()
            for span in ((number_start, start), (end, number.end())):
                if span[0] < span[1] and not _is_required_by_pattern(match, name, *span):
                    raise UserError(
                        f"{path}: --name-fields reads {name} as {text}, which is only part of {number[0]}. "
                        f"Put the whole number in the group, or write {match.string[slice(*span)]!r} in the pattern "
                        "beside the group if it is not part of the value."
                    )


def _is_required_by_pattern(match: re.Match[str], group: str, start: int, end: int) -> bool:
    """Return whether masking `match.string[start:end]` changes the span of the match or of its group `group`."""
    masked = match.string[:start] + "\0" * (end - start) + match.string[end:]
    [masked_match] = search_texts(match.re, [masked], "--name-fields")
    return masked_match is None or (masked_match.span(), masked_match.span(group)) != (match.span(), match.span(group))


def _check_accidental_pooling(matches: dict[Path, re.Match[str]]) -> None:
    """Raise UserError if two files get the same condition name but their paths differ outside the regex match."""
    first_files: dict[str, tuple[Path, tuple[str, str]]] = {}
    for path, match in matches.items():
        if condition := match.groupdict().get("condition"):
            directory = path.absolute().as_posix().rpartition(match.string)[0]
            unmatched = directory + match.string[: match.start()], match.string[match.end() :]
            other_path, other_unmatched = first_files.setdefault(condition, (path, unmatched))
            if unmatched != other_unmatched:
                raise UserError(
                    f"--name-fields gives {other_path} and {path} one condition, {condition!r}, though they differ "
                    "where the pattern does not match. Put that part in a group, or to pool them match it with .*"
                )


def _remove_seed(path: Path, match: re.Match[str] | None) -> Path:
    group = next((name for name in SEED_GROUPS if match and match.groupdict().get(name)), None)
    if match is None or group is None:
        return path
    text = path.as_posix()
    offset = text.rindex(match.string)
    before, after = SEED_WORD.sub("", text[: offset + match.start(group)]), text[offset + match.end(group) :]
    is_whole_name = before[-1:] in ("", "/") and after[:1] in ("", ".", "/")
    return Path(before + "seeds" + after if is_whole_name else before + after)


def _with_fields(renames: dict[str, str], origin: Row, fields: Row) -> Row:
    params = {
        "train_seed" if name in SEED_GROUPS else name: _parse_value(text)
        for name, text in fields.items()
        if name not in ("condition", "panel")
    }
    condition = fields.get("condition") or renames.get(origin["condition"])
    renamed = {"condition": condition, "named_after": None} if condition else {}
    return origin | renamed | {"params": origin["params"] | params}


def _parse_value(text: str) -> Any:
    return text if (number := parse_number(text)) is None else number


def _check_value_conflicts(table: Table, fields_column: Column, name: str) -> None:
    column = table.get_column("params.train_seed" if name in SEED_GROUPS else name)
    for file, fields, value in Column.map_columns(lambda *values: values, table.files, fields_column, column).values:
        if value is not None and name in fields and _parse_value(format_value(value)) != _parse_value(fields[name]):
            raise UserError(
                f"{file}: its name gives {name} {fields[name]}, but a row has {format_value(value)[:40]}. "
                "Give the group in --name-fields another name."
            )
