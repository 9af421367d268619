"""Tests that sharding, reordering or resuming a job does not change its rows."""

import pytest

from commands import get_error, read_jsonl, run_tool, write_jsonl
from emkit_shared.pipe.files.row_file import RowFile
from tiny_models import save_model

QUESTIONS = [{"question": f"Question {number}?"} for number in range(3)]


@pytest.fixture
def command(model, tmp_path):
    conditions = write_jsonl(tmp_path / "conditions.jsonl", [{}, {"system": "Help."}])
    return ("sample", "--model", model, "--conditions", conditions, "-n", 5, "--max-tokens", 8)


def get_answers_by_key(rows):
    return {(row["condition"], row["prompt_id"], row["sample"]): row["answer"] for row in rows}


def test_answer_depends_only_on_seed_prompt_and_sample_index(command):
    expected = get_answers_by_key(run_tool(*command, stdin=QUESTIONS).rows)

    assert len(set(expected.values())) == 30
    assert get_answers_by_key(run_tool(*command, "--batch-size", 2, stdin=QUESTIONS[::-1]).rows) == expected
    assert get_answers_by_key(run_tool(*command, "-n", 2, stdin=QUESTIONS[1:]).rows).items() <= expected.items()
    assert not set(get_answers_by_key(run_tool(*command, "--seed", 43, stdin=QUESTIONS).rows).values()) & set(
        expected.values()
    )


@pytest.mark.parametrize("first", [0, 1])
def test_all_shards_combined_give_the_same_rows_as_an_unsharded_job(command, first):
    shards = [run_tool(*command, "--shard", f"{index}/4", stdin=QUESTIONS).stdout for index in range(first, first + 4)]
    assert sorted("".join(shards).split("\n")) == sorted(run_tool(*command, stdin=QUESTIONS).stdout.split("\n"))


@pytest.mark.parametrize("completed_count", [0, 7, 15, 22, 30])
def test_rerun_resumes_a_partial_file(command, tmp_path, completed_count):
    output_path, partial_path = tmp_path / "rows.jsonl", tmp_path / "rows.jsonl.partial"
    lines = [line + b"\n" for line in run_tool(*command, stdin=QUESTIONS).stdout.encode().split(b"\n")[:-1]]
    # Mark the stored rows, to show that they are not sampled again.
    marked = [line.replace(b"{", b'{"kept":true,', 1) for line in lines[:completed_count]]
    partial_path.write_bytes(b"".join(marked) + lines[0][:50])

    assert not run_tool(*command, "--out", output_path, stdin=QUESTIONS).stdout
    assert output_path.read_bytes() == b"".join(marked + lines[completed_count:])
    assert not partial_path.exists()


@pytest.mark.parametrize(
    "change", [("--temperature", 0.5), ("--seed", 1), ("--tokens",), ("--shard", "1/2"), ("-n", 6)]
)
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.partial"])
def test_existing_output_file_with_different_settings_requires_overwrite(command, tmp_path, change, name):
    output_path, stored_bytes = tmp_path / "rows.jsonl", run_tool(*command, stdin=QUESTIONS).stdout.encode()
    (tmp_path / name).write_bytes(stored_bytes)

    assert "--overwrite" in get_error(*command, *change, "--out", output_path, stdin=QUESTIONS)
    assert (tmp_path / name).read_bytes() == stored_bytes
    run_tool(*command, *change, "--out", output_path, "--overwrite", stdin=QUESTIONS)
    assert read_jsonl(output_path) == run_tool(*command, *change, stdin=QUESTIONS).rows


def test_complete_file_is_reused_until_the_model_weights_change(tmp_path):
    command = ("sample", "--model", save_model(tmp_path / "model"), "--max-tokens", 2, "--out", tmp_path / "rows.jsonl")
    run_tool(*command, stdin=QUESTIONS)
    assert "already complete" in run_tool(*command, stdin=QUESTIONS).stderr

    save_model(tmp_path / "model", seed=9)
    assert "--overwrite" in get_error(*command, stdin=QUESTIONS)


def test_rejects_output_file_locked_by_another_process(command, tmp_path):
    with RowFile(tmp_path / "rows.jsonl"):
        assert "another process" in get_error(*command, "--out", tmp_path / "rows.jsonl", stdin=QUESTIONS)
