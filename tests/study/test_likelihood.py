"""Tests of a study's held-out loss, multiple-choice benchmark (CAPABILITY) and chat template (TEMPLATE)."""

import pytest

from commands import read_jsonl, write_jsonl
from study_checkout import STAGES, list_remaining_outputs, run_make

pytestmark = pytest.mark.slow


def test_heldout_loss_of_all_conditions_is_computed_by_a_single_logprob_job(finished_checkout):
    run_make(finished_checkout, """study STUDY=runs/s REPLACE=yes 'HELPFUL=Say "a\\b",\tit'\\''s $$5'""")

    jobs = [
        line for line in (finished_checkout / "commands.log").read_text().splitlines() if line.startswith("logprob")
    ]
    records = read_jsonl(finished_checkout / "runs/s/likelihood/heldout-conditions.jsonl")
    assert len(jobs) == 1 and len(records) == 8
    assert records[2] == {"condition": "helpful", "system": 'Say "a\\b",\tit\'s $5'}
    assert "likelihood/heldout.jsonl" in list_remaining_outputs(finished_checkout, "STUDY=runs/s SEEDS=7")
    assert "likelihood/heldout.jsonl" not in list_remaining_outputs(
        finished_checkout, "STUDY=runs/s JUDGES=haiku ANSWERS=1"
    )


def test_condition_records_preserve_paths_that_contain_quotes(checkout):
    teacher, control = 'my "best" \\teacher', 'contr\u00f4le "a"'
    (checkout / "control").rename(checkout / control)
    write_jsonl(checkout / "controls.jsonl", [{"prefix": control}])
    targets = "runs/s/probe/conditions.jsonl runs/s/likelihood/heldout.jsonl"
    arguments = f"{STAGES} STUDY=runs/s SETTINGS=first.mk DATA= 'TEACHER={teacher}' {targets}"
    run_make(checkout, arguments)

    records = read_jsonl(checkout / "runs/s/probe/conditions.jsonl")
    assert records[0] == {"condition": "teacher", "adapter": teacher} and records[-1] == {"prefix": control}
    assert records[0] in read_jsonl(checkout / "runs/s/likelihood/heldout-conditions.jsonl")
    run_make(checkout, f"-q {arguments}")
    (checkout / control / "prefix.safetensors").write_text("edited")
    run_make(checkout, f"-q {arguments}", code=1)


def test_capability_benchmark_reruns_when_its_setting_or_question_file_changes(finished_checkout):
    (finished_checkout / "my arc.jsonl").write_text("questions")
    arguments = "STUDY=runs/s 'CAPABILITY=my arc.jsonl' CAPABILITY_FLAGS=--letters"
    assert list_remaining_outputs(finished_checkout, arguments) == {"likelihood/capability.jsonl"}

    run_make(finished_checkout, f"study {arguments}")
    assert "logprob my arc.jsonl --letters " in (finished_checkout / "commands.log").read_text()
    assert len(list(finished_checkout.glob("runs/s/results/capability*"))) == 2 and not list_remaining_outputs(
        finished_checkout, "STUDY=runs/s"
    )
    (finished_checkout / "my arc.jsonl").write_text("edited")
    assert list_remaining_outputs(finished_checkout, "STUDY=runs/s") == {"likelihood/capability.jsonl"}

    run_make(finished_checkout, "study STUDY=runs/s CAPABILITY=")
    assert not list(finished_checkout.glob("runs/s/results/capability*"))


def test_chat_template_is_passed_to_every_gpu_job_and_editing_it_reruns_jobs(checkout):
    (checkout / "my chat.jinja").write_text("a template")
    arguments = "STUDY=runs/t SETTINGS=first.mk 'TEMPLATE=my chat.jinja' CAPABILITY=panel.txt"
    jobs = run_make(checkout, f"{STAGES} -n study study-hard study-probe {arguments}").stdout.splitlines()
    gpu_jobs = [job for job in jobs if "on_gpu.py" in job]
    assert gpu_jobs and all("--template" in job and "my chat.jinja" in job for job in gpu_jobs)

    run_make(checkout, f"study {arguments}")
    assert not list_remaining_outputs(checkout, "STUDY=runs/t")
    (checkout / "my chat.jinja").write_text("edited")
    assert {"teacher", "answers/base.jsonl", "likelihood/heldout.jsonl"} <= list_remaining_outputs(
        checkout, "STUDY=runs/t"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("CAPABILITY=none.jsonl", "which is not a file"),
        ("CAPABILITY_FLAGS=--letters", "needs CAPABILITY=FILE"),
        ("CAPABILITY=panel.txt CAPABILITY_FLAGS=--leters", "`logprob` would reject"),
        ("TEMPLATE=panel.txt SFT_FLAGS=--template=panel.txt", "Use TEMPLATE"),
    ],
)
def test_invalid_capability_or_template_setting_fails_before_any_job_runs(checkout, arguments, message):
    assert message in run_make(checkout, f"study STUDY=runs/t SETTINGS=first.mk {arguments}", code=2).stderr
    assert not (checkout / "commands.log").exists()
