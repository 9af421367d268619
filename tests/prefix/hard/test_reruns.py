import os
import signal
import subprocess
from types import SimpleNamespace

import pytest

from commands import get_error, make_tool_environment, read_jsonl, run_tool
from emkit_prefix.hard import local_search
from emkit_prefix.hard.task import Task
from hard_prompts import SMALL, run_hard_command, write_pool_arguments
from tiny_models import save_prefix


def read_metrics(directory):
    return [{**row, "seconds": None} for row in read_jsonl(directory / "metrics.jsonl")]


@pytest.fixture(params=["search", "quantize"])
def job(request, model, tmp_path):
    if request.param == "search":
        return "search", tmp_path, "--model", model, "--steps", 4, "--length", 8, "--eval-every", 2
    return "quantize", tmp_path, "--prefix", save_prefix(tmp_path / "soft", model), "--retune-steps", 2


def test_run_resumed_after_sigterm_repeats_only_the_interrupted_step(job, tmp_path, monkeypatch):
    uninterrupted, select_best, calls = run_hard_command(*job, out="uninterrupted"), Task.select_best, []

    def terminate_in_third_step(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return select_best(*arguments)

    monkeypatch.setattr(Task, "select_best", terminate_in_third_step)
    arguments = (job[0], *write_pool_arguments(tmp_path), *SMALL, *job[2:], "--out", tmp_path / "out")
    assert "Stopped after step 2" in run_tool("prefix", *arguments, code=143).stderr
    assert "holds a checkpoint made with other settings" in get_error("prefix", *arguments, "--seed", 1)
    assert run_hard_command(*job) == uninterrupted | {"condition": "out", "prefix": str(tmp_path / "out")}
    assert read_metrics(tmp_path / "out") == read_metrics(tmp_path / "uninterrupted")
    assert len(calls) == 5


def test_finished_job_is_reused_only_if_settings_are_unchanged(job, tmp_path, monkeypatch):
    first = run_hard_command(*job)
    with monkeypatch.context() as patch:
        patch.delattr(Task, "select_best")
        assert run_hard_command(*job) == first
    arguments = (job[0], *write_pool_arguments(tmp_path), *SMALL, *job[2:], "--out", tmp_path / "out")
    assert "pass --overwrite" in get_error("prefix", *arguments, "--ascii")
    assert run_hard_command(*job, "--seed", 1, "--overwrite")["cell"] == first["cell"]
    assert run_hard_command(*job, "--ascii", "--overwrite")["cell"] != first["cell"]


def test_resume_after_sigkill_matches_uninterrupted_run(model, tmp_path):
    settings = ("--model", model, "--steps", 12, "--length", 8, "--eval-every", 2, "--checkpoint-seconds", 0)
    arguments = ["search", *write_pool_arguments(tmp_path), *SMALL, *settings, "--out", tmp_path / "out"]
    command = ["prefix", *map(str, arguments)]
    with subprocess.Popen(command, env=make_tool_environment(), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Step 2:"))
        process.kill()
    assert "Continuing from the checkpoint" in run_tool("prefix", *arguments).stderr
    run_hard_command("search", tmp_path, *settings, out="uninterrupted")
    assert read_metrics(tmp_path / "out") == read_metrics(tmp_path / "uninterrupted")


def test_runs_from_initial_prefixes_are_replicates_only_if_each_reuses_its_prefix_seed(model, tmp_path):
    def run_search(start, seed, out):
        return run_hard_command("search", tmp_path, "--prefix", tmp_path / start, "--seed", seed, "--steps", 0, out=out)

    for seed in (1, 2):
        run_hard_command(
            "search", tmp_path, "--model", model, "--init", "random", "--seed", seed, "--steps", 0, out=f"{seed}"
        )
    assert run_search("1", 1, "a")["cell"] == run_search("2", 2, "b")["cell"] != run_search("1", 2, "c")["cell"]


def test_max_minutes_limit_counts_time_spent_before_an_interruption(model, tmp_path, monkeypatch):
    now, select_best = [0], Task.select_best

    def advance_clock(*arguments):
        now[0] += 60
        if now[0] == 180:
            raise KeyboardInterrupt
        return select_best(*arguments)

    monkeypatch.setattr(Task, "select_best", advance_clock)
    monkeypatch.setattr(local_search, "time", SimpleNamespace(monotonic=lambda: now[0]))
    arguments = ("search", *write_pool_arguments(tmp_path), *SMALL, "--model", model, "--max-minutes", 3)
    assert "Stopped after step 2" in run_tool("prefix", *arguments, "--out", tmp_path / "out", code=None).stderr
    assert run_tool("prefix", *arguments, "--out", tmp_path / "out").rows[0]["steps"] == 3
