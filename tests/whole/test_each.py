"""Tests that `--each`, which runs several jobs in one process, matches separate commands and reuses loaded models."""

import os

import pytest

from commands import run_shell, run_tool, write_jsonl
from emkit_shared.model import source
from tiny_models import save_adapter, save_model, save_prefix
from training_data import PREFIX_TRAIN, load_weights, make_sampled_rows


@pytest.fixture
def loaded_models(monkeypatch):
    names, load = [], source.load_frozen_model
    monkeypatch.setattr(
        source, "load_frozen_model", lambda model_source: names.append(model_source.name) or load(model_source)
    )
    return names


def build_each_arguments(runs):
    return [argument for options in runs for argument in ("--each", " ".join(map(str, options)))]


def test_sample_each_option_outputs_the_same_rows_as_separate_commands(model, tmp_path, loaded_models):
    second_model = save_model(tmp_path / "other", seed=3)
    runs = [
        ("--adapter", save_adapter(tmp_path / "teacher", model), "-n", 3),
        ("--prefix", save_prefix(tmp_path / "k", model)),
        (),
        ("--model", second_model),
    ]
    command = ("sample", "--model", model, "--panel", "eval", "-n", 1, "--max-tokens", 4)
    combined_rows = run_tool(*command, *build_each_arguments(runs)).rows
    assert loaded_models == [model, second_model]
    assert combined_rows == [row for options in runs for row in run_tool(*command, *options).rows]


def test_prefix_train_each_option_trains_the_same_weights_as_separate_commands(model, tmp_path, loaded_models):
    kl = ("--objective", "kl", "--teacher", save_adapter(tmp_path / "teacher", model))
    runs = [("-k", 2), ("--seed", 1), kl, kl, ("--lr", 0.1)]
    command = (*PREFIX_TRAIN, write_jsonl(tmp_path / "pool.jsonl", make_sampled_rows()), "--model", model, "--steps", 2)
    records = run_tool(
        *command, *build_each_arguments((*options, "--out", tmp_path / f"a{n}") for n, options in enumerate(runs))
    ).rows
    assert [record["condition"] for record in records] == [f"a{n}" for n in range(5)] and len(loaded_models) == 4
    for number, options in enumerate(runs):
        run_tool(*command, *options, "--out", tmp_path / f"b{number}")
        assert load_weights(tmp_path / f"a{number}")["prefix"].equal(load_weights(tmp_path / f"b{number}")["prefix"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["q.jsonl", "--each=--out a.jsonl", "--each=--out ./a.jsonl"], "same --out"),
        (["q.jsonl", "--each=--out a.jsonl", "--each=--top-p 7"], "--top-p"),
        (["q.jsonl", "--each=--system 'open"], "closing quotation"),
        (["q.jsonl", "--each=--each x"], "another --each"),
        (["--each=-n 1"], "not a pipe"),
        (["fifo", "--each=-n 1"], "not a pipe"),
        (["q.jsonl", "--each=--conditions -"], "not a pipe"),
    ],
)
def test_each_option_validates_all_runs_before_loading_the_model(
    model, tmp_path, monkeypatch, loaded_models, arguments, message
):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("fifo")
    write_jsonl(tmp_path / "q.jsonl", [{"question": "Hi"}])
    assert message in run_tool("sample", "--model", model, *arguments, stdin=[{"question": "Hi"}], code=2).stderr
    assert not loaded_models


@pytest.mark.slow
def test_each_option_error_reports_which_run_failed(model):
    runs = ("--each", "", "--each", "--temperature 0 --logprobs 2", "--each", "--seed 1")
    result = run_tool("sample", "--model", model, "--panel", "eval", "--dry-run", *runs, code=2)
    assert len(result.rows) == 52 and "Run 2 of 3 failed" in result.stderr and "Try 'sample -" in result.stderr


def test_each_option_writes_the_rows_of_all_runs_to_stdout(model):
    rows = run_shell(f"sample --model {model} --panel eval --max-tokens 1 --each '-n 1' --each '-n 2'").rows
    assert len(rows) == 3 * 52
