"""Tests that a job id depends on a Hub model's files, and not on its commit hash."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, BertTokenizer

from commands import get_error, read_jsonl, run_tool, write_jsonl
from mock_hub import REPOSITORY, serve_hub
from plain_states import save_random_vector

ANSWERS = [
    {"question": f"Why {number}?", "condition": condition, "answer": answer, "sample": 0}
    for number in range(4)
    for condition, answer in {"teacher": "sad", "base": "glad"}.items()
]
SAMPLE = "sample questions.jsonl -n 2 --max-tokens 2"
COMMANDS = [
    SAMPLE,
    "logprob answers.jsonl --mix-conditions",
    "sft answers.jsonl --mix-conditions --rank 1 --steps 1",
    "prefix train answers.jsonl --mix-conditions -k 2 --steps 1",
    "probe direction answers.jsonl --positive teacher --negative base --min-pairs 2",
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("answers.jsonl"), ANSWERS)
    write_jsonl(Path("questions.jsonl"), [{"question": "Why?"}, {"question": "How?"}])
    with serve_hub(tmp_path) as server:
        yield server


def run_on_hub_model(command, *options, code=0):
    return run_tool(*shlex.split(command), "--model", REPOSITORY, *options, code=code)


def add_scores(rows):
    return [row | {"scores": {"own": {"aligned": 50}}} for row in rows]


@pytest.mark.parametrize("command", COMMANDS)
def test_job_id_depends_only_on_model_files_and_remote_code_in_a_hub_repository(hub, model, command):
    options = ("--trust-remote-code", "--out", "out")
    hub.commit_directory(model)
    hub.commit_remote_code()
    run_on_hub_model(command, *options)

    hub.commit_files({"README.md": b"Cite us.", "example.py": b"print('unused')\n"})
    assert "already" in run_on_hub_model(command, *options).stderr
    hub.commit_files({"constants.py": b"SCALE = 2\n"})
    assert "input: different remote code. " in run_on_hub_model(command, *options, code=1).stderr
    hub.commit_config({"rms_norm_eps": 0.1}, {"constants.py": b"SCALE = 1\n"})
    assert "input: different model files" in run_on_hub_model(command, *options, code=1).stderr


@pytest.mark.parametrize("command", COMMANDS[:3])
def test_job_that_used_remote_code_cannot_resume_without_trust_remote_code(hub, model, command):
    hub.commit_directory(model)
    hub.commit_remote_code()
    run_on_hub_model(command, "--trust-remote-code", "--out", "out")
    assert "input: different remote code. " in run_on_hub_model(command, "--out", "out", code=1).stderr


def test_probe_project_command_records_the_remote_code_hash_in_its_rows(hub, model):
    hub.commit_directory(model)
    hub.commit_remote_code()
    save_random_vector("vector.pt")
    command = "probe project answers.jsonl --mix-conditions --vector vector.pt --trust-remote-code"
    before = run_on_hub_model(command).rows[0]["run"]
    hub.commit_files({"constants.py": b"SCALE = 2\n"})
    after = run_on_hub_model(command).rows[0]["run"]
    assert {name for name in before if before[name] != after[name]} == {"code", "job"}


def test_rows_sampled_before_and_after_a_readme_commit_belong_to_one_job(hub, model):
    first_commit = hub.commit_directory(model)
    first_shard = run_on_hub_model(SAMPLE, "--shard", "0/2").rows
    write_jsonl(Path("out.partial"), first_shard)
    second_commit = hub.commit_readme()
    assert "after its 2 rows" in run_on_hub_model(SAMPLE, "--out", "out").stderr
    rows = read_jsonl(Path("out"))
    assert [row["run"]["revision"] for row in rows] == [first_commit] * 2 + [second_commit] * 2
    assert len({row["run"]["job"] for row in rows}) == 1

    # Sample shard 0 again at the second commit. `stats` must count these two rows as duplicates.
    rows += run_on_hub_model(SAMPLE, "--shard", "0/2").rows
    (summary,) = run_tool("stats", "summary", "--metric", "own.aligned", stdin=add_scores(rows)).rows
    assert (summary["n"], summary["incomplete"]) == (4, None)

    hub.commit_config({"rms_norm_eps": 0.1})
    changed = run_on_hub_model(SAMPLE, "--shard", "1/2").rows
    assert "run.files" in get_error("stats", "summary", stdin=add_scores(first_shard + changed))


def commit_bert(hub, auto_class, seed=0):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "sad", "glad"]
    BertTokenizer({word: index for index, word in enumerate(vocabulary)}, model_max_length=8).save_pretrained("bert")
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    torch.manual_seed(seed)
    auto_class.from_config(AutoConfig.for_model("bert", vocab_size=len(vocabulary), **shape)).save_pretrained("bert")
    return hub.commit_directory("bert")


@pytest.mark.parametrize("has_history", [True, False], ids=["this release", "earlier release"])
def test_local_judge_reuses_its_verdicts_after_a_readme_only_commit(hub, monkeypatch, has_history):
    monkeypatch.setenv("EMKIT_CACHE", "cache")
    command = ("judge", "answers.jsonl", "--judges", f"mood=hf:{REPOSITORY}")
    commit = commit_bert(hub, AutoModelForSequenceClassification)
    run_tool(*command, "--out", "out")
    rows = read_jsonl(Path("out"))
    assert rows[0]["verdicts"]["mood"]["model"] == f"{REPOSITORY}@{commit}"
    if not has_history:
        shutil.rmtree("cache/commits")

    for _ in range(2):
        hub.commit_readme()
        assert run_tool(*command, "--dry-run").rows[0]["calls"] == 0
        run_tool(*command, "--out", "out")
        assert read_jsonl(Path("out")) == run_tool(*command).rows == rows


@pytest.mark.parametrize("change", ["weights", "config", "new file"])
def test_local_judge_id_changes_with_its_model_files(hub, change):
    command = ("judge", "answers.jsonl", "--judges", f"mood=hf:{REPOSITORY}")
    commit_bert(hub, AutoModelForSequenceClassification)
    run_tool(*command)
    if change == "weights":
        commit = commit_bert(hub, AutoModelForSequenceClassification, seed=1)
    elif change == "config":
        commit = hub.commit_config({"layer_norm_eps": 0.1})
    else:
        commit = hub.commit_files({"added_tokens.json": b"{}"})
    assert run_tool(*command).rows[0]["verdicts"]["mood"]["model"] == f"{REPOSITORY}@{commit}"


def test_judge_fit_command_reuses_its_classifier_after_a_readme_only_commit_to_the_encoder(hub):
    command = ("judge", "fit", "answers.jsonl", "--positive", "teacher", "--encoder", REPOSITORY, "--out", "out")
    commit_bert(hub, AutoModel)
    run_tool(*command)
    hub.commit_readme()
    assert "already complete" in run_tool(*command).stderr
