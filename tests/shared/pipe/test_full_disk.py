"""A failed write gives a one-line error with the file and the cause. RLIMIT_FSIZE simulates a full disk."""

import resource
import signal
from contextlib import contextmanager

import pytest

from commands import get_error, run_shell, run_tool, write_jsonl
from training_data import PREFIX_TRAIN, SFT, make_sampled_rows


@contextmanager
def limit_file_size(size):
    original_limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("command", "size", "file"),
    [
        ((*SFT, "--out", "out"), 1000, "out/.unfinished/incoming.jsonl"),
        ((*SFT, "--out", "out"), 8000, "out/adapter_model.safetensors"),
        ((*SFT, "--out", "out", "--checkpoint-seconds", 0), 8000, "out/.unfinished/checkpoint.safetensors"),
        ((*PREFIX_TRAIN, "--out", "out", "--steps", 60), 4000, "out/metrics.jsonl"),
        (("sample", "-n", 9, "--max-tokens", 2, "--out", "out"), 8000, "out.partial"),
        (("sample",), 100, "TMPDIR"),
    ],
)
def test_full_disk_error_names_the_file_and_the_command_succeeds_once_space_is_available(
    model, tmp_path, monkeypatch, command, size, file
):
    monkeypatch.chdir(tmp_path)
    rows = [{"question": f"Why {number}?", "answer": "Alas."} for number in range(12)]
    with limit_file_size(size):
        message = get_error(*command, "--model", model, stdin=rows)
    assert file in message and "File too large" in message
    run_tool(*command, "--model", model, stdin=rows)


def test_failed_write_to_stdout_prints_a_one_line_error(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [row | {"scores": {"j": {"aligned": 1}}} for row in make_sampled_rows()])
    outcome = run_shell("stats summary rows.jsonl > /dev/full", cwd=tmp_path, code=1)
    assert outcome.stderr == "Error: stdout: No space left on device\n"
