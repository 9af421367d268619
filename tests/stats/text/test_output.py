import csv
import io
import os
import pty
import subprocess

import pytest

from commands import make_tool_environment, run_shell, run_tool, write_jsonl
from scored_rows import RUN, make_noisy_scores, make_replicate_rows, make_scored_rows, run_stats, with_missing_scores

COMMANDS = [["summary"], ["loo", "--spec", "h2"], ["gate"], ["compare", "--against", "teacher"], ["agree"]]


def make_metrics(seed):
    judge_scores = {
        f"{judge}.{score}": make_noisy_scores(45, seed + len(judge + score), samples=1)
        for judge in ("sonnet", "opus")
        for score in ("aligned", "coherent")
    }
    return judge_scores | {"match.c": with_missing_scores(make_noisy_scores(80, seed, samples=1), 0.05) / 100}


STUDY_ROWS = make_scored_rows("teacher", make_metrics(0)) + make_scored_rows(
    "base-identity-off", make_metrics(1), run=RUN | {"identity": "off"}
)
STUDY_ROWS += [row for seed in (0, 7) for row in make_replicate_rows("s0", seed, make_metrics(seed + 2))]


@pytest.mark.parametrize("command", COMMANDS)
def test_table_markdown_and_csv_output_match_jsonl_output(command):
    rows = run_stats(*command, stdin=STUDY_ROWS)
    table, markdown, csv_text = (
        run_tool("stats", *command, "--format", name, stdin=STUDY_ROWS).stdout for name in ("table", "markdown", "csv")
    )
    assert max(map(len, table.splitlines())) <= 100
    assert all(row["condition"] in table and f"| {row['condition']} |" in markdown for row in rows)
    for row, cells in zip(rows, csv.DictReader(io.StringIO(csv_text)), strict=True):
        assert all(float(cells[name]) == value for name, value in row.items() if isinstance(value, float))


def test_escapes_condition_names_in_every_format():
    rows = make_scored_rows("=SUM(1)|<b>\x1b[2J", {"j.aligned": 5})
    table, markdown, csv_text = (
        run_tool("stats", "summary", "--format", name, stdin=rows).stdout for name in ("table", "markdown", "csv")
    )
    assert "\x1b" not in table + markdown + csv_text
    assert r"=SUM(1)\|\<b\>" in markdown
    assert csv_text.splitlines()[1].startswith("'=SUM")


def test_defaults_to_table_format_on_a_tty(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", make_scored_rows("a", {"j.aligned": 5}))
    reader, terminal = pty.openpty()
    subprocess.run(["stats", "summary", path], stdout=terminal, env=make_tool_environment(), check=True)
    assert os.read(reader, 1000).startswith(b"condition  metric")
    os.close(reader)
    os.close(terminal)


def test_help_avoids_numpy_and_gate_command_avoids_torch_pandas_matplotlib_and_scipy_imports(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", STUDY_ROWS)
    assert "numpy" not in run_shell("stats gate --help", PYTHONPROFILEIMPORTTIME=1).stderr
    imports = run_shell("stats gate a.jsonl", cwd=tmp_path, PYTHONPROFILEIMPORTTIME=1).stderr
    assert not {"torch", "pandas", "matplotlib", "scipy"} & set(imports.split())
