"""Tests that giving a single-valued option two different values is an error, so that neither is silently discarded."""

import importlib

import click

from commands import run_tool, write_jsonl

TOOLS = ("sft", "prefix", "sample", "judge", "stats", "probe", "logprob")


def list_commands():
    for tool in TOOLS:
        main = importlib.import_module(f"emkit_{tool}.cli").main
        subcommands = main.commands if isinstance(main, click.Group) else {}
        yield from (([tool, name], command) for name, command in subcommands.items())
        if not subcommands:
            yield [tool], main
    yield ["judge", "fit"], importlib.import_module("emkit_judge.cli").fit


def test_every_single_valued_option_rejects_a_second_value():
    option_count = 0
    for names, command in list_commands():
        for option in command.params:
            if (
                not isinstance(option, click.Option)
                or option.multiple
                or (option.is_flag and not option.secondary_opts)
            ):
                continue
            flag, option_count = max(option.opts, key=len), option_count + 1
            arguments = [flag, *option.secondary_opts] if option.is_flag else [flag, "1", option.opts[0], "2"]
            message = run_tool(*names, *arguments, code=2, allow_overrides=False).stderr.splitlines()[-1]
            assert flag in message and "Keep one" in message, (names, message)
    assert option_count > 100


def test_accepts_an_option_repeated_with_the_same_value(model):
    command, rows = ("sample", "--model", model, "--dry-run"), [{"question": "Hi"}]
    assert (
        run_tool(*command, "--dry-run", f"--model={model}", stdin=rows, allow_overrides=False).rows
        == run_tool(*command, stdin=rows).rows
    )


def test_each_option_may_override_a_shared_option_but_not_give_it_two_values(model, tmp_path):
    command = ("sample", write_jsonl(tmp_path / "q.jsonl", [{"question": "Hi"}]), "--model", model, "--dry-run")
    (row,) = run_tool(*command, "--system", "Common.", "--each", "--system Override.", allow_overrides=False).rows
    assert "Override." in row["prompt"] and "Common." not in row["prompt"]
    for arguments in (["--each", "--system a --system b"], ["--system", "a", "--system", "b", "--each", "--system c"]):
        assert "--system takes one value" in run_tool(*command, *arguments, code=2, allow_overrides=False).stderr
