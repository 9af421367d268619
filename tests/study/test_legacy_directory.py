"""Tests of rerunning a study from release 0.1.0, which saved only hashes of its settings, in .settings/."""

import os
import time
from pathlib import Path

import pytest

from study_checkout import list_remaining_outputs, run_make

# The files that 0.1.0's `make study study-hard STUDY=runs/s SETTINGS=first.mk` wrote, oldest first.
LEGACY_FILES = (Path(__file__).parent / "stored/0.1.0-files.txt").read_text().split()


@pytest.fixture
def legacy_checkout(checkout):
    start = time.time() - 1000
    for path in checkout.rglob("*"):
        os.utime(path, (start, start), follow_symlinks=False)
    for index, name in enumerate(LEGACY_FILES, 1):
        path = checkout / "runs/s" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (start + index, start + index))
    return checkout


def test_rerunning_a_version_0_1_0_study_runs_only_the_stats_and_logprob_commands(legacy_checkout):
    run_make(legacy_checkout, "study STUDY=runs/s SETTINGS=first.mk")
    assert {line.split()[0] for line in (legacy_checkout / "commands.log").read_text().splitlines()} == {
        "stats",
        "logprob",
    }
    assert list_remaining_outputs(legacy_checkout, "STUDY=runs/s", "study study-hard") == {"likelihood/hard.jsonl"}

    assert " -n 20 " in run_make(legacy_checkout, "-f study/study.mk -n study STUDY=runs/s SEEDS='7 0 1'").stdout
    (legacy_checkout / "rubric.yaml").write_text("edited")
    assert "scored/teacher.jsonl" in list_remaining_outputs(legacy_checkout, "STUDY=runs/s")


def test_version_0_1_0_study_fails_instead_of_rejudging_if_judge_flags_are_omitted(legacy_checkout):
    stderr = run_make(legacy_checkout, "study STUDY=runs/s SETTINGS=first.mk JUDGE_FLAGS=", code=2).stderr
    assert "runs/s/scored/teacher.jsonl" in stderr and "Pass the settings that it was created with" in stderr
    assert not (legacy_checkout / "runs/s/remembered.mk").exists()


def test_version_0_1_0_study_retrains_the_teacher_after_the_model_weights_change(legacy_checkout):
    (legacy_checkout / "model/model.safetensors").write_text("other weights")
    assert "teacher" in list_remaining_outputs(legacy_checkout, "STUDY=runs/s SETTINGS=first.mk")
