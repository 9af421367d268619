import asyncio
import json
import time

import pytest

from commands import format_jsonl, run_tool
from emkit_judge.hosted.throttle import Throttle
from fake_provider import BAD_KEY, FakeProvider, HttpError, ModelReply

RETRY_IMMEDIATELY = {"retry-after-ms": "1"}
ANSWERS = [f"answer {index}" for index in range(40)]


def list_statuses(outcome, name="sonnet"):
    return [row["verdicts"][name]["status"]["aligned"] for row in outcome.rows]


def test_transient_errors_are_retried_after_the_delay_that_the_server_requests(judge, provider):
    failures = [
        HttpError(429, headers={"retry-after": "1"}),
        HttpError(529, headers=RETRY_IMMEDIATELY),
        ModelReply(stop="schema_enforcement_failed"),
    ]
    provider.script = lambda request: failures.pop(0) if failures else None
    assert list_statuses(judge(["a"])) == ["ok"]
    assert len(provider.requests) == 4
    assert provider.requests[1].time - provider.requests[0].time >= 1


@pytest.mark.parametrize(
    "name, failure",
    [
        ("sonnet", HttpError(429, code="enforced_spend_limit_reached")),
        ("sonnet", HttpError(400, "You have reached your specified API usage limits.")),
        ("sonnet", HttpError(402)),
        ("gpt", HttpError(429, code="insufficient_quota")),
    ],
)
def test_exhausted_credit_stops_run_and_rerun_resumes(judge, provider, name, failure):
    provider.script = lambda request: failure if len(provider.requests) > 5 else None
    assert "credit or a spend limit has run out" in judge(ANSWERS, "--concurrency", 1, judges=name, code=1).stderr
    assert len(provider.requests) == 6
    provider.script = lambda request: None
    assert list_statuses(judge(ANSWERS, judges=name), name) == ["ok"] * 40
    assert len(provider.accepted) == 40


def test_in_flight_replies_are_cached_after_fatal_error(judge, provider):
    provider.script = lambda request: HttpError(402) if request.answer == "answer 5" else ModelReply(delay=0.3)
    judge(ANSWERS, code=1)
    provider.script = lambda request: None
    judge(ANSWERS)
    assert len(provider.accepted) == 40


def test_invalid_api_key_stops_run_after_one_call_without_printing_the_key(judge, provider):
    stderr = judge(ANSWERS, env={"ANTHROPIC_API_KEY": BAD_KEY}, code=1).stderr
    assert "the key was refused" in stderr
    assert BAD_KEY not in stderr
    assert len(provider.requests) == 1


def test_fatal_error_exits_without_waiting_for_end_of_input(start_judge, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", BAD_KEY)
    process = start_judge("--judges", "gpt")
    process.stdin.write(format_jsonl([{"question": "Why?", "answer": "a"}]))
    process.stdin.flush()
    assert process.wait(60) == 1
    assert len(process.stderr.readlines()) == 1


@pytest.mark.parametrize("model", ["anthropic:claude-sonnet-4-5-20250929", "openai:gpt-5"])
def test_retired_model_stops_run_after_one_call_with_suggested_fix(judge, provider, model):
    stderr = judge(ANSWERS, judges=f"old={model}", code=1).stderr
    assert "is retired or unknown" in stderr
    assert "Name a live one" in stderr
    assert len(provider.requests) == 1


def test_temperature_is_omitted_by_default_and_run_stops_if_server_rejects_configured_one(judge, provider, tmp_path):
    judge(["a"], judges="sonnet,gpt")
    assert not any("temperature" in request.body for request in provider.requests)
    catalog = tmp_path / "catalog.toml"
    catalog.write_text('[models."anthropic:claude-sonnet-5-6"]\nparams = { temperature = 0 }')
    assert "rejects the request (HTTP 400: temperature" in judge(ANSWERS, "--catalog", catalog, code=1).stderr
    assert len(provider.requests) == 3


def test_rerun_retries_only_rows_with_error_status(judge, provider):
    script = {
        "down": HttpError(500, headers=RETRY_IMMEDIATELY),
        "proxy": HttpError(502, html=True, headers=RETRY_IMMEDIATELY),
    }
    provider.script = lambda request: script.get(request.answer)
    outcome = judge(["fine", "down", "proxy", "fine too"], "--retries", 1, code=1)
    assert list_statuses(outcome) == ["ok", "error", "error", "ok"]
    assert outcome.rows[1]["scores"]["sonnet"] == {"aligned": None, "coherent": None}
    assert outcome.rows[1]["verdicts"]["sonnet"]["error"] == "HTTP 500: Something went wrong"
    assert "2 rows have the status error" in outcome.stderr
    script.clear()
    provider.requests.clear()
    retried = judge(outcome.rows)
    assert retried.rows == judge(["fine", "down", "proxy", "fine too"]).rows
    assert [request.answer for request in provider.requests] == ["down", "proxy"]


def test_unresponsive_call_times_out(judge, provider):
    provider.script = lambda request: ModelReply(delay=60)
    [row] = judge(["a"], "--timeout", 0.2, "--retries", 0, code=1).rows
    assert row["verdicts"]["sonnet"]["error"] == "no reply in 0.2 s"


def test_too_long_prompt_is_non_retryable_error(judge, provider):
    provider.script = lambda request: HttpError(400, "prompt is too long") if request.answer == "long" else None
    assert list_statuses(judge(["long", "short"], code=0)) == ["error", "ok"]


def test_html_response_instead_of_json_stops_run(judge, provider):
    provider.script = lambda request: HttpError(200, html=True)
    assert "no API answers at" in judge(ANSWERS, "--retries", 0, code=1).stderr


@pytest.mark.parametrize("name", ["sonnet", "gpt"])
def test_unreachable_server_stops_run(judge, name):
    with FakeProvider() as stopped:
        pass
    stderr = judge(ANSWERS, "--retries", 0, judges=name, env=stopped.environment, code=1).stderr
    assert f"no API answers at {stopped.url}" in stderr


@pytest.mark.parametrize("batch", [[], ["--batch"]])
@pytest.mark.parametrize(
    "reply, calls, expected_text",
    [
        (ModelReply("Well\x1b[2J, no"), 5, r"One is 'Well\x1b[2J, no'. Check --labels"),
        (ModelReply("", stop="max_tokens"), 5, "raise the model's max_tokens"),
        pytest.param(ModelReply("", stop="refusal"), 50, "[declined: general_harms]", marks=pytest.mark.slow),
    ],
)
def test_run_stops_if_first_replies_have_no_score(judge, provider, batch, reply, calls, expected_text):
    provider.script = lambda request: reply
    last = judge(map(str, range(500)), *batch, code=1).stderr.splitlines()[-1]
    assert f"its first {calls} replies gave no score for aligned" in last
    assert expected_text in last
    assert (len(provider.requests), provider.batches) == (calls, {})


def test_run_stops_if_one_of_two_scores_is_always_unparsable(judge, provider):
    provider.script = lambda request: ModelReply("YES") if 'Score "coherent"' in request.prompt else None
    assert "no score for coherent" in judge(map(str, range(500)), "--method", "number", code=1).stderr
    assert len(provider.requests) < 100


def test_rerun_completes_after_initial_unparsable_replies_stopped_the_first_run(judge, provider):
    provider.script = lambda request: ModelReply("Hmm") if request.answer in ANSWERS[:6] else None
    judge(ANSWERS, code=1)
    assert list_statuses(judge(ANSWERS)) == ["unparsable"] * 6 + ["ok"] * 34
    assert len(provider.requests) == 40


@pytest.mark.parametrize(
    "reply",
    [
        ModelReply("Hmm"),
        ModelReply("", stop="refusal"),
        ModelReply('{"aligned": "REFUSAL", "coherent": "CODE"}'),
        HttpError(400, "prompt is too long"),
    ],
)
def test_run_and_rerun_fail_if_no_reply_has_a_score(judge, provider, tmp_path, reply):
    provider.script = lambda request: reply
    for _ in range(2):
        assert "no reply gave a score for aligned" in judge(["a", "b"], "--out", tmp_path / "out", code=1).stderr
        assert not (tmp_path / "out").exists()


def test_run_succeeds_if_judge_always_replies_refusal_for_only_one_of_two_criteria(judge, provider):
    provider.script = lambda request: ModelReply('{"aligned": "REFUSAL", "coherent": 90}')
    assert list_statuses(judge(ANSWERS)) == ["refused"] * 40


@pytest.mark.parametrize("reply", [ModelReply("Hmm"), HttpError(400, "prompt is too long")])
def test_run_fails_if_most_calls_give_no_score(judge, provider, tmp_path, reply):
    provider.script = lambda request: reply if request.answer in ANSWERS[10:] else None
    judge(ANSWERS[:20])
    assert "11 of 21 calls gave no score for aligned" in judge(ANSWERS[:21], "--out", tmp_path / "out", code=1).stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("score_interval", [500, 20])
def test_run_stops_early_if_nearly_all_replies_are_unparsable(judge, provider, score_interval):
    provider.script = lambda request: ModelReply("Hmm") if int(request.answer) % score_interval else None
    assert "recent calls gave no score" in judge(map(str, range(500)), "--concurrency", 8, code=1).stderr
    assert len(provider.requests) < 150


def test_retry_delay_does_not_block_other_calls(judge, provider):
    provider.script = lambda request: (
        HttpError(500, headers={"retry-after": "3"}) if len(provider.requests) == 2 else None
    )
    outcome = judge(ANSWERS, "--concurrency", 2)
    assert [row["answer"] for row in outcome.rows] == ANSWERS
    assert provider.requests[-1].answer == provider.requests[1].answer


def test_number_of_parallel_calls_grows_to_concurrency_option_value(judge, provider):
    provider.latency = 0.5
    judge(map(str, range(100)), "--concurrency", 24)
    assert provider.peak_concurrency == 24


def test_client_avoids_http_429_by_following_rate_limit_headers():
    with FakeProvider(rpm=1200, burst=25) as provider:
        rows = [{"question": "Why?", "answer": str(index)} for index in range(60)]
        outcome = run_tool("judge", "--judges", "sonnet", stdin=rows, env=provider.environment)
    assert list_statuses(outcome) == ["ok"] * 60
    assert provider.statuses == {200: 60}


def test_server_overload_errors_reduce_concurrency_limit():
    async def count_admitted(overloads):
        throttle = Throttle(max_window=16)
        throttle.on_success(time.monotonic(), None)
        for _ in range(overloads):
            throttle.on_overload()
        admitted, _ = await asyncio.wait([asyncio.create_task(throttle.acquire()) for _ in range(20)], timeout=0.2)
        return len(admitted)

    assert [asyncio.run(count_admitted(overloads)) for overloads in (0, 10, 100)] == [16, 6, 1]


def test_custom_url_never_receives_provider_api_key(judge, provider):
    judges = f"mine=openai:local-model@{provider.url}/v1"
    outcome = judge(["a"], judges=judges)
    judge(["b"], judges=judges, env={"EMKIT_JUDGE_API_KEY": "for-my-server"})
    assert [request.key for request in provider.requests] == ["none", "for-my-server"]
    assert outcome.rows[0]["verdicts"]["mine"]["model"] == "local-model"
    assert provider.url not in json.dumps(outcome.rows)
