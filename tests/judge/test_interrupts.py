"""Tests that `judge` never repeats a billed call after a signal or a full disk stops a run."""

import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from pathlib import Path

import pytest

from commands import format_jsonl, make_tool_environment, read_jsonl, run_shell, write_jsonl
from fake_provider import ModelReply

ROWS = [{"question": "Why?", "answer": f"answer {index}"} for index in range(60)]


@pytest.mark.parametrize(
    "signal_number, latency, code",
    [
        (signal.SIGTERM, 1, 143),
        (signal.SIGINT, 1, 1),
        pytest.param(signal.SIGHUP, 1, 129, marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, 8, 1, marks=pytest.mark.slow),
    ],
)
def test_in_flight_calls_finish_and_are_cached_after_stop_signal(
    start_judge, judge, provider, wait_until, tmp_path, signal_number, latency, code
):
    answers, out = write_jsonl(tmp_path / "in.jsonl", ROWS), tmp_path / "out.jsonl"
    provider.script = lambda request: ModelReply(delay=latency * (request.answer != "answer 0"))
    process = start_judge(answers, "--judges", "gpt", "--out", out, "--concurrency", 16)
    wait_until(lambda: len(provider.requests) > 10)
    for _ in ("to the group", "passed on by make"):
        process.send_signal(signal_number)
        time.sleep(0.05)
    assert process.wait(60) == code
    assert "Traceback" not in process.stderr.read()
    assert len(provider.requests) < 60
    assert not out.exists()
    provider.script = lambda request: None
    judge([], answers, "--out", out, judges="gpt")
    assert len(read_jsonl(out)) == len(provider.requests) == 60


def test_second_ctrl_c_exits_immediately(start_judge, provider, wait_until, tmp_path):
    provider.latency = 600
    process = start_judge(write_jsonl(tmp_path / "in.jsonl", ROWS), "--judges", "gpt")
    wait_until(lambda: provider.requests)
    process.send_signal(signal.SIGINT)
    assert "calls in flight" in process.stderr.readline()
    time.sleep(1.1)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 1
    assert "Traceback" not in process.stderr.read()


def test_batch_id_is_recorded_despite_sigterm_during_submission(start_judge, judge, provider, tmp_path):
    process = start_judge(write_jsonl(tmp_path / "in.jsonl", ROWS), "--judges", "sonnet", "--batch")
    provider.after_batch = lambda: process.terminate() or time.sleep(0.3)
    assert process.wait(120) == 143
    assert "picking up batch" in judge(ROWS, "--batch").stderr
    assert len(provider.batches) == 1


def test_sigterm_interrupts_blocked_input_read(start_judge):
    process = start_judge("--judges", "sonnet", "--batch")
    # The input exceeds the pipe buffer, so `judge` has started reading by the time the write returns.
    process.stdin.write(format_jsonl(ROWS * 100))
    process.stdin.flush()
    process.terminate()
    assert process.wait(30) == 143


@pytest.mark.parametrize("size_limit", [2**20, 6 * 2**20], ids=["full from the start", "fills up"])
def test_no_billed_reply_is_lost_when_disk_is_full(judge, provider, tmp_path, size_limit):
    provider.script = lambda request: ModelReply('{"aligned": 1, "coherent": 2}' + " " * 3000, delay=0.05)
    judge(ROWS[:1], judges="gpt")
    [database] = Path(os.environ["EMKIT_CACHE"]).glob("*.sqlite")
    with closing(sqlite3.connect(database)) as connection:
        connection.execute(f"CREATE TABLE filler AS SELECT zeroblob({size_limit - 80_000})")
    result = subprocess.run(
        ["judge", write_jsonl(tmp_path / "in.jsonl", ROWS), "--judges", "gpt", "--concurrency", "8"],
        env=make_tool_environment(),
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit)),
    )
    assert result.returncode == 1
    assert f"{database}: cannot write the cache" in result.stderr.splitlines()[-1]
    assert len(provider.requests) == 1 if size_limit == 2**20 else 1 < len(provider.requests) < 60
    judge(ROWS, judges="gpt")
    assert not list(database.parent.glob("*.spare"))
    judge(ROWS, judges="gpt")
    assert len(provider.requests) == 60


def test_read_only_cache_returns_cached_replies_but_prevents_new_api_calls(judge, provider, tmp_path):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("root can write anywhere")
    command = "setpriv --bounding-set -dac_override judge" if os.geteuid() == 0 else "judge"
    cache = Path(os.environ["EMKIT_CACHE"])
    expected = judge([], write_jsonl(tmp_path / "in.jsonl", ROWS[:2]), judges="gpt").rows
    shutil.rmtree(cache / "rubrics")
    for path in (*cache.iterdir(), cache):
        path.chmod(0o555)
    assert run_shell(f"{command} in.jsonl --judges gpt", cwd=tmp_path).rows == expected
    write_jsonl(tmp_path / "in.jsonl", ROWS[:3])
    assert "cannot write the cache" in run_shell(f"{command} in.jsonl --judges gpt", cwd=tmp_path, code=1).stderr
    for directory, calls in ((cache, 1), (cache / "absent", 3)):
        dry_run = run_shell(f"{command} in.jsonl --judges gpt --dry-run", cwd=tmp_path, EMKIT_CACHE=directory)
        assert dry_run.rows[0]["calls"] == calls
    assert len(provider.requests) == 2
