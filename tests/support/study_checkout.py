"""Helpers that copy the Makefiles to a temporary checkout, and run or interrupt a study in it."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

from commands import ROOT, make_tool_environment, run_shell

TOOLS = ("sft", "prefix", "sample", "judge", "stats", "probe", "logprob")
# Three ways to interrupt Make: Ctrl-C (whole process group), a scheduler's SIGTERM (whole group), `kill` (Make only).
INTERRUPTS = [(os.killpg, signal.SIGINT), (os.killpg, signal.SIGTERM), (os.kill, signal.SIGTERM)]
# Pass .SHELLFLAGS=-c to imitate Make 3.81, which ignores that variable.
MAKE = "make -o .venv/installed .SHELLFLAGS=-c"
# Make arguments that run the study's stages directly, skipping the preflight checks and setup of `make study`.
STAGES = "-f study/study.mk"


def copy_makefiles(directory):
    for name in ("make", "study", "tools/sample/src/emkit_sample/panels"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "Makefile", directory)
    return directory


def install_stubs(directory):
    bin_directory = directory / ".venv/bin"
    bin_directory.mkdir(parents=True)
    # Replace proposals.py with `echo`, because the real script cannot parse the stub tools' output.
    stub = '[ "$1" = study/scripts/proposals.py ] && exec echo "$@"'
    (bin_directory / "python").write_text(f'#!/bin/sh\n{stub}\nexec {shlex.quote(sys.executable)} "$@"\n')
    (bin_directory / "python").chmod(0o755)
    for tool in TOOLS:
        (bin_directory / tool).symlink_to(ROOT / "tests/study/stub_tool.sh")


def run_make(checkout, arguments, code=0, **env):
    return run_shell(f"{MAKE} {arguments}", cwd=checkout, code=code, **env)


def parse_outputs(commands):
    """Return the --out path of each line in `commands`, relative to the study's directory."""
    paths = [line.partition(" --out ")[2].split()[0] for line in commands.splitlines() if " --out " in line]
    return {path.split("/", 2)[2] for path in paths}


def list_remaining_outputs(checkout, arguments="", goal="study", **env):
    """Return the --out paths of the jobs that `make goal` has yet to run, except those in the results directories."""
    paths = parse_outputs(run_make(checkout, f"{STAGES} -n {goal} {arguments}", **env).stdout)
    return {path for path in paths if not path.startswith("results")}


@contextmanager
def start_make(checkout, arguments, **env):
    with (checkout / "make.log").open("a") as log:
        process = subprocess.Popen(
            shlex.split(f"{MAKE} {arguments}"),
            cwd=checkout,
            env=make_tool_environment(**env),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_until(condition, process):
    """Wait until `condition()` is true. Return False if `process` exits first."""
    while not condition():
        if process.poll() is not None:
            return False
        time.sleep(0.002)
    return True
