"""Click options that define a condition, by flags or by `--conditions` files. This module does not import torch."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from emkit_shared.model.options import prompt_modifier_options
from emkit_shared.pipe.cli import combine_options
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import STDIN
from emkit_shared.pipe.params import param_option

if TYPE_CHECKING:
    from emkit_shared.rows.conditions import LocatedRecord

_STEERING_FLAGS = ("steer", "layer", "coef", "ablate")
_RECORD_FLAGS = ("condition", "adapter", "prefix", "system", "question_template", "prefill", *_STEERING_FLAGS)

condition_options = combine_options(
    click.option("--adapter", metavar="DIR", help="A LoRA adapter: a directory or a Hugging Face name."),
    click.option("--prefix", metavar="DIR", help="A soft or hard prefix, as written by a `prefix` command."),
    click.option("--system", help="Text for the system turn."),
    prompt_modifier_options,
    click.option("--steer", metavar="FILE", help="A vector, such as one from `probe direction`."),
    click.option("--layer", type=int, help="The layer L to steer: hidden_states[L], the output of block L - 1."),
    click.option("--coef", type=float, help="Add the --steer vector, multiplied by this number, at --layer."),
    click.option(
        "--ablate",
        is_flag=True,
        default=None,
        help="Instead of adding the --steer vector, project its direction at --layer out of every layer.",
    ),
    click.option(
        "--condition", metavar="NAME", help="The condition's name.  [default: the adapter's or prefix's, else base]"
    ),
    click.option(
        "--conditions",
        multiple=True,
        type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
        help="Condition records (JSONL) to run on one loaded model, in place of the options above. Repeatable.",
    ),
    param_option,
)


def build_condition_records(values: dict[str, Any]) -> "list[LocatedRecord]":
    """Return the condition records from the `--conditions` files, or else one record built from the flags."""
    from emkit_shared.rows.conditions import ConditionRecord, read_condition_records

    if "train_seed" in values["params"]:
        raise UserError("--param train_seed is reserved, as it seeds the sampler's random numbers. Use another name.")
    flags = {name: values[name] for name in _RECORD_FLAGS if values[name] is not None}
    if not values["conditions"]:
        return [("The options", ConditionRecord.from_row(flags, "The options").with_params(values["params"]))]
    if flags:
        raise click.UsageError(f"With --conditions, put --{next(iter(flags)).replace('_', '-')} into the records.")
    records = read_condition_records(values["conditions"])
    for location, record in records:
        for name, value in values["params"].items():
            if (stored := (record.params or {}).get(name, value)) != value:
                raise UserError(f"{location}: --param {name} is {value}, but this record has {stored}. Keep one.")
    return [(location, record.with_params(values["params"])) for location, record in records]


def check_single_stdin(values: dict[str, Any]) -> None:
    """Raise UsageError if the parsed options `values` read both the conditions and the answers from stdin."""
    if STDIN in values["conditions"] and (not values["files"] or STDIN in values["files"]):
        raise click.UsageError("With --conditions on stdin, name a file of answers.")
