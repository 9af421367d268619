"""Tests that a study with PROTOCOL=fast runs many jobs in one process, using `--each`."""

import pytest

from study_checkout import STAGES, list_remaining_outputs, parse_outputs, run_make

pytestmark = pytest.mark.slow

NEW_STUDY = "STUDY=runs/s SETTINGS=first.mk"


def read_groups(checkout):
    """Return (tool name, number of `--each` options) for each logged command that ran several jobs."""
    path = checkout / "groups.log"
    lines = path.read_text().splitlines() if path.exists() else []
    return sorted((line.split()[0], line.count(" --each ")) for line in lines)


def read_gpu_commands(checkout):
    lines = (checkout / "commands.log").read_text().splitlines()
    return [line for line in lines if line.startswith(("prefix", "sample"))]


@pytest.mark.parametrize(("flags", "gpu_count"), [("", 1), ("-j 4 GPUS=0,1", 2)])
def test_each_gpu_runs_one_training_and_one_sampling_process(checkout, flags, gpu_count):
    run_make(checkout, f"study {NEW_STUDY} {flags}")
    assert read_groups(checkout) == [("prefix", 4 // gpu_count)] * gpu_count + [("sample", 8 // gpu_count)] * gpu_count
    assert len(parse_outputs("\n".join(read_gpu_commands(checkout)))) == len(read_gpu_commands(checkout))
    assert list_remaining_outputs(checkout, "STUDY=runs/s") == set()


def test_launcher_setting_runs_each_job_in_its_own_process_with_unchanged_arguments(checkout):
    arguments = """'HELPFUL=It'\\''s "so" $$x'"""
    run_make(checkout, f"study {NEW_STUDY} {arguments} LAUNCHER=env")
    assert read_groups(checkout) == []
    single_commands = sorted(read_gpu_commands(checkout))
    (checkout / "commands.log").unlink()
    (checkout / "runs/s").rename(checkout / "runs/single")
    run_make(checkout, f"study {NEW_STUDY} {arguments}")
    assert sorted(read_gpu_commands(checkout)) == single_commands and any(
        'It\'s "so" $x' in line for line in single_commands
    )


def test_multi_job_commands_include_only_outdated_jobs(finished_checkout):
    (finished_checkout / "groups.log").unlink()
    run_make(finished_checkout, "study STUDY=runs/s SEEDS='7 0 1' TEACHER_ANSWERS=9 REPLACE=yes")
    assert (
        read_groups(finished_checkout) == [("prefix", 2), ("sample", 3)]
        and len(read_gpu_commands(finished_checkout)) == 5
    )


def test_cells_csv_without_a_muon_learning_rate_column_requires_the_adamw_optimizer(checkout):
    (checkout / "cells.csv").write_text("name,k,fast_relative_lr,fast_init\nsmall,2,0.2,random\n")
    assert "set OPTIMIZER=adamw" in run_make(checkout, f"{STAGES} -n study {NEW_STUDY}", code=2).stderr
    jobs = run_make(checkout, f"{STAGES} -n study {NEW_STUDY} OPTIMIZER=adamw").stdout
    assert " --optimizer adamw -k 2 --relative-lr 0.2 --init random " in jobs
