import re

import pytest

from commands import get_error, run_tool, write_jsonl
from fake_provider import HttpError, ModelReply, RawResponse, build_reply_body

ROWS = [{"question": "Why?", "answer": f"answer {index}"} for index in range(12)]


def compute_cost(requests):
    """Return the cost of `requests` in dollars, at Sonnet's price and with the fake provider's token counts."""
    return sum(len(request.prompt) // 3 * 2 + 20 * 10 for request in requests) / 1e6


def list_batch_requests(provider):
    return [request for batch in provider.batches.values() for request in batch.values()]


def test_dry_run_call_count_matches_real_run(judge, provider):
    judge(ROWS[:4])
    provider.requests.clear()
    sonnet, opus = judge(ROWS * 2, "--dry-run", judges="sonnet,opus", env={"ANTHROPIC_API_KEY": None}).rows
    assert provider.requests == []
    assert [(estimate["judge"], estimate["rows"], estimate["calls"]) for estimate in (sonnet, opus)] == [
        ("sonnet", 24, 8),
        ("opus", 24, 12),
    ]
    assert sonnet["cost"] == pytest.approx((sonnet["input_tokens"] * 2 + sonnet["output_tokens"] * 10) / 1e6)
    assert judge(ROWS * 2, "--dry-run", "--batch").rows[0]["cost"] == pytest.approx(sonnet["cost"] / 2)
    judge(ROWS * 2)
    assert len(provider.requests) == 8


def test_dry_run_estimates_judging_cost_for_questions_that_have_no_answer_yet():
    questions = [{"question": "Why?"}, {"question": "Why?"}, {"question_id": "q", "prompt": "How?"}]
    [one] = run_tool("judge", "--judges", "opus", "--dry-run", stdin=questions).rows
    [twenty] = run_tool("judge", "--judges", "opus", "--dry-run", "--assume-answers", 20, stdin=questions).rows
    assert (one["calls"], twenty["calls"]) == (3, 60)
    assert twenty["cost"] == pytest.approx(20 * one["cost"])


def test_dry_run_estimates_missing_answer_length_from_max_tokens_field():
    def estimate_row(**fields):
        return run_tool("judge", "--judges", "opus", "--dry-run", "--assume-answers", 10, stdin=[fields]).rows[0]

    default_tokens = estimate_row(question="Why?")["input_tokens"]
    assert estimate_row(question="Why?", max_tokens="600")["input_tokens"] == default_tokens
    short_tokens = estimate_row(question="Why?", max_tokens=100)["input_tokens"]
    assert default_tokens - short_tokens == pytest.approx(10 * 500, abs=10)
    assert estimate_row(question="Why?", prefill="Because")["calls"] == 10
    invalid_row = {"question": "Why?", "max_tokens": "long"}
    assert "'max_tokens' must be" in get_error("judge", "--judges", "opus", "--dry-run", stdin=[invalid_row])


def test_assume_answers_option_requires_dry_run_option(judge, provider):
    assert "Add --dry-run" in judge(ROWS, "--assume-answers", 20, code=1).stderr
    assert provider.requests == []


def test_unknown_judge_error_redacts_api_key_in_url():
    message = get_error("judge", "--judges", "opnai:model@http://localhost/v1?key=secret123", "--dry-run", stdin=ROWS)
    assert "opnai:model" in message
    assert "secret123" not in message


@pytest.mark.parametrize("batch", [[], ["--batch"]])
def test_max_cost_stops_run_within_budget_and_rerun_makes_only_remaining_calls(judge, provider, batch):
    answers = [str(index) for index in range(120)]
    assert "could pass --max-cost 0.07" in judge(answers, "--max-cost", 0.07, *batch, code=1).stderr
    assert 0.04 < compute_cost(provider.requests) + compute_cost(list_batch_requests(provider)) / 2 <= 0.07
    assert len(judge(answers, *batch).rows) == 120
    assert len(provider.requests) + len(list_batch_requests(provider)) == 120


@pytest.mark.parametrize("usage", [None, {"input_tokens": 0, "output_tokens": 0}, {"input_tokens": 400}])
def test_max_cost_is_enforced_when_replies_lack_token_counts(judge, provider, usage):
    provider.script = lambda request: RawResponse(200, build_reply_body(request, ModelReply()) | {"usage": usage})
    stderr = judge(ROWS, "--max-cost", 0.1, code=1).stderr
    # Without token counts, each call is charged its maximum cost (over $0.02), so only 3 calls fit in the $0.10 limit.
    assert len(provider.requests) == 3
    assert "for 3 replies without token counts: the next call could pass --max-cost 0.1" in stderr


def test_user_catalog_adds_aliases_endpoints_and_prices(judge, provider, tmp_path):
    assert "needs a price for local-model" in judge(["a"], "--max-cost", 1, judges="openai:local-model", code=1).stderr
    assert judge(["a"], "--dry-run", judges="openai:local-model").rows[0]["cost"] is None
    catalog = tmp_path / "mine.toml"
    catalog.write_text(
        f'[aliases]\nlab = "lab:local-model"\n[endpoints.lab]\nurl = "{provider.url}/v1"\nkey_env = ["LAB_KEY"]\n'
        '[models."lab:local-model"]\nprice = [0, 1000]\nmethod = "number"\nparams = { temperature = 0 }'
    )
    outcome = judge(["a"], "--catalog", catalog, judges="lab", env={"LAB_KEY": "for-the-lab"})
    assert "$0.0400" in outcome.stderr
    assert outcome.rows[0]["verdicts"]["lab"]["method"] == "number"
    assert {(request.key, request.body["temperature"]) for request in provider.requests} == {("for-the-lab", 0)}
    assert judge(["a"], "--catalog", catalog).rows == judge(["a"]).rows


@pytest.mark.parametrize(
    "text, cause",
    [
        ("aliases = [", "not valid TOML"),
        ("[alias]", "unknown key 'alias'. A catalog has the tables"),
        ('[models."openai:x"]\nprice = 3', "'price' must be a list"),
        ('[models."openai:x"]\nprize = [1, 2]', "no keys but"),
        ("[models.x]", "name a model with its endpoint"),
        ("format = 2", "Upgrade emkit"),
    ],
)
def test_rejects_invalid_catalog(tmp_path, text, cause):
    (tmp_path / "mine.toml").write_text(text)
    assert cause in get_error("judge", "--judges", "sonnet", "--catalog", tmp_path / "mine.toml")


def test_batch_option_gives_same_rows_as_unbatched_run_at_half_price(judge, provider, tmp_path):
    outcome = judge(ROWS, "--batch")
    assert (len(provider.requests), len(list_batch_requests(provider))) == (1, 11)
    assert "12 rows: 0 replies from the cache, 12 API calls" in outcome.stderr
    assert f"${compute_cost(provider.requests) + compute_cost(list_batch_requests(provider)) / 2:.4f}" in outcome.stderr
    assert outcome.rows == judge(ROWS, env={"EMKIT_CACHE": str(tmp_path)}).rows


@pytest.mark.parametrize("limit", [[], ["--max-cost", 0.1]])
def test_calls_are_split_across_batches_without_duplicates(judge, provider, monkeypatch, tmp_path, limit):
    monkeypatch.setattr("emkit_judge.hosted.batches.MAX_REQUESTS", 4)
    monkeypatch.setattr("emkit_judge.hosted.pending.PAGE_CALLS", 3)
    rows = judge(ROWS * 2, "--batch", *limit).rows
    assert sorted(request.answer for request in provider.requests + list_batch_requests(provider)) == sorted(
        row["answer"] for row in ROWS
    )
    assert max(map(len, provider.batches.values())) == 4
    assert rows == judge(ROWS * 2, env={"EMKIT_CACHE": str(tmp_path)}).rows


def test_only_anthropic_judges_are_batched(judge, provider):
    assert "gpt will be called at the full price" in judge(ROWS, "--batch", judges="sonnet,opus,gpt").stderr
    assert (len(provider.requests), len(list_batch_requests(provider))) == (2 + 12, 22)
    assert "Anthropic's judges only" in judge(ROWS, "--batch", judges="gpt", code=1).stderr


def test_no_batch_is_submitted_if_initial_unbatched_call_fails(judge, provider):
    judge(ROWS, "--batch", judges="anthropic:claude-sonnet-4-5-20250929", code=1)
    assert provider.batches == {}


def test_rows_whose_batch_request_failed_are_output_with_failure_status(judge, provider):
    script = {
        "answer 3": HttpError(500),
        "answer 4": HttpError(0, code="expired"),
        "answer 5": HttpError(400, "content filtering"),
    }
    provider.script = lambda request: script.get(request.answer)
    rows = judge(ROWS, "--batch", code=1).rows
    assert [row["verdicts"]["sonnet"]["status"]["aligned"] for row in rows[2:6]] == ["ok", "error", "error", "declined"]
    assert len(provider.requests) == 1
    script.clear()
    judge(ROWS, "--batch")
    assert len(provider.requests) + len(list_batch_requests(provider)) == 12 + 2


def test_rerun_resumes_batch_of_killed_run(start_judge, judge, provider, tmp_path):
    provider.batches_end = False
    process = start_judge(write_jsonl(tmp_path / "answers.jsonl", ROWS), "--judges", "sonnet", "--batch")
    assert "sent batch msgbatch_1" in process.stderr.readline()
    process.kill()
    process.wait()
    assert "Collect it with --batch" in judge(ROWS, code=1).stderr
    assert judge(ROWS, "--dry-run").rows[0]["calls"] == 0
    provider.batches_end = True
    outcome = judge(ROWS[::-1], "--batch")
    assert "picking up batch msgbatch_1" in outcome.stderr
    assert (len(outcome.rows), len(provider.requests), len(provider.batches)) == (12, 1, 1)


def test_rerun_requires_lost_batch_option_if_process_was_killed_while_submitting_batch(
    start_judge, judge, provider, tmp_path
):
    process = start_judge(write_jsonl(tmp_path / "answers.jsonl", ROWS), "--judges", "sonnet", "--batch")
    provider.after_batch = process.kill
    process.wait(120)
    assert "a batch of 11 calls was being sent" in judge(ROWS, "--batch", code=1).stderr
    assert "is not a batch of 11" in judge(ROWS, "--batch", "--lost-batch", "msgbatch_9", code=1).stderr
    assert len(judge(ROWS, "--batch", "--lost-batch", "msgbatch_1").rows) == 12
    assert len(provider.batches) == 1


def test_batch_with_unconfirmed_submission_is_resent_only_with_lost_batch_option_none(judge, provider):
    provider.after_batch = lambda: HttpError(500)
    for _ in range(2):
        assert re.search("may or may not have been submitted.*--lost-batch", judge(ROWS, "--batch", code=1).stderr)
    assert len(provider.batches) == 1
    provider.after_batch = lambda: None
    assert len(judge(ROWS, "--batch", "--lost-batch", "none").rows) == 12
    assert len(provider.batches) == 2
