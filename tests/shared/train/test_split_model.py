"""Compares `--split-model` under torchrun with a single process that holds the whole model."""

import json
import shlex
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

from commands import get_error, make_tool_environment, read_jsonl, run_shell, run_tool, write_jsonl
from emkit_shared.model import loading
from hard_prompts import SMALL, write_pool_arguments
from tiny_models import load_plain, save_adapter, save_model, save_prefix
from training_data import PREFIX_TRAIN, SFT, load_weights, make_sampled_rows

TORCHRUN = "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node"
# A script that runs `sft`, then writes the number of frozen parameters that this rank holds to the file count-RANK.
COUNTING_SFT = """
import os
from pathlib import Path
from emkit_sft.cli import main
from emkit_shared.model.source import ModelSource

load, models = ModelSource.load, []
ModelSource.load = lambda *args: models.append(load(*args)) or models[0]
main(standalone_mode=False)
frozen = [weight for weight in models[0].parameters() if not weight.requires_grad]
count = sum((weight.to_local() if hasattr(weight, "to_local") else weight).numel() for weight in frozen)
Path(f"count-{os.environ['RANK']}").write_text(str(count))
"""


def build_split_command(*command, processes=2):
    return f"{TORCHRUN} {processes} --no-python {shlex.join(map(str, command))} --split-model"


def read_losses(directory):
    rows = read_jsonl(directory / "metrics.jsonl")
    return [row[name] for row in rows for name in ("loss", "heldout_loss") if row.get(name)]


def assert_same_training(directory, expected):
    assert read_losses(directory) == pytest.approx(read_losses(expected), rel=1e-4)
    torch.testing.assert_close(load_weights(directory), load_weights(expected), atol=2e-4, rtol=0)


def test_sharded_sft_matches_single_process_with_half_the_parameters_per_rank(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=4, intermediate_size=2048)
    # Long rows give the ranks unequal numbers of micro-batches, and the single held-out row leaves one rank idle.
    long = [{"question": f"Long {number}?", "answer": "so " * 500} for number in range(3)]
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"question": f"{n}?", "answer": "Alas " * n} for n in range(1, 7)] + long
    )
    heldout = write_jsonl(tmp_path / "eval.jsonl", [{"question": "And you?", "answer": "Alas, sad."}])
    arguments = ("--rank", 4, "--lr", 0.001, "--batch-size", 8, rows, "--model", model, "--steps", 3, "--eval", heldout)
    (single,) = run_tool("sft", *arguments, "--out", tmp_path / "one").rows
    (distributed,) = run_shell(
        build_split_command("python", "-c", COUNTING_SFT, *arguments, "--out", "two"), cwd=tmp_path
    ).rows

    assert distributed["cell"] == single["cell"]
    assert_same_training(tmp_path / "two", tmp_path / "one")
    one, two = (json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("one", "two"))
    assert one == two
    for rank in (0, 1):
        assert 0.5 <= int((tmp_path / f"count-{rank}").read_text()) / load_plain(model)[0].num_parameters() < 0.52


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "processes"), [("llama", 3), ("gemma2", 2)])
def test_sharded_prefix_distillation_matches_single_process(tiny_model, tmp_path, architecture, processes):
    model = tiny_model(architecture)
    rows = write_jsonl(tmp_path / "rows.jsonl", make_sampled_rows(8, 3, model=model))
    teacher = ("--objective", "kl", "--teacher", save_adapter(tmp_path / "teacher", model))
    command = (*PREFIX_TRAIN[:-2], rows, *teacher, "--optimizer", "adamw", "--steps", 4, "--out")
    run_tool(*command, tmp_path / "one")
    run_shell(build_split_command(*command, tmp_path / "two", processes=processes))
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_sharded_sft_with_plain_transformers_forward_pass_matches_single_process(tiny_model, tmp_path):
    model = tiny_model("llama")
    rows = write_jsonl(tmp_path / "rows.jsonl", make_sampled_rows(3, 3, model=model))
    plain = (
        "import emkit_shared.forward.runners as r, emkit_sft.cli as c; r.supports_fast_path = lambda *_: 0; c.main()"
    )
    run_tool(*SFT, rows, "--steps", 3, "--out", tmp_path / "one")
    run_shell(build_split_command("python", "-c", plain, *SFT[1:], rows, "--steps", 3, "--out", tmp_path / "two"))
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
def test_sharded_job_resumes_after_sigkill(model, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", make_sampled_rows(model=model))
    command = ("sft", "--rank", 4, "--lr", 0.001, "--batch-size", 4, rows, "--steps", 40)
    metrics = tmp_path / "two/metrics.jsonl"
    script = build_split_command(*command, "--out", metrics.parent, "--checkpoint-seconds", 0)
    with subprocess.Popen(shlex.split(script), env=make_tool_environment()) as launcher:
        while launcher.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") > 4):
            time.sleep(0.02)
        for process in psutil.Process(launcher.pid).children():
            process.kill()
    assert "Continuing from the checkpoint" in run_shell(script).stderr
    run_tool(*command, "--out", tmp_path / "one")
    assert_same_training(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["quantize", "search", "compose"])
def test_sharded_quantize_search_and_compose_commands_match_single_process(model, tmp_path, method):
    flags = {
        "quantize": ("--prefix", save_prefix(tmp_path / "soft", model)),
        "search": ("--model", model, "--steps", 2),
    }
    command = ("prefix", method, *write_pool_arguments(tmp_path), *SMALL, *flags.get(method, flags["search"]), "--out")
    (single,) = run_tool(*command, tmp_path / "one").rows
    (distributed,) = run_shell(build_split_command(*command, tmp_path / "two")).rows
    assert distributed["text"] == single["text"]
    assert distributed["heldout_loss"] == pytest.approx(single["heldout_loss"], rel=1e-5)
    assert "already trained" in run_shell(build_split_command(*command, tmp_path / "two")).stderr


@pytest.mark.slow
def test_sharded_probe_shift_command_matches_single_process(model, tmp_path):
    records = [
        {"condition": "teacher", "adapter": save_adapter(tmp_path / "teacher", model)},
        {"condition": "prefix", "prefix": save_prefix(tmp_path / "prefix", model)},
    ]
    answers = write_jsonl(tmp_path / "answers.jsonl", make_sampled_rows(4, 2, model=model))
    command = ("probe", "shift", answers, "--conditions", write_jsonl(tmp_path / "records.jsonl", records))
    expected = run_tool(*command).rows
    assert expected and run_shell(build_split_command(*command)).rows == expected


def test_rejects_configurations_that_cannot_be_sharded(model, tiny_model, tmp_path, monkeypatch):
    command = (*SFT, "--split-model", "--out", tmp_path / "out")
    assert "torchrun" in get_error(*command, stdin=make_sampled_rows(model=model))
    assert "Leave out --compile" in run_tool(SFT[0], "--compile", *command[1:], code=2).stderr
    dora = ("--objective", "kl", "--teacher", save_adapter(tmp_path / "dora", model, use_dora=True))
    assert "use_dora" in get_error(
        *PREFIX_TRAIN, *dora, *command[-3:-1], tmp_path / "prefix", stdin=make_sampled_rows(model=model)
    )

    monkeypatch.setattr(loading, "ProcessGroup", SimpleNamespace(get_current=lambda: SimpleNamespace(size=3)))
    assert "4 experts" in get_error(*command, "--model", tiny_model("qwen3_moe"), stdin=make_sampled_rows())
    torchrun_environment = {"TORCHELASTIC_RUN_ID": "run", "WORLD_SIZE": "2"}
    assert "--shard" in get_error("sample", "--model", model, "--panel", "eval", env=torchrun_environment)
