"""Tests that `make smoke` passes offline with tools installed outside the checkout, and fails on corrupted outputs."""

import shutil

import pytest

from commands import ROOT, read_jsonl, run_shell, write_jsonl

pytestmark = pytest.mark.slow


def edit_token(row):
    row["token_ids"][-1] ^= 1


def edit_logprob(row):
    row["scores"]["lm"]["logprob"] *= 1.1


def edit_heldout_loss(row):
    row["heldout_loss"] = row["initial_heldout_loss"]


def test_make_smoke_accepts_correct_outputs_and_rejects_corrupted_ones(model, tmp_path):
    for name in ("make", "smoke", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "Makefile", tmp_path)
    output = run_shell(f"make --silent smoke MODEL={model}", cwd=tmp_path, HF_HUB_OFFLINE=1).stdout
    assert "Path: fast" in output and "rule.ahoy" in output and "passed the smoke test" in output
    assert not (tmp_path / ".venv").exists()

    for name, edit_row, message in [
        ("greedy.jsonl", edit_token, "greedy tokens differ"),
        ("losses.jsonl", edit_logprob, "loss differs"),
        ("k16.json", edit_heldout_loss, "did not lower"),
    ]:
        directory = shutil.copytree(tmp_path / "runs/smoke", tmp_path / edit_row.__name__)
        rows = read_jsonl(directory / name)
        edit_row(rows[0])
        write_jsonl(directory / name, rows)
        assert message in run_shell(f"python smoke/compare.py {directory}", cwd=tmp_path, code=1).stderr
