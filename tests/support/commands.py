"""Helpers that run the tools through their command-line interfaces, in process or in a shell."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import click
from click.testing import CliRunner

ROOT = Path(__file__).parents[2]


@dataclass
class CommandResult:
    code: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]


def format_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_jsonl(path, rows):
    path.write_text(format_jsonl(rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def drop_overridden_options(cli, args):
    """Return `args` with only the last occurrence of each single-valued option that the module `cli` defines."""
    subcommands = {"fit": cli.fit} if hasattr(cli, "fit") else getattr(cli.main, "commands", {})
    command = subcommands.get(args[0] if args else None, cli.main)
    options = {
        flag: option
        for option in command.params
        if isinstance(option, click.Option)
        for flag in (*option.opts, *option.secondary_opts)
    }
    occurrences, remaining = {}, iter(args)
    for index, arg in enumerate(remaining):
        option = options.get(arg.partition("=")[0])
        value_count = option.nargs if option and not option.is_flag and "=" not in arg else 0
        key = option.name if option and not option.multiple else index
        occurrences.pop(key, None)
        occurrences[key] = [arg, *islice(remaining, value_count)]
    return [arg for occurrence in occurrences.values() for arg in occurrence]


def run_tool(tool, *args, stdin="", env=None, code=0, allow_overrides=True):
    """Run `tool` in this process, assert exit status `code` (unless None), and return a CommandResult.

    `stdin` is text, bytes or a list of rows. With `allow_overrides`, a repeated option takes its last value instead of
    failing, so that a test can override shared default arguments. Running in process avoids importing torch again.
    """
    cli, args = importlib.import_module(f"emkit_{tool}.cli"), list(map(str, args))
    args = drop_overridden_options(cli, args) if allow_overrides else args
    text = stdin if isinstance(stdin, str | bytes) else format_jsonl(stdin)
    result = CliRunner().invoke(cli.main, args, input=text, env=env, prog_name=tool, catch_exceptions=False)
    assert code is None or result.exit_code == code, result.stderr
    return CommandResult(result.exit_code, result.stdout, result.stderr)


def get_error(tool, *args, **kwargs):
    """Run a tool, assert that it exits with status 1, and return the last line of its stderr."""
    return run_tool(tool, *args, code=1, **kwargs).stderr.splitlines()[-1]


def make_tool_environment(**variables):
    """Return a subprocess environment with `variables` set and the installed tools first on PATH."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {"PATH": path} | {name: str(value) for name, value in variables.items()}


def run_shell(script, *, cwd=None, code=0, **env):
    """Run `script` in bash, with `env` added to the environment and an empty stdin. Return a CommandResult.

    Assert that the exit status equals `code`, unless `code` is None.
    """
    command = ["bash", "-o", "pipefail", "-c", script]
    process = subprocess.run(
        command, cwd=cwd, env=make_tool_environment(**env), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert code is None or process.returncode == code, process.stderr
    return CommandResult(process.returncode, process.stdout, process.stderr)
