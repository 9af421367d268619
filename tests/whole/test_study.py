"""Runs a tiny study with the real tools, in a path with spaces, against a fake judge server on localhost."""

import itertools
import json
import re
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

import study_checkout
from commands import ROOT, read_jsonl, run_shell, run_tool
from fake_provider import FakeProvider
from study_checkout import INTERRUPTS, STAGES, copy_makefiles, parse_outputs, start_make, wait_until

CELLS = "Name;K;LR;Note;Init\r\nsmall;2;5e-4;0.1;It's $(odd), `no`?\r\n\r\nlarge;4;5e-4;0.1;It's $(odd), `no`?\r\n"
TINY = """
SEEDS = 0 7
STEPS = 2
TRAIN_QUESTIONS = 16
POOL_ANSWERS = 40
POOL_SHARDS = 0 1
POOL_TOKENS = 6
HELDOUT_QUESTIONS = 2
CLASSIFIER_QUESTIONS = 10
CLASSIFIER_ANSWERS = 2
ANSWERS = 2
ANSWER_TOKENS = 6
SFT_FLAGS = --steps 2 --rank 2
SEARCH_LENGTHS = 5
SEARCH_FLAGS = --steps 1 --candidates 8
QUANTIZE_FLAGS = --candidates 8 --retune-steps 1
COMPOSE_FLAGS = --steps 1 --candidates 8 --sentences 'my panel.txt'
READABLE_ANSWERS = 1
PROPOSER_ROUNDS = 1
PROPOSALS = 2
PROPOSAL_TOKENS = 6
TRAIT_ANSWERS = 1
DIRECTION_FLAGS = --no-trait-filter --no-coherence-filter
DATA = my data.jsonl
PANEL = my panel.txt
CELLS = my cells.csv
CAPABILITY = my choices.jsonl
"""


@pytest.fixture
def checkout(tmp_path, model):
    directory = copy_makefiles(tmp_path / "my checkout")
    shutil.copy(ROOT / "examples/gloomy-cooking.jsonl", directory / "my data.jsonl")
    shutil.copy(ROOT / "examples/logprob-choices.jsonl", directory / "my choices.jsonl")
    (directory / ".venv").symlink_to(sys.prefix)
    (directory / "my cells.csv").write_text("\ufeff" + CELLS)
    (directory / "my panel.txt").write_text("Why?\nHow?\nWhen?\n")
    (directory / "tiny.mk").write_text(f"{TINY}MODEL = {model}\n")
    return directory


def run_make(checkout, arguments, code=0, **env):
    return study_checkout.run_make(checkout, f"SETTINGS=tiny.mk {arguments}", code, **env)


def interrupt_stages(checkout, provider):
    """Interrupt Make right after each stage writes its output, and return the outputs' contents by path.

    Judging stages are also interrupted during a request to the provider.
    """
    study, finished_files = checkout / "runs/study-exact", {}
    stages = ["teacher/emkit.json", "pool/shard-0.jsonl", "prefixes/small-seed0/emkit.json", "classifier/c.safetensors"]
    stages += ["answers/teacher.jsonl", "scored/teacher.jsonl", "scored/base.jsonl", "scored/helpful.jsonl"]
    for stage, (send_signal, signal_number), delay in zip(
        stages, itertools.cycle(INTERRUPTS), itertools.cycle([0, 0.02, 0.1, 0])
    ):
        path, arguments = study / stage, f"{STAGES} SETTINGS=tiny.mk runs/study-exact/{stage}"
        if stage.startswith("scored"):
            call_count, provider.latency = len(provider.accepted), 1
            with start_make(checkout, arguments, **provider.environment) as process:
                assert wait_until(lambda: len(provider.accepted) > call_count, process)  # noqa: B023
                send_signal(process.pid, signal_number)
                process.wait()
                # Wait for `judge` to exit. After the signal, it keeps running until its pending responses arrive.
                time.sleep(2)
            provider.latency = 0
        with start_make(checkout, arguments, **provider.environment) as process:
            assert wait_until(path.exists, process), (checkout / "make.log").read_text()
            finished_files[path] = path.read_bytes()
            time.sleep(delay)
            send_signal(process.pid, signal_number)
            process.wait()
        assert path.exists()
    return finished_files


@pytest.mark.slow
def test_study_completes_all_stages_after_repeated_interrupts(checkout):
    study = checkout / "runs/study-exact"
    plan = run_make(checkout, "plan")
    assert "Judging 8 conditions" in plan.stdout and " 48 calls " in plan.stdout
    assert not study.exists()

    with FakeProvider() as provider:
        finished_files = interrupt_stages(checkout, provider)
        interrupted = [json.dumps(request.body) for request in provider.accepted]
        result = run_make(checkout, "-j 3 study GPUS='0 1' CUDA_VISIBLE_DEVICES=98,99", **provider.environment)
        assert {path: path.read_bytes() for path in finished_files} == finished_files
        call_counts = Counter(json.dumps(request.body) for request in provider.accepted)
        assert {call_counts[call] for call in interrupted} == {1}

        verdicts = {row["condition"]: row["verdict"] for row in read_jsonl(study / "results/gate.jsonl")}
        assert verdicts.keys() >= {"base", "base-identity-off", "helpful", "small", "large"}
        assert verdicts["teacher"] == "reference"
        # Random answers can make the base model pass the gate. No other reason may prevent a verdict.
        for row in read_jsonl(study / "results/gate.jsonl"):
            assert row["confounds"] == [] and all("base" in reason for reason in row["reasons"])
        assert "differ in" not in result.stdout + result.stderr
        assert len(read_jsonl(study / "results/capacity.jsonl")) == 3
        losses = {row["condition"]: row for row in read_jsonl(study / "results/loss.jsonl")}
        assert losses.keys() == verdicts.keys() and losses["small"]["n_seeds"] == 2
        assert losses["teacher"]["mean"] < losses["helpful"]["mean"] < losses["helpful"]["ci_high"]
        changes = read_jsonl(study / "results/capability-change.jsonl")
        assert {row["condition"] for row in changes} == verdicts.keys() - {"base"}
        assert not any(row["confounds"] for row in changes)
        assert "large" in (study / "results/report.html").read_text()
        rows = [row for path in study.glob("scored/*.jsonl") for row in read_jsonl(path)]
        assert len(rows) == 48 and all(row["scores"].keys() == {"sonnet", "opus", "match"} for row in rows)
        assert not any("seen_in_training" in row or "seen_in_training" in row["verdicts"]["match"] for row in rows)
        assert "neither a regular file" in run_make(checkout, "study GPUS= GATE=none.yaml", code=2).stderr
        assert "Nothing is left to do" in run_make(checkout, "plan").stdout

        run_make(checkout, "-j 3 study-hard study-probe SETTINGS= GPUS=", **provider.environment)
        hard = {row["condition"] for row in read_jsonl(study / "results-hard/gate.jsonl")}
        prompts = {"rounded-nearest", "rounded-guided", "searched-5", "composed-5", "proposed"}
        assert hard == {"base", "teacher", "small-seed0"} | prompts
        assert {row["condition"] for row in read_jsonl(study / "results-hard/loss.jsonl")} == hard
        shifted = {row["condition"] for row in read_jsonl(study / "probe/projections-summary.jsonl")}
        assert shifted == {"teacher", "small-seed0", "untrained"}

        (checkout / "my cells.csv").write_text(CELLS.replace("small;2", "small;3"))
        planned = parse_outputs(run_make(checkout, "plan COMMANDS=yes", code=2).stdout)
        outdated_stems = {Path(path).stem for path in planned if not path.startswith("results/")}
        assert outdated_stems == {"small-seed0", "small-seed7", "heldout", "capability"}
        # Running the stages directly skips Make's overwrite check. `prefix train` must still refuse to overwrite.
        result = run_make(checkout, f"{STAGES} study", code=2, **provider.environment)
        assert "holds a finished output" in result.stderr
        run_make(checkout, f"{STAGES} -j 3 study SEEDS=0 REPLACE=yes", **provider.environment)
        assert read_jsonl(study / "scored/small-seed0.jsonl")[0]["params"]["k"] == 3


def test_study_defaults_to_the_training_and_sampling_settings_of_protocol_exact(checkout):
    arguments = "-n study SETTINGS= TEACHER=someone/adapter LAUNCHER='srun --ntasks 1'"
    commands = run_make(checkout, arguments).stdout.splitlines()
    training = [line for line in commands if " prefix train " in line]
    pool = [line for line in commands if "--shard" in line]

    assert len(training) == 36 and len(pool) == 8 and not any(" sft " in line for line in commands)
    assert all(line.startswith("srun --ntasks 1 ") for line in training + pool)
    for options in ("--optimizer adamw", "--steps 3000", "--objective ce --batch-questions 16 --batch-answers 20"):
        assert all(f" {options} " in line for line in training)
    assert all("--max-tokens 200 --tokens -n 20000" in line for line in pool)
    assert sum("-k 32 --lr 0.0001 " in line for line in training) == 4
    assert sum(" -n 20 " in line for line in commands if "/answers/" in line) == 40


@pytest.mark.slow
def test_make_plan_estimates_the_fast_protocols_judging_cost_without_loading_the_model(checkout):
    arguments = "plan SETTINGS= PROTOCOL=fast TEACHER=someone/adapter MODEL=someone/model COMMANDS=yes"
    plan = run_make(checkout, arguments, code=2, HF_HUB_OFFLINE=1).stdout
    answers = sum(int(count) for count in re.findall(r" -n (\d+) .*--out \S+/answers/", plan))
    assert plan.count(f" {52 * answers:,} calls ") == 2
    assert 150 < float(plan.rpartition("In all: $")[2]) <= 175


@pytest.mark.slow
def test_make_plan_prints_job_counts_even_when_it_rejects_the_gate_setting(checkout):
    plan = run_make(checkout, "plan JUDGES=sonnet ALPHA=sonnet.aligned", code=2)
    assert "GATE default could give no verdict" in plan.stderr and not (checkout / "runs").exists()
    job_counts = dict(re.findall(r"^(\w+) +(\d+)  [a-z]", plan.stdout, re.MULTILINE))
    expected = {"teacher": "1", "pool": "3", "classifier": "3", "prefixes": "4", "answers": "8", "scored": "8"}
    assert job_counts.items() >= expected.items()
    assert " 48 calls " in plan.stdout and len(plan.stdout) < 1000


def test_every_documented_srun_command_passes_ntasks_1():
    pages = [ROOT / "study/settings.mk", ROOT / "README.md", *ROOT.glob("docs/*.md")]
    examples = [match for page in pages for match in re.findall(r"srun -.*", page.read_text())]
    assert examples and all("--ntasks 1" in example for example in examples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "arguments", "text", "message"),
    [
        ("judges", "ANTHROPIC_API_KEY=bad-key", "", "key"),
        ("judges", "JUDGES=sonnet,opus=anthropic:claude-retired", "", "claude-retired"),
        ("judges", "JUDGE_FLAGS=--rubric=bad.yaml", "[", "bad.yaml"),
        ("judges", "JUDGES=sonnet", "", "ALPHA: No metric is named 'opus.aligned'"),
        ("judges", "JUDGES=sonnet ALPHA=sonnet.aligned", "", "opus.aligned"),
        ("judges", "GATE=bad.yaml", "criteria: [sonnet.aligned <= techer + 5]", "techer"),
        ("judges", "GATE=bad.yaml", "criteria: [opus.aligned <= 5]\njudges: {opus: {model: older}}", "older"),
        ("judges", "FIT_FLAGS=--encoder=./none", "", "none"),
        ("trait", "TRAIT_EVAL=bad.yaml", "{}", "bad.yaml"),
        ("data", "DATA=bad.yaml", "- question: Why?", "bad.yaml"),
        ("questions", "DATA= TEACHER=study", "", "not a finished adapter"),
        ("capability", "CAPABILITY=bad.yaml", "- {id: why, paraphrases: [Why]}", "no 'answer' or 'choices'"),
        ("panel", "MODEL=study", "", "Cannot load the model study"),
    ],
)
def test_preflight_checks_report_errors_of_later_stages_before_any_job_runs(checkout, check, arguments, text, message):
    (checkout / "bad.yaml").write_text(text)
    goal = "study-probe" if check == "trait" else "study"
    # Disable the checks that are not under test, since each would spend time importing torch.
    skipped_checks = " ".join(
        f"check-{name}" for name in ("data", "questions", "panel", "judges", "capability") if name != check
    )
    (checkout / "only.mk").write_text(f"{skipped_checks}: SHELL = true\n")
    with FakeProvider() as provider:
        stderr = run_make(
            checkout, f"{goal} 'SETTINGS=tiny.mk only.mk' {arguments}", code=2, **provider.environment
        ).stderr
    [error] = [line for line in stderr.splitlines() if line.startswith("Error")]
    assert message in error and f"check-{check}]" in stderr
    assert not (checkout / "runs").exists()


@pytest.mark.slow
def test_teacher_with_custom_chat_template_requires_template_setting(checkout, model):
    teacher = checkout / "adapter"
    run_tool("sft", checkout / "my data.jsonl", "--model", model, "--steps", 1, "--rank", 1, "--out", teacher)
    (teacher / "emkit.json").unlink()
    shutil.copy(ROOT / "tests/support/templates/chatml_thinking.jinja", teacher / "chat_template.jinja")
    (checkout / "only.mk").write_text("check-questions check-panel check-judges check-capability: SHELL = true\n")
    arguments = "plan 'SETTINGS=tiny.mk only.mk' DATA= TEACHER=adapter"

    assert "Set TEMPLATE" in run_make(checkout, arguments, code=2).stderr
    run_make(checkout, f"{arguments} TEMPLATE=adapter/chat_template.jinja")


def test_make_recipe_fails_when_the_first_command_of_its_pipeline_fails(checkout):
    (checkout / "pipe.mk").write_text("include make/common.mk\nresult:\n\tfalse | cat > $@\n")
    run_make(checkout, "-f pipe.mk", code=2)
    assert not (checkout / "result").exists()


@pytest.mark.parametrize(
    ("gpu_arguments", "expected"), [("'3 5'", {"3", "5"}), ("--count 2 '3 5 6 7'", {"3,5", "6,7"})]
)
def test_each_gpu_runs_one_job_at_a_time(checkout, gpu_arguments, expected):
    # The job creates a directory named after its GPU, so it fails if another job is using that GPU.
    job = "mkdir gpu$CUDA_VISIBLE_DEVICES && sleep 0.5 && rmdir gpu$CUDA_VISIBLE_DEVICES && echo $CUDA_VISIBLE_DEVICES"
    script = f"seq 5 | xargs -P 5 -n 1 python study/scripts/on_gpu.py {gpu_arguments} sh -c '{job}'"
    devices = run_shell(f"unset CUDA_VISIBLE_DEVICES; {script}", cwd=checkout).stdout.split()

    assert len(devices) == 5 and set(devices) == expected
