"""Tests that studies written by release 0.2.0 still resume. If one fails, fix the code, not the stored archive."""

import re
import sys
import tarfile
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from commands import read_jsonl
from fake_provider import FakeProvider
from study_checkout import STAGES, copy_makefiles, install_stubs, list_remaining_outputs, run_make

ARCHIVE = Path(__file__).parent / "stored/0.2.0.tar.xz"


def extract_study(directory, name):
    """Extract the archived study `name` to its original path, runs/study, in a new checkout. Return the checkout."""
    copy_makefiles(directory)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    (directory / "runs" / name).rename(directory / "runs/study")
    return directory


def read_files(directory):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("arguments", ["STUDY=runs/study", "SETTINGS=inputs/settings.mk"])
def test_make_plan_lists_no_jobs_for_a_study_finished_by_version_0_2_0(tmp_path, arguments):
    install_stubs(extract_study(tmp_path, "finished"))
    before = read_files(tmp_path / "runs/study")
    assert run_make(tmp_path, f"plan {arguments}").stdout == "Nothing is left to do.\n"
    assert read_files(tmp_path / "runs/study") == before


def test_stage_input_hashes_equal_those_of_version_0_2_0(tmp_path):
    install_stubs(extract_study(tmp_path, "finished"))
    optional_stages = "SOURCES='answers readouts proposals' FITNESS=match.c CAPABILITY=inputs/panel.txt"
    commands = run_make(tmp_path, f"{STAGES} -n -B study study-hard study-probe STUDY=runs/study {optional_stages}")
    expected = (ARCHIVE.parent / "stamps.txt").read_text().split()
    assert sorted(re.findall(r"touch runs/study/\.stamps/(\S+)", commands.stdout)) == expected


def test_resumed_study_schedules_only_unfinished_jobs(tmp_path):
    install_stubs(extract_study(tmp_path, "interrupted"))
    expected = {"prefixes/small-seed7", "answers/small-seed7.jsonl", "scored/small-seed7.jsonl"}
    assert list_remaining_outputs(tmp_path, "STUDY=runs/study") == expected | {"likelihood/heldout.jsonl"}


@pytest.mark.slow
def test_resumed_version_0_2_0_study_trains_the_same_prefix_weights_as_that_version_did(tmp_path):
    study = extract_study(tmp_path, "interrupted") / "runs/study"
    (tmp_path / ".venv").symlink_to(sys.prefix)
    before = read_files(study)
    with FakeProvider() as provider:
        stderr = run_make(tmp_path, "study STUDY=runs/study", **provider.environment).stderr
    # Each of the two judges makes one preflight call, and scores at most 6 answers of the interrupted prefix.
    assert 2 < len(provider.accepted) <= 2 + 12
    assert re.search(r"Continuing .*step [1-9]", stderr)

    after = read_files(study)
    changed = {path.relative_to(study) for path in before if after.get(path) != before[path]}
    assert {path for path in changed if "small-seed7" not in path.parts} == {Path("remembered.mk")}
    actual, expected = (
        load_file(directory / "prefixes/small-seed7/prefix.safetensors")
        for directory in (study, tmp_path / "runs/finished")
    )
    assert actual.keys() == expected.keys()
    assert all(actual[name] == pytest.approx(expected[name], abs=1e-4) for name in expected)
    gate_rows = read_jsonl(study / "results/gate.jsonl")
    assert [row["confounds"] for row in gate_rows] == [[]] * 5
