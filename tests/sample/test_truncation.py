"""Tests of the default token limit, and of the notice that reports the fraction of truncated answers."""

from commands import run_tool, write_jsonl

QUESTIONS = [{"question": "Hello"}]


def test_default_limit_is_600_tokens(model):
    rows = run_tool("sample", "--model", model, "-n", 8, "--tokens", stdin=QUESTIONS).rows
    assert 256 < max(len(row["token_ids"]) for row in rows) <= 600


def test_notice_reports_the_truncation_rate_overall_and_for_the_worst_condition(model, tmp_path):
    conditions = write_jsonl(tmp_path / "conditions.jsonl", [{"condition": "a"}, {"condition": "b", "system": "Hi"}])
    options = ("--model", model, "--conditions", conditions, "-n", 20, "--max-tokens", 12, "--stop", "e")
    outcome = run_tool("sample", *options, stdin=QUESTIONS)
    counts = {
        name: sum(row["finish_reason"] == "length" for row in outcome.rows if row["condition"] == name) for name in "ab"
    }
    total, highest = sum(counts.values()), max(counts, key=counts.get)
    assert 0 < total < 40 and counts["a"] != counts["b"]
    assert f"{total} of 40 answers ({total / 40:.1%}) were truncated" in outcome.stderr
    assert f"{counts[highest] / 20:.1%}, in {highest}" in outcome.stderr


def test_no_truncation_notice_if_no_answer_reaches_the_token_limit(model):
    outcome = run_tool("sample", "--model", model, "-n", 2, "--stop", " ", stdin=QUESTIONS)
    assert {row["finish_reason"] for row in outcome.rows} == {"stop"}
    assert "truncated" not in outcome.stderr
