"""No tool replaces an output without --overwrite, and the error names the settings that differ."""

import shlex
import signal
from pathlib import Path

import pytest

from commands import get_error, read_jsonl, run_tool, write_jsonl
from emkit_shared.train.loop import TrainingLoop
from plain_states import save_random_vector
from tiny_models import save_adapter, save_model

QUESTIONS = [{"question": f"Why {number}?"} for number in range(4)]
ANSWERS = [question | {"answer": "So."} for question in QUESTIONS]
CHOICES = [question | {"choices": ["Yes", "No"], "correct": 0} for question in QUESTIONS]
SAMPLE = "sample -n 1 --max-tokens 2"
SFT = "sft --rank 1 --steps 2"
PREFIX = "prefix train -k 2 --steps 2"
SEARCH = "prefix search --init random --length 2 --steps 0"
LONG_TEXT = "Be brief. " * 20


@pytest.fixture(autouse=True)
def working_directory(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMKIT_MODEL", model)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and "lock" not in path.name}


def get_conflict_error(command, rows):
    """Run `command --out out` on `rows` and return its error message. Assert that no existing file changed."""
    files = read_files()
    error = get_error(*shlex.split(command), "--out", "out", stdin=rows)
    assert read_files().items() >= files.items()
    assert "--overwrite" in error
    return error


def write_output(command, rows, code=0):
    return run_tool(*shlex.split(command), "--out", "out", stdin=rows, code=code)


@pytest.mark.parametrize("is_partial", [False, True])
def test_sample_command_reports_the_setting_that_differs_from_existing_output(is_partial, model):
    write_output(SAMPLE, QUESTIONS)
    if is_partial:
        write_jsonl(Path("out.partial"), read_jsonl(Path("out"))[:2])
        Path("out").unlink()
    save_adapter("adapter", model)
    for command, expected in {
        "sample -n 1": "--max-tokens 2 (now 600)",
        "sample -n 2 --max-tokens 2": "-n 1 (now 2)",
        f"{SAMPLE} --seed 1 --top-p 1": "--top-p 0.95 (now 1.0), --seed 42 (now 1)",
        f"{SAMPLE} --stop x": '--stop [] (now ["x"])',
        f"{SAMPLE} --tokens": "--tokens false (now true)",
        f"{SAMPLE} --prefill So": '--prefill unset (now "So")',
        f"{SAMPLE} --system Hi": '--system unset (now "Hi")',
        f"{SAMPLE} --identity off": '--identity "on" (now "off")',
        f"{SAMPLE} --param arm=1": "params.arm unset (now 1)",
        f"{SAMPLE} --adapter adapter": "a different adapter",
    }.items():
        assert f"input: {expected}. " in get_conflict_error(command, QUESTIONS)
    assert "input: different input. " in get_conflict_error(SAMPLE, QUESTIONS[::-1])
    assert "another shard" in get_conflict_error(f"{SAMPLE} --shard 1/2", QUESTIONS)


def test_output_conflict_error_shows_only_the_changed_part_of_a_long_system_prompt():
    def write_conditions(*endings):
        records = [{"condition": f"c{index}", "system": LONG_TEXT + text} for index, text in enumerate(endings)]
        write_jsonl(Path("conditions.jsonl"), records)

    command = f"{SAMPLE} --conditions conditions.jsonl"
    write_conditions("A", "B")
    write_output(command, QUESTIONS)
    write_conditions("A", "C")
    error = get_conflict_error(command, QUESTIONS)
    assert 'brief. B" (now ...' in error and "brief. C\"), in the condition 'c1'" in error and LONG_TEXT not in error
    write_conditions("A")
    assert "condition count 2 (now 1)" in get_conflict_error(command, QUESTIONS)


@pytest.mark.parametrize(("command", "rows"), [(SAMPLE, QUESTIONS), ("logprob", ANSWERS), (SFT, ANSWERS)])
def test_output_conflict_error_reports_changed_model_weights(command, rows, monkeypatch):
    monkeypatch.setenv("EMKIT_MODEL", save_model("model"))
    write_output(command, rows)
    save_model("model", seed=1)
    assert "input: different model weights. " in get_conflict_error(command, rows)


def test_logprob_command_reports_the_setting_that_differs_from_existing_output():
    write_output("logprob", CHOICES)
    assert "input: --per-token false (now true). " in get_conflict_error("logprob --per-token", CHOICES)
    assert 'input: --system unset (now "Hi"). ' in get_conflict_error("logprob --system Hi", CHOICES)
    assert "input: different input. " in get_conflict_error("logprob", CHOICES[::-1])


@pytest.mark.parametrize(("command", "rows"), [(SAMPLE, QUESTIONS), ("logprob", ANSWERS)])
@pytest.mark.parametrize("content", ["Notes.\n", '{"question": "Why?", "answer": "So.", "run": 3}\n'])
@pytest.mark.parametrize("name", ["out", "out.partial"])
def test_unrelated_output_file_is_not_overwritten(command, rows, content, name):
    Path(name).write_text(content)
    assert "this command" in get_conflict_error(command, rows)


@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        (SFT, "--weight-decay 0.5 --seed 1", "--weight-decay 0.01 (now 0.5), --seed 42 (now 1)"),
        (SFT, "--prefill Hm", '--prefill unset (now "Hm")'),
        (PREFIX, "--heldout-questions 2", "held-out questions 1 (now 2), held-out answers 1 (now 2)"),
        (PREFIX, "--optimizer muon", '--optimizer "adamw" (now "muon")'),
        (SEARCH, "--ascii", "--ascii false (now true)"),
    ],
)
def test_training_commands_report_the_setting_that_differs_from_existing_output(command, options, expected):
    write_output(command, ANSWERS)
    assert f"input: {expected}" in get_conflict_error(f"{command} {options}", ANSWERS)
    assert "input: different input. " in get_conflict_error(command, [row | {"answer": "No."} for row in ANSWERS])


@pytest.fixture
def stop_training(monkeypatch):
    """Send SIGTERM during the first training step of the test."""
    update = TrainingLoop._update

    def update_and_terminate(*arguments):
        monkeypatch.setattr(TrainingLoop, "_update", update)
        signal.raise_signal(signal.SIGTERM)
        return update(*arguments)

    monkeypatch.setattr(TrainingLoop, "_update", update_and_terminate)


def test_resuming_training_with_a_changed_setting_fails_and_names_the_setting(stop_training):
    write_output(SFT, ANSWERS, code=143)
    assert "checkpoint made with other settings or input: --clip 1.0 (now 2.0). " in get_conflict_error(
        f"{SFT} --clip 2", ANSWERS
    )


def test_snapshots_of_a_killed_training_run_are_overwritten_only_by_a_run_with_equal_settings(stop_training):
    command = f"{SFT} --keep-every 1"
    write_output(command, ANSWERS, code=143)
    # Simulate SIGKILL before the first checkpoint.
    Path("out/.unfinished/checkpoint.safetensors").unlink()
    assert "step-1, made with other settings or input: --clip" in get_conflict_error(f"{command} --clip 2", ANSWERS)
    write_output(command, ANSWERS)


@pytest.mark.parametrize("name", ["conditions.jsonl", "metrics.jsonl", "step-1/adapter_model.safetensors"])
def test_sft_does_not_replace_unrelated_files_in_its_output_directory_without_overwrite_option(name):
    path = Path("out", name)
    path.parent.mkdir(parents=True)
    path.write_text("Mine.\n")
    for _ in range(2):
        assert f"{path}, which was made elsewhere" in get_conflict_error(f"{SFT} --keep-every 1", ANSWERS)
    write_output(f"{SFT} --keep-every 1 --overwrite", ANSWERS)


def test_probe_random_command_reports_the_seed_that_differs_from_existing_output():
    save_random_vector("vector.pt")
    write_output("probe random --vector vector.pt --seed 1", "")
    assert "input: random.seed 1 (now 2). " in get_conflict_error("probe random --vector vector.pt --seed 2", "")


def test_probe_shift_command_refuses_to_overwrite_a_scores_file_from_another_job():
    save_random_vector("vector.pt")
    write_jsonl(Path("conditions.jsonl"), [{"condition": "brief", "system": "Be brief."}])
    command = shlex.split("probe shift --conditions conditions.jsonl --vector vector.pt --scores scores.jsonl")
    scores = write_jsonl(Path("scores.jsonl"), ANSWERS)
    assert "does not hold projections" in get_error(*command, stdin=ANSWERS)
    assert read_jsonl(scores) == ANSWERS

    run_tool(*command, "--overwrite", stdin=ANSWERS)
    projections = read_jsonl(scores)
    run_tool(*command, stdin=ANSWERS)
    assert "input: different input. " in get_error(*command, stdin=ANSWERS[1:])
    assert read_jsonl(scores) == projections
