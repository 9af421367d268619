"""Tests interrupting a study with SIGINT and SIGTERM, using stub tools. tests/whole/test_study.py uses real tools."""

import fcntl
import itertools
import os
import re
import signal
from collections import Counter

import pytest

from commands import run_shell
from study_checkout import INTERRUPTS, STAGES, run_make, start_make, wait_until


@pytest.mark.parametrize(
    "arguments",
    [f"{STAGES} study study-hard study-probe SETTINGS=first.mk", "demo demo-gap demo-probe bench-search-hidden"],
)
def test_every_stage_output_is_marked_precious_so_that_make_does_not_delete_it(checkout, arguments):
    (checkout / "examples").mkdir()
    (checkout / "experiments").mkdir()
    for name in ("examples/gloomy-cooking.jsonl", "examples/probe-neutral-cooking.jsonl", "experiments/search_gap.py"):
        (checkout / name).touch()
    stdout = run_make(checkout, f"-n -p --debug=b {arguments}", LC_ALL="C").stdout

    targets = {path for path in re.findall(r"Must remake target .(runs/.*)'", stdout) if re.search(r"\.[a-z]+$", path)}
    precious = set(" ".join(re.findall(r"^\.PRECIOUS:(.*)", stdout, re.MULTILINE)).split())
    assert len(targets) > 20 and targets <= precious


def interrupt_next_stage(checkout, arguments, stop_at, send_signal, signal_number):
    """Run Make until a stub tool pauses, send `signal_number`, and return True. Return False if Make finishes first.

    `stop_at` is "before" or "after": whether the stub pauses before or after it writes its output.
    """
    pid_file = checkout / "waiting"
    with start_make(checkout, arguments, STOP_AT=stop_at) as process:
        if not wait_until(lambda: pid_file.exists() and pid_file.read_text(), process):
            assert process.returncode == 0, (checkout / "make.log").read_text()
            return False
        tool_pid, existing_files = int(pid_file.read_text()), set(checkout.glob("runs/**/*.json*"))
        send_signal(process.pid, signal_number)
        assert process.wait(30) != 0
        assert [path for path in existing_files if not path.exists()] == []
        stage = (checkout / "stopped.log").read_text().split()[-1]
        # Check that the tool has exited, except in stages that write .safetensors files. Those run under a shell, which
        # does not forward SIGTERM.
        if not stage.endswith("safetensors"):
            with pytest.raises(ProcessLookupError):
                os.kill(tool_pid, 0)
    pid_file.unlink()
    return True


def test_sigterm_to_top_level_make_terminates_the_tool_running_under_a_sub_make(checkout):
    assert interrupt_next_stage(checkout, "study SETTINGS=first.mk", "after", *INTERRUPTS[-1])


@pytest.mark.slow
@pytest.mark.parametrize("is_make_killed", [False, True])
def test_rejects_concurrent_run_in_the_same_directory(checkout, is_make_killed):
    (checkout / "other.txt").write_text("When?\n")
    (checkout / "link").symlink_to("runs/s")
    pid_file = checkout / "waiting"
    with start_make(checkout, "study STUDY=runs/s SETTINGS=first.mk", STOP_AT="before") as process:
        assert wait_until(lambda: pid_file.exists() and pid_file.read_text(), process)
        if is_make_killed:
            process.kill()
        settings = (checkout / "runs/s/remembered.mk").read_text()
        error = run_make(checkout, "study STUDY=link PANEL=other.txt", code=2).stderr
        assert "another `make` is running in STUDY=link" in error
        assert (checkout / "runs/s/remembered.mk").read_text() == settings and not (checkout / "commands.log").exists()
        if not is_make_killed:
            run_make(checkout, "plan STUDY=runs/s")
    with (checkout / "runs/s/.lock").open() as lock:
        # Acquiring the lock waits until the killed processes have exited.
        fcntl.flock(lock, fcntl.LOCK_EX)
    run_make(checkout, "-n study STUDY=runs/s PANEL=other.txt")


def test_orphaned_job_still_holds_the_directory_lock(checkout):
    start_job = "sh -c 'touch runs/s/output; sleep 60 > /dev/null 2>&1 & echo $!'"
    job_pid = int(run_shell(f"python study/scripts/lock.py runs/s {start_job}", cwd=checkout).stdout)
    try:
        assert (
            "another `make` is running"
            in run_shell("python study/scripts/lock.py runs/s true", cwd=checkout, code=1).stderr
        )
    finally:
        os.kill(job_pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_at", "interrupts"),
    [("after", INTERRUPTS), ("before", INTERRUPTS[1:] + INTERRUPTS[:1]), ("before", INTERRUPTS[-1:])],
)
def test_interrupting_each_stage_does_not_delete_finished_outputs(checkout, stop_at, interrupts):
    (checkout / "cells.csv").write_text("name,k,fast_muon_lr,fast_init\nsmall,2,9,random\n")
    arguments = f"{STAGES} study study-hard study-probe SETTINGS=first.mk SEEDS=7"
    for send_signal, signal_number in itertools.cycle(interrupts):
        if not interrupt_next_stage(checkout, arguments, stop_at, send_signal, signal_number):
            break

    assert len((checkout / "stopped.log").read_text().split()) > 30
    run_counts = Counter(line for line in (checkout / "commands.log").read_text().splitlines() if " --out " in line)
    # Only `judge fit` and `probe direction` may run twice: an interrupt can come after they write their output but
    # before they print their report.
    assert all(re.match("judge fit|probe direction", line) for line, count in run_counts.items() if count > 1)
    for record in ("classifier/report.json", "probe/vector.json"):
        assert (checkout / "runs/study-fast" / record).stat().st_size
