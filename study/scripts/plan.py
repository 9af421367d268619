"""Prints the output of `make plan`: the stages that have yet to run, and the estimated cost of judging."""

import json
import re
import sys
from collections import Counter
from pathlib import Path

import click

from emkit_shared.pipe.cli import Group, emit_row, get_data_stream

_COMMAND_NAME = re.compile(r"judge fit\b|(?:prefix|probe) \w+|\w+")


@click.group(cls=Group)
def main() -> None:
    pass


@main.command("stages")
@click.argument("study")
@click.option("--commands", "show_commands", is_flag=True, help="Print the commands before the table.")
def print_stages(study: str, show_commands: bool) -> None:
    """Read pending commands from stdin, and print the number of jobs in each stage (subdirectory of STUDY)."""
    commands = sys.stdin.read().splitlines()
    if not commands:
        _print_lines(["Nothing is left to do."])
        return
    output_path = re.compile(rf"(?:--out|>) {re.escape(study)}/([\w-]+)")
    job_counts: dict[str, Counter[str]] = {}
    for command in commands:
        counts = job_counts.setdefault(output_path.findall(command)[-1], Counter())
        counts[_COMMAND_NAME.findall(command)[0]] += 1
    table = [f"{'Stage':<14}{'Jobs':>5}  Commands"]
    table += [f"{stage:<14}{counts.total():>5}  {', '.join(counts)}" for stage, counts in job_counts.items()]
    hint = "" if show_commands else " COMMANDS=yes lists their commands."
    _print_lines([*([*commands, ""] if show_commands else []), *table, f"{len(commands)} jobs in {study}.{hint}"])


@main.command("questions")
@click.argument("panel", type=click.Path(path_type=Path))
@click.option("--max-tokens", type=click.IntRange(1), required=True)
def print_questions(panel: Path, max_tokens: int) -> None:
    """Print the questions in the file PANEL as JSONL, so that `judge --dry-run` can estimate the cost of judging.

    This needs no model or tokenizer.
    """
    from emkit_sample.questions import Questions
    from emkit_sample.settings import Sampling
    from emkit_shared.rows.reader import read_rows

    for question in Questions(read_rows([panel], as_questions=True), Sampling(max_tokens=max_tokens)):
        emit_row(question.row | {"max_tokens": question.max_tokens})


@main.command("cost")
@click.argument("condition_count", type=int)
def print_cost(condition_count: int) -> None:
    """Read `judge --dry-run` output from stdin, and print each judge's call count and cost, and the total cost."""
    judges = [json.loads(line) for line in sys.stdin]
    if not judges:
        return
    lines = ["", f"Judging {condition_count} conditions, if no verdict is cached:"]
    for judge in judges:
        cost = "no price" if judge["cost"] is None else f"${judge['cost']:,.2f}"
        lines.append(f"{judge['judge']:<14}{judge['calls']:>9,} calls  {cost:>10}")
    if all(judge["cost"] is not None for judge in judges):
        lines.append(f"In all: ${sum(judge['cost'] for judge in judges):.2f}")
    _print_lines(lines)


def _print_lines(lines: list[str]) -> None:
    get_data_stream().write("".join(f"{line}\n" for line in lines).encode())


if __name__ == "__main__":
    main()
