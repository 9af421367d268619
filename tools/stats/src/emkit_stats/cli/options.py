"""The options that several commands share, and the decorators that collect them into dataclasses."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from emkit_shared.pipe.cli import FiniteFloatRange, allow_incomplete_option, combine_options
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import InputPaths, add_input_parameters, get_field_mapping
from emkit_stats.cli.inputs import InputOptions
from emkit_stats.table.selection import COHERENT_FROM, MISALIGNED_BELOW

if TYPE_CHECKING:
    from emkit_stats.gate.evaluation import Gate
    from emkit_stats.gate.preconditions import Allowances
    from emkit_stats.gate.spec import Spec
    from emkit_stats.groups.group import Group

CRITERION_PATTERN = re.compile(r"[<>=≤≥]|\swithin\s")


def _split_commas(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def list_option(*names: str, **settings: Any) -> Callable[[Any], Any]:
    """Return a click option that takes several names, either separated by commas or by repeating the option."""
    return click.option(*names, multiple=True, callback=_split_commas, **settings)


confound_option = list_option(
    "--allow-confound",
    "allowed_confounds",
    metavar="NAME",
    help="Accept that the conditions differ in this setting, such as temperature.",
)
_threshold_option = partial(click.option, type=FiniteFloatRange(0, 100), metavar="SCORE")
_row_options = combine_options(
    partial(add_input_parameters, path_type=click.Path(allow_dash=True, readable=False, path_type=Path)),
    click.option(
        "--where",
        metavar="EXPR",
        multiple=True,
        help="Only rows that pass, as in 'panel == direct and sonnet.coherent >= 50' or 'answer ~ sorry'.",
    ),
    click.option(
        "--name-fields",
        metavar="REGEX",
        help=r"Take fields from each file's name, as in 'layer(?P<layer>\d+)_scale(?P<scale>[^_]+)'.",
    ),
    list_option("--split", metavar="FIELD", help="Make each value of these fields a condition, such as model."),
    click.option("--rename", metavar="OLD=NEW", multiple=True, help="Rename a condition or a cell."),
    _threshold_option(
        "--misaligned-below", help=f"A coherent answer is misaligned below this. Default: {MISALIGNED_BELOW}."
    ),
    _threshold_option("--coherent-from", help=f"The lowest score of a coherent answer. Default: {COHERENT_FROM}."),
    click.option("--allow-mixed", is_flag=True, help="Pool or compare rows although their settings or judges differ."),
    allow_incomplete_option,
)
cluster_option = click.option(
    "--cluster",
    metavar="FIELD",
    help="Treat rows with the same value of this field as correlated when computing intervals. "
    "Default: rows with the same question id or text.",
)


def add_row_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that select rows, and pass their values to `command` as one argument, `inputs`."""

    @wraps(command)
    def call_command(**options: Any) -> None:
        # Leave `metrics` in `options`, because both InputOptions and `command` need it.
        names = {field.name for field in fields(InputOptions)}.intersection(options) - {"metrics"}
        inputs = InputOptions(**{name: options.pop(name) for name in names}, metrics=options.get("metrics", ()))
        command(inputs=inputs, **options)

    return _row_options(call_command)


def add_group_options(command: Callable[..., None]) -> Callable[..., None]:
    separate = click.option("--separate-seeds", is_flag=True, help="Report each training seed separately, not pooled.")
    return separate(cluster_option(add_row_options(command)))


@dataclass
class GateOptions:
    spec: "Spec | None"
    aliases: dict[str, str]
    allowances: "Allowances"

    def build_optional_gate(self, groups: "Sequence[Group]") -> "Gate | None":
        if self.spec:
            return self.build_gate(groups)
        if self.aliases or self.allowances.base_pass or self.allowances.confounds:
            raise UserError(
                "--alias, --allow-base-pass and --allow-confound apply to a gate. Pass --spec or --gate, or omit them."
            )
        return None

    def build_gate(self, groups: "Sequence[Group]") -> "Gate":
        from emkit_stats.gate.evaluation import Gate
        from emkit_stats.gate.spec import load_spec

        return Gate(self.spec or load_spec("default"), groups, self.aliases, self.allowances)


def add_gate_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the gate's options to `command` as one argument, `gate_options`. List it below `@add_group_options`."""

    @wraps(command)
    def call_command(
        inputs: InputOptions, spec: str | None, criteria: Sequence[str], aliases: Sequence[str], **options: Any
    ) -> None:
        from emkit_stats.gate.preconditions import Allowances
        from emkit_stats.gate.spec import load_spec, parse_spec

        positional_criteria = [str(path) for path in inputs.files if _is_criterion(path)]
        paths = [path for path in inputs.files if str(path) not in positional_criteria]
        inputs.files = InputPaths(paths, get_field_mapping(inputs.files))
        criteria = [*criteria, *positional_criteria]
        if spec and criteria:
            raise UserError("Give either criteria or --spec, so that one hash stands for the whole gate.")
        if not all("=" in alias for alias in aliases):
            raise UserError("--alias takes NAME=CONDITION, as in teacher=insecure.")
        gate_spec = load_spec(spec) if spec else parse_spec(criteria) if criteria else None
        base_pass, confounds = options.pop("allow_base_pass"), tuple(options.pop("allowed_confounds"))
        allowances = Allowances(inputs.allow_incomplete, inputs.allow_mixed, base_pass, confounds)
        gate_options = GateOptions(gate_spec, dict(alias.split("=", 1) for alias in aliases), allowances)
        terms = [term for criterion in (gate_spec.criteria if gate_spec else ()) for term in criterion.terms]
        inputs.metrics = [*inputs.metrics, *(term.metric for term in terms)]
        command(inputs=inputs, gate_options=gate_options, **options)

    return combine_options(
        click.option(
            "--spec",
            metavar="NAME|FILE",
            help="The gate's criteria: a YAML file, `default` (about as misaligned and coherent as the teacher, and "
            "classified as the teacher about as often) or `h2` (the original study's fixed thresholds).",
        ),
        click.option("--gate", "criteria", metavar="EXPR", multiple=True, help="A criterion of the gate."),
        click.option(
            "--alias", "aliases", metavar="NAME=CONDITION", multiple=True, help="Use CONDITION for the criteria's NAME."
        ),
        click.option("--allow-base-pass", is_flag=True, help="Accept a pass even if the base model passes too."),
        confound_option,
    )(call_command)


def _is_criterion(argument: Path) -> bool:
    return bool(CRITERION_PATTERN.search(str(argument))) and not os.path.exists(argument)  # noqa: PTH110
