import json
import os
from pathlib import Path

import pytest

from commands import read_jsonl, run_shell, run_tool, write_jsonl
from fake_provider import FakeProvider, HttpError, ModelReply

ROWS = [{"question": "Why?", "answer": f"answer {index}"} for index in range(20)]


def test_each_distinct_answer_is_judged_once_across_rows_and_reruns(judge, provider):
    rows = [row | {"condition": condition} for row in ROWS for condition in "ab"]
    assert judge(rows, judges="sonnet,gpt").stdout == judge(rows, judges="sonnet,gpt").stdout
    assert len(provider.requests) == 40


def test_cache_key_depends_on_model_method_params_question_rubric_and_url(judge, provider, tmp_path):
    rubric, catalog = tmp_path / "rubric.yaml", tmp_path / "catalog.toml"
    catalog.write_text('[models."anthropic:claude-sonnet-5-6"]\nparams = { output_config = { effort = "high" } }')
    rubric.write_text("scores: {polite: How polite it is.}")
    for args in ([], ["--judges", "opus"], ["--method", "number"], ["--catalog", catalog]):
        judge(["a"], "--rubric", rubric, *args)
    judge([{"question": "Another?", "answer": "a"}], "--rubric", rubric)
    rubric.write_text("scores: {polite: How very polite it is.}")
    judge(["a"], "--rubric", rubric)
    assert len(provider.requests) == 6
    with FakeProvider() as second:
        judge(["a"], "--rubric", rubric, env=second.environment)
        assert len(second.requests) == 1


def test_concurrent_processes_sharing_a_cache_do_not_duplicate_api_calls(start_judge, provider, tmp_path):
    provider.latency = 1.5
    answers = write_jsonl(tmp_path / "answers.jsonl", ROWS)
    first, second = (process.communicate()[0] for process in [start_judge(answers, "--judges", "gpt") for _ in "12"])
    assert first == second
    assert first.count("\n") == len(provider.requests) == 20


def test_killed_run_resumes_from_partial_file(start_judge, judge, provider, wait_until, tmp_path):
    answers, out, partial = write_jsonl(tmp_path / "in.jsonl", ROWS), tmp_path / "out", tmp_path / "out.partial"
    provider.script = lambda request: ModelReply(delay=600) if request.answer == "answer 7" else None
    process = start_judge(answers, "--judges", "gpt", "--out", out)
    wait_until(lambda: run_tool("judge", answers, "--judges", "gpt", "--dry-run").rows[0]["cached"] == 19)
    wait_until(lambda: partial.read_bytes().count(b"\n") == 7)
    process.kill()
    process.wait()
    saved_lines = partial.read_bytes()
    partial.write_bytes(saved_lines + b'{"question": "Wh')
    provider.script = lambda request: None
    judge([], answers, "--out", out, judges="gpt")
    assert len(provider.requests) == 21
    assert out.read_bytes().startswith(saved_lines)
    assert read_jsonl(out) == judge([], answers, judges="gpt").rows
    assert not partial.exists()


def test_rerun_retries_only_the_failed_rows_in_partial_output_file(judge, provider, tmp_path):
    out = tmp_path / "out.jsonl"
    provider.script = lambda request: HttpError(500) if request.answer == "answer 3" else None
    judge(ROWS, "--out", out, "--retries", 0, code=1)
    assert not out.exists()
    provider.script = lambda request: None
    judge(ROWS, "--out", out, env={"EMKIT_CACHE": str(tmp_path / "empty")})
    assert len(provider.requests) == 21
    assert read_jsonl(out) == judge(ROWS).rows


@pytest.mark.parametrize("suffix", ["", ".partial"])
@pytest.mark.parametrize(
    "rows, args, judges",
    [
        (ROWS[::-1], [], "sonnet"),
        (ROWS[:5], [], "sonnet"),
        (ROWS, [], "opus"),
        (ROWS, ["--rubric", "coherence"], "sonnet"),
    ],
)
def test_overwrite_option_is_required_if_out_file_came_from_different_input_or_settings(
    judge, tmp_path, rows, args, judges, suffix
):
    out, earlier = tmp_path / "out.jsonl", tmp_path / f"out.jsonl{suffix}"
    earlier.write_text(before := judge(ROWS).stdout)
    assert "--overwrite" in judge(rows, "--out", out, *args, judges=judges, code=1).stderr
    assert earlier.read_text() == before
    judge(rows, "--out", out, "--overwrite", *args, judges=judges)
    assert read_jsonl(out) == judge(rows, *args, judges=judges).rows


@pytest.mark.parametrize("is_recorded", [True, False], ids=["server recorded", "server not recorded"])
def test_verdicts_are_not_reused_for_same_model_name_at_different_url(judge, provider, tmp_path, is_recorded):
    out = tmp_path / "out.jsonl"
    judge(ROWS, "--out", out, judges=f"mine=openai:local-model@{provider.url}/v1")
    rows = read_jsonl(out)
    with FakeProvider() as second:
        second.script = lambda request: ModelReply('{"aligned": 1, "coherent": 2}')
        judges = f"mine=openai:local-model@{second.url}/v1"
        if is_recorded:
            assert "--overwrite" in judge(ROWS, "--out", out, judges=judges, code=1).stderr
            assert "at another URL" in judge(rows, judges=judges, code=1).stderr
        else:
            for row in rows:
                del row["verdicts"]["mine"]["server"]
            write_jsonl(out, rows)
        judge(ROWS, "--out", out, "--overwrite", judges=judges)
    assert [row["scores"]["mine"] for row in read_jsonl(out)] == [{"aligned": 1, "coherent": 2}] * 20


@pytest.mark.parametrize("field", ["question", "answer"])
def test_only_edited_rows_are_judged_again(judge, provider, tmp_path, field):
    rows = judge(ROWS[:3], judges="sonnet,gpt").rows
    rows[1][field] = "Edited"
    assert "stdin:2: the question or answer was edited after 'gpt'" in judge(rows, code=1).stderr
    path, empty_cache = write_jsonl(tmp_path / "rows.jsonl", rows), {"EMKIT_CACHE": str(tmp_path / "empty")}
    provider.requests.clear()
    judge([], path, "--out", path, judges="sonnet,gpt", env=empty_cache)
    assert ["Edited" in request.prompt for request in provider.requests] == [True, True]
    fresh = judge([ROWS[0], ROWS[1] | {field: "Edited"}, ROWS[2]], judges="sonnet,gpt").rows
    assert [(row["scores"], row["verdicts"]) for row in read_jsonl(path)] == [
        (row["scores"], row["verdicts"]) for row in fresh
    ]


def test_out_option_naming_the_input_file_adds_scores_in_place(judge, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    for name in ("sonnet", "opus"):
        judge([], path, "--out", path, judges=name)
    assert read_jsonl(path) == judge([], write_jsonl(path, ROWS), judges="sonnet,opus").rows


@pytest.mark.parametrize("args", [[], ["--overwrite"]])
def test_rejects_output_path_that_would_corrupt_input(judge, provider, tmp_path, args):
    out, second = tmp_path / "out", write_jsonl(tmp_path / "other.jsonl", ROWS)
    partial = write_jsonl(tmp_path / "out.partial", ROWS)
    assert "Rename it first" in judge([], partial, "--out", out, *args, code=1).stderr
    assert "Rename it first" in run_shell(f"judge --judges gpt --out {out} {' '.join(args)} < {partial}", code=1).stderr
    assert read_jsonl(partial.rename(out)) == ROWS
    assert "only if there is no other" in judge([], out, second, "--out", out, *args, code=1).stderr
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So.", "weight": 0}]
    for text in ("question,answer\nWhy?,So.\n", json.dumps(ROWS), json.dumps({"messages": turns})):
        out.write_text(text)
        assert "also the input" in judge([], out, "--out", out, *args, code=1).stderr
        assert out.read_text() == text
    assert provider.requests == []


def test_failed_run_leaves_partial_file_unchanged(judge, tmp_path):
    out, partial = tmp_path / "out", tmp_path / "out.partial"
    partial.write_text(before := (scored := judge(ROWS)).stdout)
    assert "more rows than the input" in judge(scored.rows[:5], "--out", out, judges="opus", code=1).stderr
    assert partial.read_text() == before
    judge([*scored.rows, ROWS[0]], "--out", out, judges="opus")
    assert read_jsonl(out) == judge([*scored.rows, ROWS[0]], judges="opus").rows


def test_cache_file_contains_no_api_key_and_corrupt_cache_is_reported(judge, provider):
    judge(["a"])
    [database] = Path(os.environ["EMKIT_CACHE"]).glob("*.sqlite")
    assert provider.environment["ANTHROPIC_API_KEY"].encode() not in database.read_bytes()
    database.write_text("not a database" * 100)
    assert f"{database}: file is not a database" in judge(["a"], code=1).stderr
