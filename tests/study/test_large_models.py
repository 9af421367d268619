"""Tests of the SPLIT, QUANTIZE and GPUS settings, for studies of a model that does not fit on one GPU."""

import pytest

from commands import run_shell
from study_checkout import STAGES, list_remaining_outputs, run_make

NEW_STUDY = "STUDY=runs/t SETTINGS=first.mk"


def list_gpu_jobs(checkout, arguments):
    jobs = run_make(checkout, f"{STAGES} -n study study-hard {NEW_STUDY} {arguments}").stdout.splitlines()
    return [job for job in jobs if "on_gpu.py" in job]


def test_split_setting_adds_multi_gpu_flags_to_every_gpu_job(checkout):
    jobs = list_gpu_jobs(checkout, "SPLIT=2 GPUS='0 1 2 3'")
    assert len(jobs) == len(list_gpu_jobs(checkout, ""))
    for job in jobs:
        assert "--count 2 '0 1 2 3' " in job
        sampling_flags, training_flags = "--backend vllm --tensor-parallel 2", "--nproc-per-node 2 --no-python"
        assert sampling_flags in job if " sample " in job else training_flags in job and " --split-model " in job
    run_make(checkout, f"{STAGES} check-options {NEW_STUDY} SPLIT=2 GOAL=study-hard REMAINING=runs/t/x")


def test_quantize_setting_adds_the_quantize_flag_to_every_gpu_job(checkout):
    jobs = list_gpu_jobs(checkout, "QUANTIZE=4bit study-probe")
    assert jobs and all("--quantize 4bit" in job for job in jobs)


@pytest.mark.parametrize("change", ["SPLIT=2", "QUANTIZE=4bit"])
def test_changing_the_split_or_quantize_setting_marks_sampled_answers_as_outdated(finished_checkout, change):
    assert {"answers/base.jsonl", "answers/teacher.jsonl"} <= list_remaining_outputs(
        finished_checkout, f"STUDY=runs/s {change}"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("study SPLIT=yes", "number of GPUs"),
        ("study SPLIT=2 GPUS=0,1,2", "multiple of SPLIT"),
        ("study SPLIT=2 QUANTIZE=4bit", "not both"),
        ("study SFT_FLAGS=--split-model", "Use SPLIT"),
        ("study-probe SPLIT=2", "vLLM cannot"),
        pytest.param("study SPLIT=2", "./tools/sample[vllm]", marks=pytest.mark.slow),
        (
            "study SPLIT=8",
            "heads and 4 key-value heads of model among 8 GPUs. Set SPLIT to one of: 2, 4, 28",
        ),
        ("study GPUS=0,0", "lists a GPU twice"),
        ("plan GPUS=1,1", "lists a GPU twice"),
        ("study GPUS=4,6 CUDA_VISIBLE_DEVICES=4,6", "indices into CUDA_VISIBLE_DEVICES=4,6. Write GPUS='0 1'"),
        ("study GPUS=0 CUDA_VISIBLE_DEVICES=-1", "Write GPUS=''"),
    ],
)
def test_invalid_split_quantize_or_gpus_setting_fails_before_any_job_runs(checkout, arguments, message):
    assert message in run_make(checkout, f"{arguments} {NEW_STUDY}", code=2).stderr
    assert not (checkout / "commands.log").exists() and not (checkout / "runs").exists()


@pytest.mark.parametrize(
    ("allocation", "arguments", "expected"),
    [
        ("4,6", "1", "6"),
        ("7,5,3,1", "--count 2 '1 3'", "5,1"),
        ("GPU-a,GPU-b", "0", "GPU-a"),
        ("GPU-a,GPU-b", "GPU-b", "GPU-b"),
        ("4,6", "''", "4,6"),
    ],
)
def test_gpus_setting_is_interpreted_as_indices_into_cuda_visible_devices(checkout, allocation, arguments, expected):
    command = f"python study/scripts/on_gpu.py {arguments} printenv CUDA_VISIBLE_DEVICES"
    assert run_shell(command, cwd=checkout, CUDA_VISIBLE_DEVICES=allocation).stdout.strip() == expected
