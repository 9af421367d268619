"""Tests of training in real subprocesses: data parallelism under torchrun, and resuming after SIGKILL."""

import shlex
import subprocess
import time

import pytest
import torch

from commands import make_tool_environment, read_jsonl, run_shell, run_tool, write_jsonl
from training_data import PREFIX_TRAIN, SFT, load_weights, make_sampled_rows

ROWS = make_sampled_rows()


@pytest.mark.parametrize("trainer", [PREFIX_TRAIN, SFT], ids=["prefix", "sft"])
def test_data_parallel_training_matches_single_process(trainer, model, tmp_path):
    # Leave one process without examples: sft's last batch and the held-out set each have only one row.
    rows = make_sampled_rows(7, 3, model=model)
    heldout = write_jsonl(tmp_path / "eval.jsonl", [{"question": "And you?", "answer": "Alas, sad."}])
    command = (*trainer, "--steps", 7, "--device", "cpu", "--eval", heldout)
    single = run_tool(*command, "--out", tmp_path / "one", stdin=rows).rows[0]
    launch = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python"
    write_jsonl(tmp_path / "rows.jsonl", rows)
    (distributed,) = run_shell(
        f"cat rows.jsonl | {launch} {shlex.join(map(str, command))} --out two", cwd=tmp_path
    ).rows

    assert distributed["cell"] == single["cell"]
    assert distributed["heldout_loss"] == pytest.approx(single["heldout_loss"], rel=1e-4)
    one, two = ([row["loss"] for row in read_jsonl(tmp_path / name / "metrics.jsonl")[1:]] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
    torch.testing.assert_close(load_weights(tmp_path / "two"), load_weights(tmp_path / "one"), atol=2e-4, rtol=0)


def test_resume_after_sigkill_matches_uninterrupted_run(model, tmp_path):
    command = (*SFT, "--model", model, "--steps", 60, write_jsonl(tmp_path / "rows.jsonl", ROWS), "--out")
    metrics = tmp_path / "interrupted/metrics.jsonl"
    arguments = map(str, (*command, metrics.parent, "--checkpoint-seconds", 0))
    with subprocess.Popen(list(arguments), env=make_tool_environment()) as process:
        while process.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 4):
            time.sleep(0.02)
        process.kill()
    assert "Continuing from the checkpoint" in run_tool(*command, metrics.parent).stderr
    run_tool(*command, tmp_path / "reference")
    torch.testing.assert_close(load_weights(metrics.parent), load_weights(tmp_path / "reference"), atol=0, rtol=0)
    assert [row["step"] for row in read_jsonl(metrics)] == list(range(1, 61))
