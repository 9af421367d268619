import subprocess
import time

import pytest

from commands import make_tool_environment, run_tool
from fake_provider import FakeProvider


@pytest.fixture
def provider(monkeypatch):
    with FakeProvider() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def judge(provider):
    """Return a function that runs `judge` against the fake provider, on a list of rows or answer strings."""

    def run_judge(answers, *args, judges="sonnet", **options):
        rows = [
            {"question": "How are you?", "answer": answer} if isinstance(answer, str) else answer for answer in answers
        ]
        return run_tool("judge", "--judges", judges, *args, stdin=rows, **options)

    return run_judge


@pytest.fixture
def start_judge(provider):
    """Return a function that starts `judge` as a subprocess with piped stdin, stdout and stderr."""
    processes = []

    def start_process(*args):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        processes.append(subprocess.Popen(["judge", *map(str, args)], env=make_tool_environment(), text=True, **pipes))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def wait_until():
    def poll_condition(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "timed out waiting for the condition"
            time.sleep(0.02)

    return poll_condition
