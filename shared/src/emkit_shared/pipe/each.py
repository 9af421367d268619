"""`--each` runs a command several times in one process, so that the model is loaded and compiled only once."""

import gc
import shlex
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import click

from emkit_shared.pipe.cli import Command
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import STDIN
from emkit_shared.pipe.terminal import print_notice

_RUNS, _CACHE, _COMMON = "emkit.runs", "emkit.cache", "emkit.common"

each_option = click.option(
    "--each",
    metavar="OPTIONS",
    multiple=True,
    expose_value=False,
    help="Run once with these options added. Repeat it for more runs on the same loaded model.",
)


class _Context(click.Context):
    @property
    def command_path(self) -> str:
        """The command's name in usage messages. An --each run uses its parent's name, and is not a subcommand."""
        return self.parent.command_path if self.parent and self.parent.command is self.command else super().command_path


class EachCommand(Command):
    """A command that runs once per --each value. It parses the options of all runs before starting the first."""

    context_class = _Context

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        if _CACHE in context.meta or context.resilient_parsing:
            return super().parse_args(context, args)
        common_values = self.make_parser(context).parse_args(list(args))[0]
        if not common_values.get("each") or common_values.get("help"):
            return super().parse_args(context, args)
        for arguments in (args, *map(_split_options, common_values["each"])):
            self.check_repeated_options(context, arguments)
        context.meta[_CACHE], context.meta[_COMMON] = {}, common_values
        runs = [self.make_context("", [*args, *_split_options(text)], context) for text in common_values["each"]]
        _check_runs(runs)
        context.meta[_RUNS] = runs
        return []

    def check_repeated_options(self, context: click.Context, args: list[str]) -> None:
        """Reject repeated options, unless `args` includes an --each value, which may override a shared option."""
        if _CACHE not in context.meta:
            super().check_repeated_options(context, args)

    def run(self, context: click.Context) -> None:
        if not (runs := context.meta.get(_RUNS)):
            return super().run(context)
        for number, run in enumerate(runs, 1):
            try:
                with run:
                    super().run(run)
            except (UserError, click.UsageError):
                print_notice(f"Run {number} of {len(runs)} failed. Earlier runs finished; later runs did not start.")
                raise
            # Reference cycles would otherwise keep this run's GPU memory allocated during the next run.
            gc.collect()
        return None


def is_each_run() -> bool:
    context = click.get_current_context(silent=True)
    return context is not None and _CACHE in context.meta


def count_common_values(context: click.Context, option: click.Parameter) -> int:
    """Return how many values of the repeatable `option` were given outside --each, and so apply to every run."""
    return len(context.meta.get(_COMMON, {}).get(option.name, ()))


def cache_between_runs[Value](key: Hashable | None, compute: Callable[[], Value]) -> Value:
    """Return the previous --each run's value if its `key` was equal and not None. Otherwise return `compute()`."""
    cache: dict[Hashable, Any] = click.get_current_context().meta[_CACHE] if is_each_run() else {}
    if key not in cache:
        if cache:
            cache.clear()
            gc.collect()
        if key is None:
            return compute()
        cache[key] = compute()
    return cache[key]


def _split_options(text: str) -> list[str]:
    try:
        arguments = shlex.split(text)
    except ValueError as error:
        raise click.UsageError(f"--each {text!r}: {error}.") from error
    if any(argument.partition("=")[0] == "--each" for argument in arguments):
        raise click.UsageError("--each cannot contain another --each.")
    return arguments


def _check_runs(runs: list[click.Context]) -> None:
    output_paths = [run.params["out"].resolve() for run in runs if run.params["out"]]
    if len(set(output_paths)) < len(output_paths):
        raise click.UsageError("Two runs have the same --out. Give one in each --each.")
    for run in runs:
        values = [item for value in run.params.values() for item in (value if isinstance(value, tuple) else [value])]
        is_piped = any(value == STDIN or value.is_fifo() for value in values if isinstance(value, Path))
        if is_piped or not (run.params["files"] or run.params.get("panel")):
            raise click.UsageError("With --each, every run reads its input again. Name a file, not a pipe.")
