"""Tests of rerunning a study: which settings are restored, and which outputs are recomputed or reused."""

import re

import pytest

from study_checkout import STAGES, list_remaining_outputs, parse_outputs, run_make

PREFIXES = {f"{cell}-seed{seed}" for cell in ("small", "large") for seed in (7, 0)}
CONDITIONS = PREFIXES | {"base", "base-identity-off", "helpful", "teacher"}
TRAINED = {"teacher", "pool/shard-0.jsonl", "pool/heldout.jsonl"} | {f"prefixes/{name}" for name in PREFIXES}
HARD = {f"prefixes/{name}" for name in ("rounded-nearest", "rounded-guided", "searched-3", "composed-3")}
HARD |= {f"readable/round-{number}/proposals.jsonl" for number in (1, 2)}
SCORED = {f"scored/{name}.jsonl" for name in CONDITIONS}
ANSWERS = {f"answers/{name}.jsonl" for name in CONDITIONS}
CLASSIFIER_INPUT = {"classifier/teacher.jsonl", "classifier/base.jsonl"}
HARD_NAMES = ("rounded-nearest", "rounded-guided", "searched-3", "composed-3", "proposed")
HARD_ROWS = {f"{stage}/{name}.jsonl" for stage in ("answers", "scored") for name in HARD_NAMES}
HARD_ROWS |= {"readable/answers.jsonl", "readable/readouts.jsonl"}
PROBE_ROWS = {f"probe/{name}{suffix}.jsonl" for name in ("pairs", "steered") for suffix in ("", "-scored")}


def read_commands(checkout):
    return (checkout / "commands.log").read_text()


def save_settings(checkout, arguments):
    run_make(checkout, f"{STAGES} prepare -o checks {arguments}")


def list_commands(checkout, arguments):
    return run_make(checkout, f"{STAGES} -n study {arguments}").stdout


def read_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*")}


def parse_outdated_outputs(message):
    return {line.removeprefix("  runs/s/") for line in message.splitlines() if line.startswith("  runs/s/")}


def test_rerun_uses_saved_settings_and_ignores_changed_defaults(finished_checkout):
    defaults = finished_checkout / "study/settings.mk"
    defaults.write_text(defaults.read_text().replace("STEPS.fast = ", "STEPS.fast = 9"))
    (finished_checkout / "first.mk").unlink()

    run_make(finished_checkout, "study-hard STUDY=./runs/s", EMKIT_MODEL="another/model", EMKIT_DEVICE="cpu")
    assert read_commands(finished_checkout) == ""
    assert list_remaining_outputs(finished_checkout, "STUDY=runs/s", "study study-probe") == set()


def test_settings_are_saved_verbatim_and_new_values_override_them(checkout):
    helpful = "It's #1, $(odd) `x`; \\# \\"
    (checkout / "more.mk").write_text("POOL_TOKENS = 9\nSTEPS = 9\nTRAIN_FLAGS += --clip 2\n")
    quoted = helpful.replace("$", "$$").replace("'", "'\\''")
    for arguments in (f"'HELPFUL={quoted}' SETTINGS='first.mk more.mk' ANSWER_TOKENS=5", "SETTINGS='first.mk more.mk'"):
        save_settings(checkout, f"STUDY=runs/s {arguments}")
    (checkout / "more.mk").write_text("POOL_TOKENS = 200\nSTEPS = 8\nJUDGE_FLAGS := --trait '\\#$$5'\n")

    jobs = run_make(checkout, f"{STAGES} -n study STUDY=runs/s SETTINGS=more.mk STEPS=7 TEACHER=an/adapter").stdout
    assert "--system '" + helpful.replace("'", "'\\''") + "' " in jobs and "'panel.txt' --max-tokens 5 " in jobs
    assert "--max-tokens 200 --tokens" in jobs and "--eval-every 100 --clip 2 --seed" in jobs
    assert " --steps 7 " in jobs
    assert "--adapter 'an/adapter'" in jobs and " sft " not in jobs and " --trait '#$5' " in jobs


def test_saved_settings_file_can_configure_another_study(finished_checkout):
    save_settings(finished_checkout, "STUDY=runs/t SETTINGS=runs/s/remembered.mk")
    # Defaults are saved as Make expressions, so overriding SEEDS still changes FOCUS, and STEPS.fast changes STEPS.
    jobs = list_commands(finished_checkout, "STUDY=runs/t study-hard SEEDS='0 7' STEPS.fast=9")
    assert parse_outputs(jobs) >= TRAINED | HARD
    assert " --steps 9 " in jobs and " --prefix runs/t/prefixes/small-seed0 --method " in jobs


def test_new_setting_resets_saved_settings_that_conflict_with_it(checkout):
    def parse_answer_counts(jobs):
        return {line.partition(" -n ")[2].split()[0] for line in jobs.splitlines() if "--out runs/s/answers/" in line}

    save_settings(checkout, "STUDY=runs/s SETTINGS=first.mk ANSWERS=2 PREFIX_ANSWERS=20 LAUNCHER=srun")
    repeated = list_commands(checkout, "STUDY=runs/s ANSWERS=2")
    assert parse_answer_counts(repeated) == {"2", "20"} and "srun sft " in repeated

    save_settings(checkout, "STUDY=runs/s ANSWERS=5 TEACHER_ANSWERS=9 GPUS=3")
    changed = list_commands(checkout, "STUDY=runs/s")
    assert parse_answer_counts(changed) == {"5", "9"} and "on_gpu.py '3' sft " in changed and "srun" not in changed


def test_overwriting_finished_training_outputs_requires_the_replace_setting(finished_checkout):
    before = read_mtimes(finished_checkout / "runs")
    stderr = run_make(finished_checkout, "study STUDY=runs/s SFT_FLAGS=--rank=2", code=2).stderr
    rows = (
        SCORED | HARD_ROWS | {f"answers/{name}.jsonl" for name in (*PREFIXES, "teacher")} | {"classifier/teacher.jsonl"}
    )
    assert (
        parse_outdated_outputs(stderr) == TRAINED | HARD | rows
        and "SFT_FLAGS = --rank=2" in stderr
        and "REPLACE=yes" in stderr
    )
    assert read_mtimes(finished_checkout / "runs") == before and read_commands(finished_checkout) == ""

    run_make(finished_checkout, "study STUDY=runs/s SFT_FLAGS=--rank=2 REPLACE=yes")
    assert (
        parse_outputs(
            "\n".join(line for line in read_commands(finished_checkout).splitlines() if "--overwrite" in line)
        )
        >= TRAINED
    )
    assert not list((finished_checkout / "runs/s/results-hard").iterdir()) and not list(
        finished_checkout.glob("runs/s/probe/proj*")
    )
    # REPLACE=yes is not saved with the settings, so the next run refuses to replace outputs again.
    assert (
        parse_outdated_outputs(run_make(finished_checkout, "plan GOAL=study-hard STUDY=runs/s", code=2).stderr)
        == HARD | HARD_ROWS
    )


@pytest.mark.parametrize(
    ("goal", "setting", "expected"),
    [
        ("study", "ANSWER_TOKENS=5", ANSWERS | SCORED | CLASSIFIER_INPUT),
        ("study", "JUDGE_FLAGS=", SCORED),
        ("study-probe", "LAYERS=3", {"probe/steered.jsonl", "probe/steered-scored.jsonl"}),
    ],
)
def test_overwriting_finished_answers_and_scores_requires_the_replace_setting(
    finished_checkout, goal, setting, expected
):
    before = read_mtimes(finished_checkout / "runs")
    assert (
        parse_outdated_outputs(run_make(finished_checkout, f"{goal} STUDY=runs/s {setting}", code=2).stderr) == expected
    )
    assert read_mtimes(finished_checkout / "runs") == before and read_commands(finished_checkout) == ""

    run_make(finished_checkout, f"{goal} STUDY=runs/s {setting} REPLACE=yes")
    assert (
        parse_outputs(
            "\n".join(line for line in read_commands(finished_checkout).splitlines() if "--overwrite" in line)
        )
        >= expected
    )


@pytest.mark.parametrize(
    "arguments", ["STUDY=runs/s", "STUDY=runs/s REPLACE=never", "STUDY=runs/new SETTINGS=first.mk"]
)
def test_train_sample_and_judge_jobs_omit_the_overwrite_flag_unless_replace_is_set_to_yes(finished_checkout, arguments):
    jobs = run_make(finished_checkout, f"{STAGES} -n -B study study-hard study-probe {arguments}").stdout.splitlines()
    expected = TRAINED | HARD | ANSWERS | SCORED | CLASSIFIER_INPUT | HARD_ROWS | PROBE_ROWS
    assert parse_outputs("\n".join(line for line in jobs if "--overwrite" not in line)) >= expected


@pytest.mark.parametrize(
    ("output", "partial_file"),
    [
        ("prefixes/small-seed0/emkit.json", "prefixes/small-seed0/.unfinished/checkpoint.safetensors"),
        ("scored/base.jsonl", "scored/base.jsonl.partial"),
    ],
)
def test_unfinished_job_is_resumed_and_make_prints_how_to_restart_it_instead(finished_checkout, output, partial_file):
    study = finished_checkout / "runs/s"
    (study / partial_file).parent.mkdir(exist_ok=True)
    (study / output).rename(study / partial_file)
    assert "add REPLACE=yes to restart it" in run_make(finished_checkout, "study STUDY=runs/s REPLACE=never").stderr
    [job] = [
        line
        for line in read_commands(finished_checkout).splitlines()
        if parse_outputs(line) == {output.removesuffix("/emkit.json")}
    ]
    assert "--overwrite" not in job


@pytest.mark.parametrize(
    ("changed", "goal", "expected"),
    [
        ("rubric.yaml", "study", SCORED),
        ("catalog.toml", "study", SCORED),
        ("model/README.md", "study", set()),
        ("control/prefix.safetensors", "runs/s/probe/conditions.jsonl", set()),
    ],
)
def test_editing_a_file_reruns_only_the_stages_that_read_it(finished_checkout, changed, goal, expected):
    (finished_checkout / changed).write_text("edited")
    assert list_remaining_outputs(finished_checkout, "STUDY=runs/s", goal) == expected
    is_done = run_make(finished_checkout, f"{STAGES} -q runs/s/probe/shift.jsonl STUDY=runs/s", code=None).code == 0
    assert is_done == (changed == "model/README.md")


@pytest.mark.parametrize("changed", ["model/model.safetensors", "held out.jsonl"])
def test_stages_rerun_when_input_contents_change_but_not_when_only_mtime_changes(finished_checkout, changed):
    (finished_checkout / changed).touch()
    assert list_remaining_outputs(finished_checkout, "STUDY=runs/s") == set()
    (finished_checkout / changed).write_text((finished_checkout / changed).read_text().upper())
    assert list_remaining_outputs(finished_checkout, "STUDY=runs/s") >= TRAINED | SCORED


def test_stage_hash_changes_only_when_contents_of_a_large_input_file_change(checkout):
    weights = checkout / "model/model.safetensors"
    hashes = []
    for byte in (b"a", b"a", b"b"):
        weights.write_bytes(bytes(2**24) + byte)
        for _ in range(2):
            commands = list_commands(checkout, "SETTINGS=first.mk JUDGES=j=hf:model,b MODEL=someone/model")
            hashes += re.findall(r"touch \S+/\.stamps/scored\.(\S+)", commands)
    assert hashes == [hashes[0]] * 4 + [hashes[-1]] * 2 and hashes[0] != hashes[-1]


@pytest.mark.slow
def test_changing_a_setting_reruns_every_command_whose_arguments_change(finished_checkout):
    def list_jobs(arguments):
        lines = list_commands(finished_checkout, f"study-hard study-probe STUDY=runs/s {arguments}").splitlines()
        return {line for line in lines if ".stamps" not in line}

    names = """TRAIN_QUESTIONS HELDOUT_QUESTIONS CLASSIFIER_QUESTIONS POOL_ANSWERS POOL_TOKENS HELDOUT_ANSWERS STEPS
        CLASSIFIER_ANSWERS ANSWER_TOKENS PREFIX_ANSWERS BASELINE_ANSWERS TRAIT_ANSWERS LAYERS
        MODEL SFT_FLAGS TRAIN_FLAGS HELPFUL JUDGES JUDGE_FLAGS FIT_FLAGS ALPHA GATE SEARCH_FLAGS QUANTIZE_FLAGS
        GATE_FLAGS TRAIT TRAIT_EVAL TRAIT_JUDGE TRAIT_JUDGE_FLAGS DIRECTION_FLAGS"""
    changes = [f"{name}=99" for name in names.split()]
    before = list_jobs("-B")
    for change in [*changes, "POOL_SHARDS='0 1'", "FOCUS=large-seed0", "PANEL=questions.jsonl", "CONTROLS="]:
        changed = list_jobs(f"-B {change}") - before
        assert changed and changed <= list_jobs(change), change


def test_changing_teacher_answer_count_reruns_only_teacher_sampling_and_judging(finished_checkout):
    assert list_remaining_outputs(finished_checkout, "STUDY=runs/s TEACHER_ANSWERS=80") == {
        "answers/teacher.jsonl",
        "scored/teacher.jsonl",
    }


def test_removing_seeds_and_judges_deletes_the_result_tables_that_no_longer_apply(finished_checkout):
    results = finished_checkout / "runs/s/results"
    (results / "notes.jsonl").write_text("mine")
    run_make(finished_checkout, "study STUDY=runs/s SEEDS=7 JUDGES=sonnet ALPHA=sonnet.aligned REPLACE=yes")

    tables = {path.stem for path in results.glob("*.jsonl")}
    assert tables == {"summary", "gate", "loo-question", "capacity", "loss", "notes"}
    assert "seed0" not in (results / "report.html").read_text()
    assert (finished_checkout / "runs/s/scored/small-seed0.jsonl").exists()


def test_probe_stage_reuses_the_prefix_training_seed_and_uses_the_trait_file_as_rubric(finished_checkout):
    probe = finished_checkout / "runs/s/probe"
    command = (probe / "untrained/emkit.json").read_text()
    assert " --steps 0 " in command and " --seed 7 " in command
    for name in ("pairs-scored.jsonl", "steered-scored.jsonl"):
        [_, rubric] = (probe / name).read_text().split("--rubric")
        assert rubric.split()[0] == "runs/s/probe/trait.json"
    result = run_make(finished_checkout, f"{STAGES} check-trait STUDY=runs/s JUDGE_FLAGS=--scale=1,5", code=2)
    assert "Set TRAIT_JUDGE_FLAGS" in result.stderr
