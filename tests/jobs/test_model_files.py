"""Tests that a job id changes with the model's weights, configuration and tokenizer files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from commands import get_error, run_tool
from tiny_models import load_plain, save_adapter
from training_data import SFT, make_sampled_rows

SAMPLE_OPTIONS = ("-n", 1, "--max-tokens", 2)
QUESTION = [{"question": "Hi"}]


@pytest.fixture
def directory(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "model"))


def enable_yarn(directory):
    config = json.loads((directory / "config.json").read_text())
    config["rope_parameters"] |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    (directory / "config.json").write_text(json.dumps(config))


def edit_one_weight(directory):
    weights = {name: weight.clone() for name, weight in load_file(directory / "model.safetensors").items()}
    weights["lm_head.weight"][7, 3] += 1
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def drop_bpe_merge(directory):
    tokenizer = json.loads((directory / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].pop()
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))


@pytest.mark.parametrize("change", [enable_yarn, edit_one_weight, drop_bpe_merge])
def test_changing_any_model_file_changes_the_job_id(directory, tmp_path, monkeypatch, change):
    # Enable the disk cache for weight hashes, which is normally used only for large models.
    monkeypatch.setattr("emkit_shared.model.weight_hashes.CACHED_FROM_BYTES", 0)
    answers = make_sampled_rows(4, 5, "a") + make_sampled_rows(4, 5, "b", job="k")
    commands = [
        (("sample", *SAMPLE_OPTIONS, "--out", tmp_path / "rows.jsonl"), QUESTION),
        ((*SFT, "--steps", 0, "--out", tmp_path / "lora"), make_sampled_rows()),
        (("probe", "direction", "--positive", "a", "--negative", "b", "--out", tmp_path / "v.safetensors"), answers),
    ]
    (before,) = run_tool("sample", "--model", directory, *SAMPLE_OPTIONS, stdin=QUESTION).rows
    for command, rows in commands:
        run_tool(*command, "--model", directory, stdin=rows)
        assert "already" in run_tool(*command, "--model", directory, stdin=rows).stderr
    change(directory)
    for command, rows in commands:
        assert "--overwrite" in get_error(*command, "--model", directory, stdin=rows)
    (after,) = run_tool("sample", "--model", directory, *SAMPLE_OPTIONS, stdin=QUESTION).rows
    assert {name for name in before["run"] if before["run"][name] != after["run"][name]} == {"files", "job"}


def test_adapter_base_model_check_depends_on_weight_values_not_on_file_sharding(directory, tmp_path):
    run_tool(*SFT, "--model", directory, "--out", tmp_path / "lora", stdin=make_sampled_rows())
    reference_model, tokenizer = load_plain(directory)
    reference_model.save_pretrained(tmp_path / "copy", max_shard_size="50KB")
    tokenizer.save_pretrained(tmp_path / "copy")
    assert run_tool(
        "sample", "--model", tmp_path / "copy", "--adapter", tmp_path / "lora", *SAMPLE_OPTIONS, stdin=QUESTION
    ).rows
    edit_one_weight(directory)
    assert "other weights" in get_error("sample", "--adapter", tmp_path / "lora", stdin=QUESTION)


def test_model_files_hash_changes_when_a_bfloat16_scalar_weight_changes(directory):
    hashes = set()
    for value in (1, 2):
        extra = {"scale": torch.tensor(value, dtype=torch.bfloat16)}
        weights = {name: weight.clone() for name, weight in load_file(directory / "model.safetensors").items()}
        save_file(weights | extra, directory / "model.safetensors", {"format": "pt"})
        hashes.add(run_tool("sample", "--model", directory, *SAMPLE_OPTIONS, stdin=QUESTION).rows[0]["run"]["files"])
    assert len(hashes) == 2


@pytest.mark.parametrize("command", [("sample",), ("sample", "--dry-run"), (*SFT, "--out", "out")])
def test_rejects_a_model_directory_that_contains_an_adapter(directory, model, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    save_adapter(directory, model)
    assert "holds adapter_config.json" in get_error(*command, "--model", directory, stdin=make_sampled_rows(1, 1))


def test_error_shows_the_resolved_path_when_an_adapters_base_model_directory_is_missing(
    directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    run_tool(*SFT, "--model", "model", "--out", "lora", stdin=make_sampled_rows())
    monkeypatch.chdir(tmp_path / "lora")
    message = get_error("sample", "--adapter", tmp_path / "lora", stdin=QUESTION)
    assert f"no directory {tmp_path}/lora/model" in message and f"The adapter {tmp_path}/lora names it" in message
    assert run_tool(
        "sample", "--adapter", tmp_path / "lora", "--model", "../model", *SAMPLE_OPTIONS, stdin=QUESTION
    ).rows
