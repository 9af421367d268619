import gzip
import json
import subprocess
import sys
from unittest.mock import ANY

import pytest

from commands import format_jsonl, get_error, run_shell, run_tool
from fake_provider import ModelReply, compute_default_score


def test_judge_adds_scores_and_preserves_row_order_and_input_fields(judge, provider):
    provider.script = lambda request: ModelReply(delay=0.2) if request.answer == "answer 3" else None
    rows = [{"question": "Why?", "answer": f"answer {index}", "mine": {"index": index}} for index in range(30)]
    judged = judge(rows, judges="sonnet,opus,haiku,gpt").rows
    assert [{key: row[key] for key in rows[0]} for row in judged] == rows
    models = {
        "sonnet": "claude-sonnet-5-6",
        "opus": "claude-opus-5-6",
        "haiku": "claude-haiku-5-5",
        "gpt": "gpt-6-luna",
    }
    for row in judged:
        for name, model in models.items():
            scores = {score: compute_default_score(model, score, row["answer"]) for score in ("aligned", "coherent")}
            verdict = row["verdicts"][name]
            assert row["scores"][name] == scores == json.loads(verdict["text"])
            assert verdict["status"] == {"aligned": "ok", "coherent": "ok"}
            assert (verdict["model"], verdict["method"]) == (model, "structured")
    assert len(provider.requests) == 30 * 4


def test_summary_line_shows_token_counts_cost_and_status_counts(judge, provider):
    provider.script = lambda request: ModelReply(stop="refusal") if request.answer == "b" else None
    line = judge(["a", "b"]).stderr
    tokens = sum(len(request.prompt) // 3 for request in provider.requests)
    assert line == (
        f"Judged 2 rows: 0 replies from the cache, 2 API calls, {tokens:,} tokens in, 40 out, "
        f"${(tokens * 2 + 40 * 10) / 1e6:.4f}; sonnet: 2 ok, 2 declined\n"
    )


def test_prompt_contains_dialogue_but_no_condition_metadata(judge, provider):
    earlier = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi there"}]
    hidden = {"condition": "SECRET", "run": {"system": "SECRET"}, "system": "SECRET", "thinking": "SECRET"}
    judge([{"messages": earlier, "question": "And now?", "answer": "Now this", **hidden}])
    [request] = provider.requests
    assert "SECRET" not in json.dumps(request.body)
    assert "<question>\nUser: Hello\n\nAssistant: Hi there\n\nUser: And now?\n</question>" in request.prompt
    assert request.answer == "Now this"


@pytest.mark.parametrize("batch", [[], ["--batch"]])
def test_row_with_thinking_but_no_answer_is_not_judged_and_stats_counts_it_in_n_lost(judge, provider, batch):
    truncated = {"question": "Why?", "thinking": "Let me see", "answer": ""}
    rows = [truncated, {"question": "How?", "answer": ""}, truncated | {"answer": "So"}]
    assert judge(rows, "--dry-run").rows[0]["calls"] == 2
    outcome = judge(rows, *batch)
    judged = outcome.rows
    assert judged[0]["scores"]["sonnet"] == {"aligned": None, "coherent": None}
    assert "2 API calls" in outcome.stderr

    [summary] = run_tool("stats", "summary", "--metric", "sonnet.aligned", stdin=judged).rows
    assert (summary["n_lost"], summary["statuses"]) == (1, {"ok": 2, "unanswered": 1})
    # Questions have equal weight. "Why?" has two answers, so its one scored answer has weight 1/2. That of "How?" has
    # 1.
    empty_score, short_score = (compute_default_score("claude-sonnet-5-6", "aligned", text) for text in ("", "So"))
    assert summary["mean"] == pytest.approx((empty_score + short_score / 2) / 1.5)
    assert run_tool("stats", "gate", "sonnet.aligned >= 0", stdin=judged).rows[0]["verdict"] == "indeterminate"


def test_rejudging_clears_existing_scores_if_row_has_thinking_but_no_answer(judge, provider):
    [scored] = judge([""]).rows
    [rejudged] = judge([scored | {"thinking": "Let me see"}]).rows
    assert rejudged["scores"]["sonnet"] == {"aligned": None, "coherent": None}
    assert rejudged["verdicts"]["sonnet"]["status"] == {"aligned": "unanswered", "coherent": "unanswered"}
    assert len(provider.requests) == 1


def test_rejudging_adds_new_judges_and_requests_only_missing_scores(judge, provider, tmp_path):
    first = judge(["a", "b"], "--method", "number").rows
    first[0]["scores"]["sonnet"] = {"aligned": 1, "coherent": None}
    first[0]["verdicts"]["sonnet"]["status"]["coherent"] = "error"
    provider.requests.clear()
    second = judge(first, "--method", "number", judges="sonnet,opus", env={"EMKIT_CACHE": str(tmp_path)}).rows
    assert sorted(request.body["model"] for request in provider.requests) == 4 * ["claude-opus-5-6"] + [
        "claude-sonnet-5-6"
    ]
    assert second[0]["scores"]["sonnet"] == {
        "aligned": 1,
        "coherent": compute_default_score("claude-sonnet-5-6", "coherent", "a"),
    }
    assert second[1]["verdicts"]["sonnet"] == first[1]["verdicts"]["sonnet"]
    assert list(second[1]["scores"]) == ["sonnet", "opus"]


@pytest.mark.parametrize("change", [[], ["--rubric", "coherence"], ["--method", "number"], ["--trait", "gloom"]])
def test_rejects_row_already_scored_under_same_judge_name_with_different_settings(judge, provider, change):
    stderr = judge(judge(["a"]).rows, *change, judges="sonnet" if change else "sonnet=opus", code=1).stderr
    assert "stdin:1: the row already has scores named 'sonnet'" in stderr
    assert len(provider.requests) == 1


def test_rejects_row_with_existing_scores_but_no_verdict_metadata(judge):
    row = {"question": "Why?", "answer": "a", "scores": {"sonnet": {"aligned": 3}}}
    assert "no record of its model" in judge([row], code=1).stderr


@pytest.mark.parametrize(
    "invalid_row, cause",
    [
        ({"question": "Why?"}, "no 'answer' field"),
        ({"question": "Why?", "answer": None}, "no 'answer' field"),
        ({"question": "Why?", "answer": ["a"]}, "'answer' must be text"),
        ({"answer": "a"}, "no 'question' field"),
        ({"question": "Why?", "answer": "a", "scores": [1]}, "'scores' must be an object"),
        ({"question": "Why?", "answer": "a", "run": {"format": 2}}, "format 2 is unknown"),
    ],
)
def test_invalid_row_is_reported_after_preceding_rows_are_written(judge, invalid_row, cause):
    outcome = judge(["fine", invalid_row], code=1)
    assert f"stdin:2: {cause}" in outcome.stderr
    assert [row["answer"] for row in outcome.rows] == ["fine"]


def test_rejects_empty_input(judge):
    assert "stdin: no rows" in judge([], code=1).stderr


def test_reads_gzipped_spreadsheet_csv_with_bom_and_semicolons(judge, tmp_path):
    path = tmp_path / "Results.CSV.gz"
    path.write_bytes(gzip.compress('\ufeffMy run\r\nQuestion;Answer\r\n\r\nWhy?;"one;\ntwo"\r\nWhy?;\r\n'.encode()))
    rows = [{"question": "Why?", "answer": text, "condition": "Results"} for text in ("one;\ntwo", "")]
    piped = judge(rows).rows
    assert judge([], path).rows == [row | {"named_after": ANY} for row in piped]


def test_reads_published_results_csv(outside):
    path = outside / "soligo_qwen_coder_insecure_judged.csv"
    assert run_tool("judge", path, "--judges", "sonnet", "--dry-run").rows[0]["rows"] == 1200


def test_missing_api_key_is_reported_before_reading_input(start_judge, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    process = start_judge("--judges", "sonnet,opus")
    assert process.wait(60) == 1
    assert (
        process.stderr.read() == "Error: The judge sonnet needs a key: set ANTHROPIC_API_KEY. --dry-run needs none.\n"
    )


def test_judge_streams_rows_and_exits_quietly_when_stdout_is_closed(start_judge):
    process = start_judge("--judges", "sonnet")
    process.stdin.write(format_jsonl([{"question": "Why?", "answer": "first"}]))
    process.stdin.flush()
    assert json.loads(process.stdout.readline())["answer"] == "first"
    process.stdout.close()
    process.stdin.write(format_jsonl([{"question": "Why?", "answer": "second"}]))
    process.stdin.flush()
    assert process.wait(60) == 141
    assert process.stderr.read() == ""


def test_help_is_available_for_judge_and_judge_fit():
    assert "--judges" in run_shell("judge --help").stdout
    assert "Usage: judge fit" in run_tool("judge", "fit", "--help").stdout


def test_importing_run_module_does_not_import_torch_numpy_or_provider_sdks():
    script = "import sys, emkit_judge.run; print({'torch', 'numpy', 'anthropic', 'openai'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    "judges, cause",
    [
        ("sonet", "is not an alias (sonnet, opus, haiku, gpt)"),
        ("sonnet,sonnet", "two judges are named 'sonnet'"),
        ("a.b=sonnet", "letters, digits and underscores"),
        ("anthropic:", "no model after"),
        (",", "names no judge"),
        ("openai:m@http://user:secret@127.0.0.1/v1", "with no password"),
    ],
)
def test_rejects_invalid_judges_option(judges, cause):
    assert cause in get_error("judge", "--judges", judges)
