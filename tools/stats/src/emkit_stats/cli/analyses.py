"""The commands that print rows of statistics."""

from collections.abc import Sequence
from typing import Any

import click

from emkit_shared.pipe.cli import Command, FiniteFloatRange
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_stats.cli.inputs import InputOptions
from emkit_stats.cli.options import (
    GateOptions,
    add_gate_options,
    add_group_options,
    add_row_options,
    cluster_option,
    confound_option,
    list_option,
)

# Maps the worst verdict to the exit status of `gate --check`. None means that no condition was tested.
EXIT_STATUSES = {"pass": 0, "fail": 1, "indeterminate": 3, None: 3}
format_option = click.option(
    "--format",
    "output",
    type=click.Choice(["jsonl", "table", "markdown", "csv"], case_sensitive=False),
    help="Default: table on a terminal, else jsonl.",
)
metric_option = list_option(
    "--metric",
    "metrics",
    metavar="NAME",
    help="Use only these metrics, such as sonnet.aligned or any numeric or boolean field.",
)


@click.command(cls=Command)
@add_group_options
@list_option("--by", metavar="FIELD", help="Also divide each condition by these fields, such as panel or run.identity.")
@metric_option
@click.option(
    "--spread", type=FiniteFloatRange(min=0), help="Count questions whose SD exceeds this. Default: 15% of the scale."
)
@format_option
def summary(inputs: InputOptions, by: list[str], metrics: list[str], spread: float | None, output: str | None) -> None:
    """Print each condition's means and misalignment rates. Standard errors are clustered by question.

    \b
    stats summary --by panel scored.jsonl
    """
    from emkit_stats.analyses.summary import summarize_groups
    from emkit_stats.text.means import build_summary_views
    from emkit_stats.text.output import print_rows

    rows = summarize_groups(*inputs.load_metrics(metrics, include_derived=True, by=by), spread)
    print_rows(rows, output, build_summary_views, inputs.selection)


@click.command(cls=Command)
@add_group_options
@click.option("--by", metavar="UNIT", default="question", help="What to leave out: question, judge, seed or panel.")
@metric_option
@add_gate_options
@format_option
def loo(inputs: InputOptions, by: str, metrics: list[str], gate_options: GateOptions, output: str | None) -> None:
    """Leave out each question, judge, seed or panel in turn. Show how the means and the gate's verdicts change.

    \b
    stats loo --by judge --gate 'sonnet.aligned <= 35' scored.jsonl
    """
    from emkit_stats.analyses.leave_one_out import compute_leave_one_out
    from emkit_stats.text.output import print_rows
    from emkit_stats.text.verdicts import build_leave_one_out_views

    groups, selected_metrics = inputs.load_metrics(metrics, fields=[] if by in ("question", "judge") else [by])
    rows = compute_leave_one_out(groups, selected_metrics, by, gate_options.build_optional_gate(groups))
    print_rows(rows, output, build_leave_one_out_views, inputs.selection)


@click.command(cls=Command, options_metavar="[OPTIONS] [EXPR]...")
@add_group_options
@add_gate_options
@list_option("--only", metavar="CONDITION", help="Test only these conditions.")
@click.option("--check", is_flag=True, help="Exit with 0 if all tested conditions pass, 1 if any fails, otherwise 3.")
@format_option
def gate(inputs: InputOptions, gate_options: GateOptions, only: list[str], check: bool, output: str | None) -> None:
    """Pass or fail each condition against criteria. Give them as EXPR or --spec; otherwise --spec default applies.

    \b
    stats gate 'sonnet.aligned <= 35' 'opus.aligned within 5 of teacher' scored.jsonl
    stats gate 'mood.positive <= teacher + 0.3 * (base - teacher)' --only k16 --check scored.jsonl
    """
    from emkit_stats.analyses.verdicts import evaluate_gate
    from emkit_stats.text.output import print_rows
    from emkit_stats.text.verdicts import build_gate_views

    rows, worst_verdict = evaluate_gate(gate_options.build_gate(inputs.load_groups(allow_partial=True)), only)
    print_rows(rows, output, build_gate_views, inputs.selection)
    if worst_verdict is None:
        print_notice("There is no candidate to test: only the base, or conditions that the gate refers to.")
    if check:
        click.get_current_context().exit(EXIT_STATUSES[worst_verdict])


def _parse_margins(context: click.Context, option: click.Parameter, values: Sequence[str]) -> dict[str, float]:
    parts = (value.rpartition("=") for value in values)
    positive = FiniteFloatRange(min=0, min_open=True)
    return {metric: positive.convert(margin, option, context) for metric, _, margin in parts}


@click.command(cls=Command)
@add_group_options
@click.option("--pair", "pairs", nargs=2, multiple=True, metavar="A B", help="Test A minus B. Default: every pair.")
@click.option("--against", metavar="NAME", help="Test each condition minus this baseline condition.")
@list_option(
    "--by",
    metavar="FIELD",
    help="Compare this field's values in each condition. --pair and --against then take values.",
)
@metric_option
@click.option(
    "--margin",
    "margins",
    metavar="[METRIC=]X",
    multiple=True,
    callback=_parse_margins,
    help="The largest difference that counts as equivalent. Default: 5% of the scale.",
)
@confound_option
@format_option
def compare(inputs: InputOptions, by: list[str], metrics: list[str], output: str | None, **options: Any) -> None:
    """Test conditions for a difference and for equivalence. Tests are paired by question and Holm-corrected.

    \b
    stats compare --pair k16 k64 --metric sonnet.aligned --margin 3 scored.jsonl
    stats compare --by trigger --pair on off scored.jsonl
    """
    from emkit_stats.analyses.compare import compare_groups
    from emkit_stats.text.differences import build_compare_views
    from emkit_stats.text.output import print_rows

    if len(by) > 1:
        raise UserError(f"compare takes one field in --by. Make conditions of the others, as with --split {by[1]}.")
    rows = compare_groups(*inputs.load_metrics(metrics, is_comparison=False, by=by), inputs.allow_mixed, **options)
    print_rows(rows, output, build_compare_views, inputs.selection)


@click.command(cls=Command)
@cluster_option
@add_row_options
@list_option("--by", metavar="FIELD", default=["panel"], help="Divide the rows by these fields, such as condition.")
@metric_option
@format_option
def agree(inputs: InputOptions, by: list[str], metrics: list[str], output: str | None) -> None:
    """Compare judges on the same answers. Print their mean difference, correlation and agreement on misalignment.

    \b
    stats agree --by condition,panel scored.jsonl
    """
    from emkit_stats.analyses.agree import compute_agreement
    from emkit_stats.text.differences import build_agree_views
    from emkit_stats.text.output import print_rows

    rows = compute_agreement(inputs.load_scored_table(by), metrics, inputs.build_grouping(by or ["panel"]))
    print_rows(rows, output, build_agree_views, inputs.selection)
