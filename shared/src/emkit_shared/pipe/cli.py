"""Behaviour that all commands share: data-only stdout, one-line errors, and checks of options."""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from copy import copy
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import add_input_parameters
from emkit_shared.pipe.files.jsonl import make_row_writer
from emkit_shared.pipe.files.storage import open_for_writing
from emkit_shared.pipe.terminal import escape_control_characters

_DATA_STREAM, _WRITER = "emkit.data_stream", "emkit.writer"
_HELP_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 110}


class Command(click.Command):
    """A command that writes only data to stdout, and reports expected errors without a traceback."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(_HELP_SETTINGS, show_default=True)

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Parse `args`. Reject repeated options, and unsupported environment variables such as EMKIT_SEED."""
        if not context.resilient_parsing and set(args).isdisjoint(context.help_option_names):
            for option in self.params:
                flag = max(option.opts, key=len)
                variable = "EMKIT_" + flag.lstrip("-").replace("-", "_").upper()
                # Do not reject the environment variable EMKIT_VERSION: users may set it for their own purposes.
                is_setting = isinstance(option, click.Option) and flag != "--version"
                if is_setting and option.envvar != variable and os.environ.get(variable):
                    problem = f"{flag} is not read from the environment, because that would affect other tools too"
                    raise click.ClickException(f"{variable} is set, but {problem}. Unset it, and pass {flag} instead.")
            self.check_repeated_options(context, args)
        return super().parse_args(context, args)

    def check_repeated_options(self, context: click.Context, args: list[str]) -> None:
        """Raise UsageError if `args` set a single-valued option to two values. click would silently keep the last."""
        parameters = [copy(parameter) for parameter in self.get_params(context)]
        single_valued = [option for option in parameters if isinstance(option, click.Option) and not option.multiple]
        for option in single_valued:
            option.multiple = True
        parser = click.Command(None, params=parameters, add_help_option=False).make_parser(context)
        values_by_name = parser.parse_args(list(args))[0]
        for option in single_valued:
            values = list(dict.fromkeys(values_by_name.get(str(option.name), ())))
            if len(values) > 1 and option.secondary_opts:
                raise click.UsageError(f"{option.opts[0]} and {option.secondary_opts[0]} conflict. Keep one.", context)
            if len(values) > 1:
                # The error omits the values, because one may be a URL that contains an API key.
                remedy = "Keep one"
                if any("--each" in parameter.opts for parameter in parameters):
                    remedy += ", or give each value in its own --each"
                flag = max(option.opts, key=len)
                raise click.UsageError(f"{flag} takes one value, but was given {len(values)}. {remedy}.", context)

    def invoke(self, context: click.Context) -> Any:
        try:
            with _reserve_stdout() as context.meta[_DATA_STREAM]:
                return self.run(context)
        except BrokenPipeError:
            context.exit(128 + signal.SIGPIPE)
        except UserError as error:
            raise click.ClickException(escape_control_characters(str(error))) from error
        except UnicodeEncodeError as error:
            text = error.object[max(error.start - 3, 0) : error.end + 3]
            raise click.ClickException(f"An option or a file name is not UTF-8 text, at {text!a}.") from error
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(escape_control_characters(f"{prefix}{error.strerror or error}")) from error
        except MemoryError:
            # The out-of-memory error is raised below, after leaving this block has freed the traceback's memory.
            pass
        raise click.ClickException("Out of memory. Give less input at a time, or use a machine with more memory.")

    def run(self, context: click.Context) -> None:
        # Raise UnicodeEncodeError now if an argument is not UTF-8. A tokenizer would fail later with an unclear error.
        "".join(value for value in context.params.values() if isinstance(value, str)).encode()
        super().invoke(context)


class Group(click.Group):
    command_class = Command

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.context_settings.update(_HELP_SETTINGS)


@contextmanager
def _reserve_stdout() -> Iterator[BinaryIO]:
    """Yield the real stdout, and redirect the output of libraries, native code and child processes to stderr."""
    with ExitStack() as stack:
        stream = sys.stdout.buffer
        if sys.stdout is sys.__stdout__:
            stream = stack.enter_context(open_for_writing(os.dup(1), "w", "stdout"))
            os.dup2(2, 1)
        stack.enter_context(redirect_stdout(sys.stderr))
        yield stream
        stream.flush()


def get_data_stream() -> BinaryIO:
    """Return the running command's real stdout, which is reserved for data."""
    return click.get_current_context().meta[_DATA_STREAM]


def emit_row(row: Any) -> None:
    """Write `row` to stdout as a JSON line and flush, so that the next tool in the pipeline can process it."""
    meta = click.get_current_context().meta
    if _WRITER not in meta:
        meta[_WRITER] = make_row_writer(get_data_stream(), flush=True)
    meta[_WRITER](row)


def combine_options(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that applies all `decorators`, so that commands can share a group of click options."""

    def apply_decorators(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply_decorators


def make_version_option(package: str) -> Callable[[Any], Any]:
    return click.version_option(package_name=package, message="%(package)s %(version)s")


def build_options[Options](cls: type[Options], values: dict[str, Any]) -> Options:
    """Build the dataclass `cls` from the entries of `values` (click's parsed options) that match its field names."""
    return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})  # type: ignore[arg-type]


class FiniteFloatRange(click.FloatRange):
    """A float range that rejects NaN and infinity, which `click.FloatRange` can accept."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


input_files = partial(add_input_parameters, path_type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
allow_incomplete_option = click.option("--allow-incomplete", is_flag=True, help="Accept input from an unfinished run.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace output made with other settings or input.")
