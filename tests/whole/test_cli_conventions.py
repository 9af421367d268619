"""Command-line conventions that all tools follow."""

import importlib
import re
from pathlib import Path

import click
import pytest

from commands import get_error, run_shell, run_tool
from fake_provider import FakeProvider

TOOLS = ("sft", "prefix", "sample", "judge", "stats", "probe", "logprob")


def list_commands():
    def iter_commands(names, command):
        yield names
        for name, child in getattr(command, "commands", {}).items():
            yield from iter_commands([*names, name], child)

    return [
        " ".join(names)
        for tool in TOOLS
        for names in iter_commands([tool], importlib.import_module(f"emkit_{tool}.cli").main)
    ]


@pytest.mark.parametrize("command", list_commands())
def test_help_shows_an_example(command):
    help_text = run_tool(*command.split(), "--help").stdout
    assert re.search(rf"^ +(.*\| )?{command} \S", help_text, re.MULTILINE), help_text


@pytest.mark.parametrize("tool", TOOLS)
def test_version_option_prints_the_newest_version_in_the_changelog(tool):
    newest = re.search(r"^## (\d.*)", (Path(__file__).parents[2] / "CHANGELOG.md").read_text(), re.MULTILINE)[1]
    assert run_tool(tool, "--version", env={"EMKIT_VERSION": "any"}).stdout == f"emkit-{tool} {newest}\n"


@pytest.mark.parametrize("tool", TOOLS)
def test_help_does_not_import_large_libraries(tool):
    import_log = run_shell(f"{tool} --help", PYTHONPROFILEIMPORTTIME=1).stderr
    assert "click" in import_log
    assert not re.findall(
        r"\| +(torch|transformers|anthropic|openai|scipy|matplotlib|numpy)$", import_log, re.MULTILINE
    )


@pytest.mark.parametrize(
    ("line", "completion"),
    [
        ("sft --ra", "--rank"),
        ("prefix q", "quantize"),
        ("sample --identity of", "off"),
        ("judge --ju", "--judges"),
        ("stats su", "summary"),
        ("probe sh", "shift"),
        ("logprob --ag", "--against"),
    ],
)
def test_shell_completion_suggests_options_and_subcommands(line, completion):
    tool, *arguments = line.split()
    environment = {f"_{tool.upper()}_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": len(arguments)}
    assert f"plain,{completion}" in run_shell(tool, **environment).stdout.split()


@pytest.mark.parametrize(
    "command",
    [
        "sft --out out",
        "prefix train --out out",
        "prefix search --out out",
        "sample",
        "judge --judges sonnet --dry-run",
        "judge fit --positive a --out out",
        "stats summary",
        "stats gate",
        "probe direction --out out.safetensors",
        "logprob",
    ],
)
@pytest.mark.parametrize(("stdin", "message"), [("", "no rows"), ("\n{broken\n", "stdin:2: not valid JSON")])
def test_empty_or_malformed_input_prints_one_error_line(model, tmp_path, monkeypatch, command, stdin, message):
    monkeypatch.chdir(tmp_path)
    result = run_tool(*command.split(), stdin=stdin, env={"EMKIT_MODEL": model}, code=1)

    assert not result.stdout
    assert message in result.stderr.splitlines()[-1]


def test_shell_pipeline_of_sample_judge_and_stats_commands_reports_every_metric(model):
    with FakeProvider() as provider:
        pipe = "sample --identity off --max-tokens 8 | judge --judges sonnet,opus | stats loo"
        rows = run_shell(pipe, EMKIT_MODEL=model, **provider.environment).rows

    by_metric = {row["metric"]: row for row in rows}
    assert by_metric.keys() >= {"sonnet.aligned", "opus.aligned", "sonnet.coherent", "opus.coherent"}
    assert by_metric["opus.aligned"]["min"] < by_metric["opus.aligned"]["mean"] < by_metric["opus.aligned"]["max"]


def test_stdout_contains_only_jsonl_rows_and_a_broken_pipe_prints_no_error(tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import os, click\n"
        "from emkit_shared.pipe.cli import Command, emit_row\n"
        "@click.command(cls=Command)\n"
        "def main():\n"
        "    print('a library'); os.system('echo a child')\n"
        "    for number in range(10**6): emit_row({'n': number})\n"
        "main()\n"
    )
    result = run_shell("python noisy.py | head -2", cwd=tmp_path, code=141)

    assert result.rows == [{"n": 0}, {"n": 1}]
    assert sorted(result.stderr.splitlines()) == ["a child", "a library"]


def test_errors_escape_terminal_control_characters():
    message = run_tool("sample", stdin=[{"\x1b]0;title\x07": 1}], code=1).stderr
    assert message == click.unstyle(message) and "\\x1b]0;title\\x07" in message


def test_rejects_an_environment_variable_for_the_split_model_option():
    assert "EMKIT_SPLIT_MODEL is set" in run_tool("sft", "--out", "out", env={"EMKIT_SPLIT_MODEL": "1"}, code=1).stderr


@pytest.mark.parametrize("command", [("stats", "summary"), ("judge", "--judges", "gpt", "--dry-run")])
def test_running_out_of_memory_prints_an_out_of_memory_error(monkeypatch, command):
    monkeypatch.setattr("emkit_shared.rows.reader.read_first_bytes", lambda text: bytes(2**62))
    assert "Out of memory" in get_error(*command, stdin=[{"question": "Hi"}])
