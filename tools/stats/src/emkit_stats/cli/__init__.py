"""The `stats` command."""

import click

from emkit_shared.pipe.cli import Group, make_version_option
from emkit_stats.cli.analyses import agree, compare, gate, loo, summary
from emkit_stats.cli.inspection import plot, report, show


@click.group(cls=Group, commands=[summary, gate, loo, compare, agree, show, plot, report])
@make_version_option("emkit-stats")
def main() -> None:
    """Turn scored answers, as JSONL rows or result CSVs, into intervals, verdicts and figures.

    \b
    sample | judge --judges sonnet,opus | stats summary
    """
