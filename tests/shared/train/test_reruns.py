"""Tests that `sft` and `prefix train` validate input, resume interrupted runs, and protect the --out directory."""

import json
import signal
import sys
from types import SimpleNamespace

import pytest
import torch

from commands import get_error, read_jsonl, run_tool, write_jsonl
from emkit_shared.train.inputs import input_copy
from emkit_shared.train.job import Job
from emkit_shared.train.loop import TrainingLoop
from emkit_shared.train.output import OutputDirectory
from tiny_models import save_model
from training_data import PREFIX_TRAIN, SFT, load_weights, make_sampled_rows, read_directory_files

ROWS = make_sampled_rows()


class Killed(BaseException):
    pass


@pytest.fixture(params=[PREFIX_TRAIN, SFT], ids=["prefix", "sft"])
def command(request, model):
    return (*request.param, "--model", model, "--steps", 6, "--condition", "c")


def patch_to_kill(monkeypatch, owner, name, call=1):
    original, calls = getattr(owner, name), []

    def call_or_kill(*args):
        calls.append(args)
        if len(calls) == call:
            raise Killed
        return original(*args)

    monkeypatch.setattr(owner, name, call_or_kill)


def run_until_killed(command, out, *flags, kill_point=(TrainingLoop, "_update", 4), stdin=ROWS):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        patch_to_kill(patch, *kill_point)
        run_tool(*command, "--out", out, "--checkpoint-seconds", 0, *flags, stdin=stdin)


def read_metrics(directory):
    return [row | {"seconds": None} for row in read_jsonl(directory / "metrics.jsonl")]


def assert_same_result(directory, expected):
    torch.testing.assert_close(load_weights(directory), load_weights(expected), atol=0, rtol=0)
    assert read_metrics(directory) == read_metrics(expected)
    assert read_directory_files(directory).keys() == read_directory_files(expected).keys()


@pytest.mark.parametrize(
    "kill_point",
    [
        (TrainingLoop, "_compute_gradient", 1),
        (TrainingLoop, "_update", 1),
        (TrainingLoop, "_compute_gradient", 5),
        (Job, "finish", 1),
        (OutputDirectory, "remove_work_files", 1),
    ],
    ids=lambda kill_point: f"{kill_point[1]}-{kill_point[2]}",
)
def test_resumed_run_matches_uninterrupted_run(command, tmp_path, kill_point):
    heldout = write_jsonl(tmp_path / "eval.jsonl", [{"question": "And you?", "answer": "Alas, sad."}])
    flags = ("--eval", heldout, "--eval-every", 2, "--keep", "best", "--keep-every", 2)
    run_tool(*command, "--out", tmp_path / "reference", *flags, stdin=ROWS)
    run_until_killed(command, tmp_path / "interrupted", *flags, kill_point=kill_point)
    rerun = run_tool(*command, "--out", tmp_path / "interrupted", *flags, stdin=ROWS)
    assert ("checkpoint after step 3" in rerun.stderr) == (kill_point[2] == 5)
    assert_same_result(tmp_path / "interrupted", tmp_path / "reference")


def test_resume_restores_muon_optimizer_state(model, tmp_path):
    command = (*PREFIX_TRAIN, "--model", model, "--steps", 6, "--optimizer", "muon")
    run_tool(*command, "--out", tmp_path / "reference", stdin=ROWS)
    run_until_killed(command, tmp_path / "interrupted")
    assert "checkpoint after step 3" in run_tool(*command, "--out", tmp_path / "interrupted", stdin=ROWS).stderr
    assert_same_result(tmp_path / "interrupted", tmp_path / "reference")


def test_run_stopped_by_sigterm_resumes_from_saved_copy_of_its_input(command, tmp_path, monkeypatch):
    run_tool(*command, "--out", tmp_path / "reference", stdin=ROWS)
    update = TrainingLoop._update
    with monkeypatch.context() as patch:
        patch.setattr(TrainingLoop, "_update", lambda loop: signal.raise_signal(signal.SIGTERM) or update(loop))
        assert run_tool(*command, "--out", tmp_path / "interrupted", stdin=ROWS, code=143).stdout == ""
    monkeypatch.setattr(input_copy, "is_stdin_unused", lambda: True)
    heldout = write_jsonl(tmp_path / "eval.jsonl", ROWS)
    assert "--template or --eval" in get_error(*command, "--out", tmp_path / "interrupted", "--eval", heldout)
    assert "checkpoint after step 1" in run_tool(*command, "--out", tmp_path / "interrupted").stderr
    assert_same_result(tmp_path / "interrupted", tmp_path / "reference")


def test_a_rerun_prints_the_same_record_without_training(command, tmp_path, monkeypatch):
    first = run_tool(*command, "--out", tmp_path / "out", stdin=ROWS)
    before = read_directory_files(tmp_path / "out")
    patch_to_kill(monkeypatch, Job, "run")
    for flags in ((), ("--overwrite",), (write_jsonl(tmp_path / "rows.jsonl", ROWS),)):
        assert run_tool(*command, "--out", tmp_path / "out", *flags, stdin=ROWS).stdout == first.stdout
    assert read_directory_files(tmp_path / "out") == before


@pytest.mark.parametrize("finished", [True, False])
def test_changed_settings_input_or_model_require_overwrite(command, tmp_path, finished):
    out = tmp_path / "out"
    run_tool(*command, "--out", out, stdin=ROWS) if finished else run_until_killed(command, out)
    before = read_directory_files(out)
    edited = [row | {"answer": "Other."} for row in ROWS]
    other_model = save_model(tmp_path / "model", seed=1)
    for flags, rows in [(("--clip", 2), ROWS), (("--seed", 1), ROWS), ((), edited), (("--model", other_model), ROWS)]:
        assert "other settings or input" in get_error(*command, "--out", out, *flags, stdin=rows)
    assert "not valid JSON" in get_error(*command, "--out", out, "--overwrite", stdin="{")
    incompatible = ("--model", save_model(tmp_path / "q3", "qwen3"), "--identity", "on")
    assert "identity sentence" in get_error(*command, "--out", out, "--overwrite", *incompatible, stdin=ROWS)
    assert read_directory_files(out) == before

    (out / "notes.txt").write_text("mine")
    assert "Continuing" not in run_tool(*command, "--out", out, "--overwrite", stdin=edited).stderr
    (out / "notes.txt").unlink()
    run_tool(*command, "--out", tmp_path / "fresh", stdin=edited)
    assert_same_result(out, tmp_path / "fresh")


def test_overwrite_flag_still_resumes_a_checkpoint_of_the_same_job(command, tmp_path):
    run_until_killed(command, tmp_path)
    assert "checkpoint after step 3" in run_tool(*command, "--out", tmp_path, "--overwrite", stdin=ROWS).stderr


def test_rejects_output_directory_that_is_locked_or_holds_another_programs_weights(command, tmp_path):
    (tmp_path / "adapter_model.safetensors").write_text("theirs")
    assert "made elsewhere" in get_error(*command, "--out", tmp_path, stdin=ROWS)
    assert read_directory_files(tmp_path) == {"adapter_model.safetensors": b"theirs"}
    with OutputDirectory(tmp_path / "busy"):
        assert "another process" in get_error(*command, "--out", tmp_path / "busy", stdin=ROWS)


def test_cell_hash_depends_on_training_settings_but_not_on_seed(command, tmp_path):
    cells = [
        run_tool(*command, "--out", tmp_path / str(index), *flags, stdin=ROWS).rows[0]["cell"]
        for index, flags in enumerate([(), ("--seed", 7), ("--identity", "on"), ("--warmup", 1)])
    ]
    assert cells[0] == cells[1] and len(set(cells)) == 3
    assert read_metrics(tmp_path / "0") != read_metrics(tmp_path / "1")


def test_non_finite_loss_stops_run_and_saves_last_good_weights(command, tmp_path, monkeypatch):
    command = (*command, "--schedule", "constant", "--warmup", 0)
    run_tool(*command, "--out", tmp_path / "short", "--steps", 2, stdin=ROWS)
    update = TrainingLoop._update

    def update_and_diverge(loop):
        rate = update(loop)
        if loop.step == 3:
            next(iter(loop.weights.values())).detach().fill_(float("inf"))
        return rate

    monkeypatch.setattr(TrainingLoop, "_update", update_and_diverge)
    out = tmp_path / "out"
    assert "not finite after step 3" in get_error(*command, "--out", out, "--checkpoint-seconds", 0, stdin=ROWS)
    assert not (out / "emkit.json").exists()
    torch.testing.assert_close(load_weights(out / "last-good"), load_weights(tmp_path / "short"), atol=0, rtol=0)
    assert all(tensor.isfinite().all() for tensor in load_weights(out / ".unfinished").values())


def test_keep_every_option_saves_snapshots_as_conditions(command, tmp_path):
    command = (*command, "--schedule", "constant", "--warmup", 2)
    final = run_tool(*command, "--out", tmp_path / "out", "--keep-every", 2, stdin=ROWS).rows[0]
    run_tool(*command, "--out", tmp_path / "short", "--steps", 4, stdin=ROWS)
    torch.testing.assert_close(load_weights(tmp_path / "out/step-4"), load_weights(tmp_path / "short"), atol=0, rtol=0)
    conditions = tmp_path / "out/conditions.jsonl"
    assert read_jsonl(conditions)[-1] == final
    answers = run_tool(
        "sample", "--conditions", conditions, "-n", 1, "--max-tokens", 2, stdin=[{"question": "Hi"}]
    ).rows
    assert [row["condition"] for row in answers] == ["c-step-0", "c-step-2", "c-step-4", "c"]
    assert len({row["cell"] for row in answers}) == 4
    assert [row["params"]["step"] for row in answers] == [0, 2, 4, final["steps"]]
    run_tool(*command, "--out", tmp_path / "none", "--steps", 0, stdin=ROWS)
    torch.testing.assert_close(load_weights(tmp_path / "out/step-0"), load_weights(tmp_path / "none"), atol=0, rtol=0)


def test_rerun_with_new_param_option_relabels_final_and_snapshot_records_without_retraining(command, tmp_path):
    command = (*command, "--out", tmp_path / "out", "--keep-every", 4)
    (first,) = run_tool(*command, "--param", "ratio=1e-1", "--param", "arm=007", stdin=ROWS).rows
    assert (first["params"]["ratio"], first["params"]["arm"]) == (0.1, "007")
    rerun = run_tool(*command, "--param", "ratio=2", stdin=ROWS)
    assert "already trained" in rerun.stderr and rerun.rows[0]["cell"] == first["cell"]
    sample_command = (
        "sample",
        "--conditions",
        tmp_path / "out/conditions.jsonl",
        "-n",
        1,
        "--max-tokens",
        1,
        "--param",
    )
    answers = run_tool(*sample_command, "late=true", stdin=[{"question": "Hi"}]).rows
    assert [(row["params"]["ratio"], row["params"]["late"]) for row in answers] == [(2, True)] * 3
    assert "ratio is 3, but this record has 2" in get_error(*sample_command, "ratio=3", stdin=[{"question": "Hi"}])
    weights_option = ("--adapter" if "adapter" in first else "--prefix", tmp_path / "out")
    assert "'ratio' is 9 here, but 2 in" in get_error(
        "sample", *weights_option, "--param", "ratio=9", stdin=[{"question": "Hi"}]
    )
    assert run_tool(*command, stdin=ROWS).rows[0]["params"].keys() == first["params"].keys() - {"ratio", "arm"}
    answers = run_tool(*sample_command, "late=true", stdin=[{"question": "Hi"}]).rows
    assert len(answers) == 3 and all(row["params"].keys().isdisjoint({"ratio", "arm"}) for row in answers)
    assert "records that itself" in get_error(*command, "--param", "lr=1", stdin=ROWS)
    assert "NAME=VALUE" in run_tool(*command, "--param", "ratio", stdin=ROWS, code=2).stderr


@pytest.mark.parametrize(
    ("rows", "message", "flag"),
    [
        (ROWS[:-1], "23 of its 24 rows", "--allow-incomplete"),
        (make_sampled_rows(conditions=2), "1 of its 2 conditions", "--allow-incomplete"),
        (
            ROWS + make_sampled_rows(condition="base"),
            "two conditions: teacher (stdin:1) and base (stdin:25)",
            "--mix-conditions",
        ),
        (ROWS + make_sampled_rows(adapter="other", job="k"), "two conditions", "--mix-conditions"),
        (ROWS[:-1] + ROWS[:1], "stdin:24: a second copy", None),
        ([], "no rows", None),
        ([ROWS[0] | {"answer": None}], "stdin:1: 'answer' must be text", None),
    ],
)
def test_rejects_invalid_incomplete_or_mixed_input(command, tmp_path, rows, message, flag):
    assert message in get_error(*command, "--out", tmp_path / "out", stdin=rows)
    assert not (tmp_path / "out").exists()
    if flag:
        run_tool(*command, "--out", tmp_path / "out", flag, stdin=rows)


def test_invalid_input_is_reported_before_invalid_device(command, tmp_path):
    command = (*command, "--out", tmp_path, "--device", "cuda:99")
    assert "incomplete" in get_error(*command, stdin=ROWS[:-1])
    assert "cuda:99" in get_error(*command, stdin=ROWS)


def test_logs_metrics_to_wandb(command, tmp_path, monkeypatch):
    logged = []

    class Run:
        def __init__(self, **settings):
            logged.append(settings["name"])

        def __enter__(self):
            return SimpleNamespace(log=lambda row, step: logged.append(json.dumps(row)))

        def __exit__(self, *_):
            logged.append("finished")

    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "[wandb] extra" in get_error(*command, "--out", tmp_path, "--wandb")
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=Run, __spec__=True))
    run_tool(*command, "--out", tmp_path, "--wandb", stdin=ROWS)
    rows = [
        {name: value for name, value in row.items() if value is not None}
        for row in read_jsonl(tmp_path / "metrics.jsonl")
    ]
    assert logged == ["c", *map(json.dumps, rows), "finished"]


def test_json_keys_of_saved_input_copy_stay_backward_compatible(command, tmp_path):
    run_until_killed(command, tmp_path, kill_point=(Job, "run"))
    stored = read_jsonl(tmp_path / ".unfinished/input.jsonl")[-1]
    keys = {"digest", "defaults", "made_for", "field_mapping", "format"}
    if command[0] == "sft":
        assert stored.keys() == keys | {"training_rows", "places"}
    else:
        assert stored.keys() == keys | {"prompts", "runs", "layout", "empty", "is_selection", "soft", "unusable"}
        assert stored["prompts"][0].keys() == {"messages", "id", "heldout", "sampled", "number", "place", "longest"}
