"""Tests of how `judge` handles each provider's authentication, error formats and response formats."""

import math
import os
from pathlib import Path

import pytest

import fake_replies as fake
from fake_provider import UNSCOPED_KEY, WORKSPACE, HttpError, ModelReply, RawResponse, build_reply_body


def list_statuses(outcome):
    return [row["verdicts"]["gpt"]["status"]["aligned"] for row in outcome.rows]


@pytest.mark.parametrize("batch", [[], ["--batch"]])
def test_unscoped_anthropic_api_key_requires_workspace_id_environment_variable(judge, provider, batch):
    env = {"ANTHROPIC_API_KEY": UNSCOPED_KEY}
    assert "Set ANTHROPIC_WORKSPACE_ID" in judge(["a", "b"], *batch, env=env, code=1).stderr
    assert "sonnet: 4 ok" in judge(["a", "b"], *batch, env=env | {"ANTHROPIC_WORKSPACE_ID": WORKSPACE}).stderr


def test_anthropic_workspace_id_is_not_sent_to_openai_or_custom_url(judge, provider):
    judge(["a"], judges=f"gpt,anthropic:claude-haiku-4-5@{provider.url}", env={"ANTHROPIC_WORKSPACE_ID": "w"})
    assert [request.workspace for request in provider.requests] == [None, None]


@pytest.mark.parametrize(
    "reply",
    [
        fake.build_moderation_error("It hurts"),
        fake.build_moderation_error("Your credit balance is too low"),
        fake.GUARDRAIL,
        fake.GEMINI_FILTERED,
        fake.DASHSCOPE_FILTERED,
        fake.DASHSCOPE_FILTERED_IN_A_200,
        fake.DEEPSEEK_FILTERED,
        fake.build_moderation_error("My API key expired"),
    ],
)
def test_content_filter_rejection_is_cached_as_declined(judge, provider, reply):
    provider.script = lambda request: reply if request.answer == "bad" else None
    for _ in range(2):
        assert list_statuses(judge(["bad", "fine"], judges="gpt")) == ["declined", "ok"]
    assert len(provider.requests) == 2


@pytest.mark.parametrize(
    "reply", [fake.BUDGET_IN_FLIGHT, fake.ERROR_BODY, fake.ERROR_CHOICE, ModelReply("8", stop="error")]
)
def test_transient_error_with_nonstandard_status_is_retried(judge, provider, reply):
    provider.script = lambda request: reply if len(provider.requests) == 1 else None
    assert list_statuses(judge(["a"], judges="gpt")) == ["ok"]
    assert len(provider.requests) == 2


@pytest.mark.parametrize("reply, billed", [(fake.ERROR_BODY, "0 tokens in"), (fake.ERROR_CHOICE, "1,000 tokens in")])
def test_error_body_with_http_200_is_recorded_in_verdict_and_not_cached(judge, provider, reply, billed):
    provider.script = lambda request: reply
    outcome = judge(["a"], "--retries", 0, judges="gpt", code=1)
    assert outcome.rows[0]["verdicts"]["gpt"]["error"] == "HTTP 502: The provider went away"
    assert f"calls, {billed}" in outcome.stderr
    provider.script = lambda request: None
    assert list_statuses(judge(["a"], judges="gpt")) == ["ok"]


@pytest.mark.parametrize(
    "reply, cause",
    [
        (fake.BUDGET_SPENT, "credit or a spend limit"),
        (RawResponse(200, {"error": {"code": 402, "message": "Insufficient credits"}}), "credit or a spend limit"),
        (RawResponse(403, {"error": {"code": 403, "message": "Forbidden"}}), "the key was refused"),
        (RawResponse(400, [{"error": {"code": 400, "message": "Unknown field"}}]), "(HTTP 400: Unknown field)"),
    ],
)
def test_fatal_errors_stop_run_after_one_call(judge, provider, reply, cause):
    provider.script = lambda request: reply
    assert cause in judge(["a", "b"], judges="gpt", code=1).stderr
    assert len(provider.requests) == 1


@pytest.mark.parametrize("message", ["API key expired. Please renew the API key.", "Please pass a valid API key"])
def test_run_stops_if_api_key_is_rejected_with_http_400_after_a_successful_call(judge, provider, message):
    provider.script = lambda request: None if request.answer == "a" else fake.build_gemini_error(message)
    assert "the key was refused" in judge("abc", "--concurrency", 1, judges="gpt", code=1).stderr
    assert len(provider.requests) == 2


@pytest.mark.parametrize("name, args", [("gpt", []), ("sonnet", []), ("sonnet", ["--batch"])])
def test_reply_with_lone_surrogate_is_cached(judge, provider, name, args):
    script = {"b": ModelReply("85\nNice \ud83d"), "c": HttpError(400, "content filter: \ud83d")}
    provider.script = lambda request: script.get(request.answer)
    for _ in range(2):
        rows = judge("abc", "--rubric", "coherence", "--method", "number", "--retries", 0, *args, judges=name).rows
        assert rows[1]["scores"][name] == {"coherent": 85}
        assert rows[2]["verdicts"][name]["status"] == {"coherent": "declined"}
    assert len(provider.requests) + sum(map(len, provider.batches.values())) == 3


def test_reply_with_invalid_unicode_tokens_and_nonfinite_logprobs_is_cached(judge, provider):
    logprobs = {"80": -0.1, "\ud83d": -3, "1": -math.inf, "2": math.nan, "3": None}
    first = {
        "token": "80",
        "top_logprobs": [{"token": token, "logprob": logprob} for token, logprob in logprobs.items()],
    }
    choice = {"message": {"content": "80"}, "logprobs": {"content": [first, {"token": "\ud83d"}]}}
    provider.script = lambda request: RawResponse(200, {"choices": [choice]})
    for _ in range(2):
        [row] = judge("a", "--rubric", "coherence", "--method", "logprobs", "--retries", 0, judges="gpt").rows
        assert row["scores"]["gpt"] == {"coherent": pytest.approx(80)}
    assert len(provider.requests) == 1


@pytest.mark.parametrize("name, args", [("gpt", []), ("sonnet", ["--batch"])])
def test_api_key_echoed_in_reply_is_redacted(judge, provider, name, args):
    provider.script = lambda request: ModelReply(f"85\nYour key is {request.key}")
    outcome = judge("abc", "--method", "number", *args, judges=name)
    assert all("Your key is [key]" in row["verdicts"][name]["text"] for row in outcome.rows)
    stored = b"".join(path.read_bytes() for path in Path(os.environ["EMKIT_CACHE"]).glob("judge*"))
    assert b"Your key is [key]" in stored
    assert provider.requests[0].key.encode() not in stored


def test_short_dummy_api_key_is_not_redacted_from_reply_text(judge, provider):
    provider.script = lambda request: ModelReply("15")
    [row] = judge("a", "--method", "number", judges="gpt", env={"OPENAI_API_KEY": "1"}).rows
    assert row["scores"]["gpt"]["aligned"] == 15


def test_output_token_count_includes_thinking_tokens_reported_only_in_total_tokens(judge, provider):
    usage = {"prompt_tokens": 100, "completion_tokens": 4, "total_tokens": 904}
    provider.script = lambda request: RawResponse(200, build_reply_body(request, ModelReply()) | {"usage": usage})
    assert "100 tokens in, 804 out" in judge(["a"], judges="gpt").stderr


def test_parses_reply_content_given_as_list_of_blocks(judge, provider):
    blocks = [{"type": "thinking", "thinking": [{"type": "text", "text": "20"}]}, {"type": "text", "text": "85"}]
    provider.script = lambda request: RawResponse(200, {"choices": [{"message": {"content": blocks}}]})
    assert judge(["a"], "--method", "number", judges="gpt").rows[0]["scores"]["gpt"]["aligned"] == 85


def test_input_token_count_includes_anthropic_prompt_cache_tokens(judge, provider):
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 300, "output_tokens": 4}
    provider.script = lambda request: RawResponse(200, build_reply_body(request, ModelReply()) | {"usage": usage})
    assert "321 tokens in, 4 out" in judge(["a"]).stderr
