"""`--param NAME=VALUE`: user-defined labels that are stored in a condition's `params`."""

import re

import click

from emkit_shared.pipe.each import count_common_values
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.numbers import parse_number

# Number-like values that stay strings: names such as 007, lists such as 1,2, and integers too long for a float.
_TEXT_LABEL = re.compile(r"\+|-?0\d|-?0[eE]|-?\d{16,}$|.*,")


def _parse_params(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> Row:
    """Return the --param values by name. A --param inside --each overrides one of the same name outside --each."""
    common_count = count_common_values(context, option)
    return _parse_assignments(texts[:common_count]) | _parse_assignments(texts[common_count:])


def _parse_assignments(texts: tuple[str, ...]) -> Row:
    params: Row = {}
    for text in texts:
        name, _, value = map(str.strip, text.partition("="))
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or not value or not value.isprintable():
            raise click.BadParameter(f"write NAME=VALUE, with letters, digits and _ in the name, not {text!a}.")
        parsed = _parse_value(value)
        if params.setdefault(name, parsed) != parsed:
            raise click.BadParameter(f"{name} is given twice, as {params[name]} and as {value}. Keep one.")
    return params


def _parse_value(value: str) -> object:
    number = None if _TEXT_LABEL.match(value) or not value.isascii() else parse_number(value)
    return {"true": True, "false": False}.get(value, value) if number is None else number


param_option = click.option(
    "--param",
    "params",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parse_params,
    help="A label in the condition's params, such as ratio=0.1, for later tables and plots. Repeatable.",
)
