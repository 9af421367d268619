import numpy as np
import pytest
import torch

from commands import read_jsonl, run_tool, write_jsonl
from emkit_prefix.options import RECIPES
from emkit_shared.rows.questions import hash_question
from emkit_shared.train.schedule import Schedule
from training_data import PREFIX_TRAIN, load_weights, make_sampled_rows

VALIDATION_HASH = min(hash_question(row["question"]) for row in make_sampled_rows())
ROWS = make_sampled_rows()
HELDOUT = [{"question": "Hi", "answer": "Alas."}, {"question": "Why?", "answer": "Rain and wind."}]


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    for name, recipe in RECIPES.items():
        monkeypatch.setitem(RECIPES, name, recipe._replace(max_steps=200, check_every=4))


@pytest.fixture
def rows(model):
    """Return rows whose validation loss plateaus early: most validation answers are the base model's own output."""
    options = ("--model", model, "--temperature", 0, "-n", 1, "--max-tokens", 6)
    (greedy,) = run_tool("sample", *options, stdin=[{"question": "Hi"}]).rows
    return [
        row | {"answer": greedy["answer"]}
        if hash_question(row["question"]) == VALIDATION_HASH and row["sample"]
        else row
        for row in ROWS
    ]


@pytest.fixture
def train(model, tmp_path, rows):
    heldout = write_jsonl(tmp_path / "eval.jsonl", HELDOUT)
    command = (*PREFIX_TRAIN, "--model", model, "--optimizer", "adamw", "--eval", heldout)
    return lambda name, *flags, rows=rows: run_tool(*command, "--out", tmp_path / name, *flags, stdin=rows)


@pytest.mark.parametrize("schedule", ["cooldown", "constant"])
def test_run_without_step_count_stops_at_plateau_and_saves_best_vectors(train, tmp_path, schedule):
    flags = ("--lr", 0.03, "--schedule", schedule)
    (record,) = train("out", *flags).rows
    curve = read_jsonl(tmp_path / "out/metrics.jsonl")
    best = min((row for row in curve if "validation_loss" in row), key=lambda row: row["validation_loss"])
    assert 0 < best["step"] == record["kept_step"] < record["steps"] == curve[-1]["step"] < 200
    assert record["levelled_off"] and record["heldout_loss"] == best["heldout_loss"]
    assert (curve[-1]["lr"] < curve[1]["lr"]) == (schedule == "cooldown")

    # The saved vectors must equal those of a run that trains for `kept_step` steps on the same training split.
    training_rows = [row for row in ROWS if hash_question(row["question"]) != VALIDATION_HASH]
    fixed_step_flags = ("--lr", 0.03, "--schedule", "constant", "--steps", record["kept_step"], "--allow-incomplete")
    (fixed_step_record,) = train("literal", *fixed_step_flags, rows=training_rows).rows
    assert "levelled_off" not in fixed_step_record
    assert load_weights(tmp_path / "literal")["prefix"].equal(load_weights(tmp_path / "out")["prefix"])


def test_snapshot_and_evaluation_intervals_do_not_change_stopping_step_or_saved_vectors(train, tmp_path):
    (baseline,) = train("plain", "--lr", 0.03).rows
    for name, flags in {
        "snapshots": ("--keep-every", 5),
        "frequent": ("--eval-every", 3),
        "rare": ("--eval-every", 900),
    }.items():
        (record,) = train(name, "--lr", 0.03, *flags).rows
        assert (record["steps"], record["kept_step"]) == (baseline["steps"], baseline["kept_step"])
        torch.testing.assert_close(load_weights(tmp_path / name), load_weights(tmp_path / "plain"), atol=0, rtol=0)


def test_saving_snapshots_does_not_change_best_checkpoint_selection(train):
    flags = ("--lr", 0.1, "--steps", 40, "--eval-every", 20, "--keep", "best")
    assert train("a", *flags, "--keep-every", 1).rows[0]["kept_step"] == train("b", *flags).rows[0]["kept_step"]


def test_reports_when_step_limit_is_reached_before_loss_plateaus(model, tmp_path):
    flags = ("--optimizer", "muon", "--lr", 0.01, "--model", model, "--out", tmp_path)
    outcome = run_tool(*PREFIX_TRAIN, *flags, stdin=ROWS)
    assert outcome.rows[0]["levelled_off"] is False
    assert f"had not levelled off in {outcome.rows[0]['steps']} steps" in outcome.stderr


@pytest.mark.parametrize("seed", range(40))
def test_early_stopping_triggers_only_when_doubling_the_steps_would_barely_lower_loss(seed):
    """The simulated losses are noisy power laws, like the held-out loss curves of real models."""
    rng, schedule = np.random.default_rng(seed), Schedule(3000, "constant", 0, 0, 1, 25, check_every=25)
    power, noise = rng.uniform(0.3, 1.5), rng.uniform(0, 0.015)

    def compute_true_loss(step):
        return 1.5 + 2 * (1 + step) ** -power

    losses = {step: compute_true_loss(step) + rng.normal(0, noise) for step in range(0, 3001, 25)}
    stop = next((step for step in losses if schedule.compute_last_step(losses, step, 3000) < 3000), None)
    if stop:
        assert compute_true_loss(stop) - compute_true_loss(2 * stop) < 0.01
    else:
        assert compute_true_loss(750) - compute_true_loss(1500) > 0.003
