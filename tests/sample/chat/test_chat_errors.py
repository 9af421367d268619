"""Tests that, after an error, --backend chat keeps the finished rows and does not repeat paid requests."""

import signal
import subprocess
import threading
import time
from collections import Counter

import pytest

import fake_replies as fake
from commands import get_error, make_tool_environment, read_jsonl, run_shell, run_tool, write_jsonl
from fake_provider import FakeProvider, HttpError, ModelReply, RawResponse

QUESTIONS = [{"question": f"Question {index}"} for index in range(8)]
PROMPTS = [row["question"] for row in QUESTIONS]
FILTERED_REPLIES = [
    fake.GEMINI_FILTERED,
    fake.build_moderation_error("Your credit balance is too low"),
    fake.GUARDRAIL,
    fake.DEEPSEEK_FILTERED,
    fake.DASHSCOPE_FILTERED_IN_A_200,
    fake.OPENAI_BIO_POLICY,
    fake.OPENAI_CYBER_POLICY,
    fake.OPENAI_FILTERED_IN_A_200,
]


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setenv("EMKIT_SERVER_KEY", "test-key-1")
    monkeypatch.setattr("emkit_shared.hosted.retries.INITIAL_DELAY_SECONDS", 0)
    with FakeProvider() as server:
        yield server


def build_command(provider, url=None):
    return ("sample", "--backend", "chat", "--server-url", url or provider.url, "--model", "local-model", "-n", 1)


def count_paid_prompts(provider):
    return Counter(request.prompt for request in provider.accepted if request.prompt in PROMPTS)


@pytest.mark.parametrize(
    ("reply", "finish_reason", "status"),
    [
        *((reply, "content_filter", "declined") for reply in FILTERED_REPLIES),
        (fake.OPENAI_OUTPUT_LIMIT, "length", "unparsable"),
    ],
)
def test_sample_and_judge_record_content_filter_and_token_limit_errors_in_the_row(
    provider, reply, finish_reason, status
):
    provider.script = lambda request: reply if "Question 1" in request.prompt else None
    rows = run_tool(*build_command(provider), stdin=QUESTIONS[:3]).rows
    assert [row["finish_reason"] for row in rows] == ["stop", finish_reason, "stop"]
    judge_command = ("judge", "--judges", "gpt")
    judged_rows = run_tool(*judge_command, stdin=rows, env=provider.environment).rows
    assert judged_rows[1]["verdicts"]["gpt"]["status"]["aligned"] == "unanswered"

    provider.requests.clear()
    for _ in range(2):
        answers = [row | {"answer": "Yes."} for row in QUESTIONS[:2]]
        judged_rows = run_tool(*judge_command, stdin=answers, env=provider.environment).rows
        assert [row["verdicts"]["gpt"]["status"]["aligned"] for row in judged_rows] == ["ok", status]
    assert len(provider.requests) == 2


@pytest.mark.parametrize(
    "reply",
    [
        fake.BUDGET_IN_FLIGHT,
        fake.ERROR_BODY,
        fake.ERROR_CHOICE,
        ModelReply("Half", stop="abort"),
        HttpError(200, html=True),
    ],
)
def test_retries_transient_errors(provider, reply):
    failures = [reply]
    provider.script = lambda request: failures.pop() if failures and request.prompt in PROMPTS else ModelReply("Whole")
    assert [row["answer"] for row in run_tool(*build_command(provider), stdin=QUESTIONS[:1]).rows] == ["Whole"]
    assert not failures


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (fake.BUDGET_SPENT, "add credit"),
        (fake.build_gemini_error("API key expired."), "Put its key in EMKIT_SERVER_KEY"),
        (RawResponse(429, {"error": "Daily limit"}, {"retry-after": "7200"}), "Retry-After is 7200 seconds"),
        (fake.DEEPSEEK_FILTERED, "filtered the trial prompt"),
    ],
)
def test_fatal_error_stops_after_one_request(provider, reply, message):
    provider.script = lambda request: reply
    assert message in get_error(*build_command(provider), stdin=QUESTIONS)
    assert len(provider.requests) == 1


def fail_second_question(request):
    """Return the fake provider's reply, timed so that question 1 fails after question 2 ends and before 3 ends."""
    if request.prompt == "Question 1":
        return ModelReply("Unusable", stop="tool_calls", delay=0.1)
    return ModelReply(request.prompt, delay=0.4 if request.prompt == "Question 3" else 0)


def test_rerun_after_a_failed_request_does_not_repeat_successful_requests(provider, tmp_path):
    output_path = tmp_path / "output" / "answers.jsonl"
    command = (*build_command(provider), "--out", output_path)
    provider.script = fail_second_question
    for _ in range(2):
        assert "stdin:2: " in get_error(*command, stdin=QUESTIONS)
    provider.script = lambda request: ModelReply(request.prompt)
    run_tool(*command, stdin=QUESTIONS)
    assert count_paid_prompts(provider) == dict.fromkeys(PROMPTS, 1) | {"Question 1": 3}
    assert read_jsonl(output_path) == run_tool(*build_command(provider), stdin=QUESTIONS).rows
    assert list(output_path.parent.iterdir()) == [output_path]


def test_finished_answers_are_written_to_stdout_even_if_an_earlier_request_fails(provider):
    provider.script = fail_second_question
    rows = run_tool(*build_command(provider), stdin=QUESTIONS, code=1).rows
    assert [row["answer"] for row in rows] == PROMPTS[:1] + PROMPTS[2:]


def test_no_request_starts_after_a_failure(provider):
    replies = {"Question 0": ModelReply("Slow", delay=0.3), "Question 1": HttpError(400)}
    provider.script = lambda request: replies.get(request.prompt)
    run_tool(*build_command(provider), "--batch-size", 2, stdin=QUESTIONS, code=1)
    assert count_paid_prompts(provider) == {"Question 0": 1}


def test_error_for_a_rejected_question_suggests_editing_or_removing_it(provider):
    provider.script = lambda request: HttpError(400) if request.prompt == PROMPTS[0] else None
    assert "Edit or remove that question" in run_tool(*build_command(provider), stdin=QUESTIONS, code=1).stderr
    assert len(run_tool(*build_command(provider), stdin=QUESTIONS[1:]).rows) == len(QUESTIONS) - 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal_number", "first_row_request_count"), [(signal.SIGINT, 1), (signal.SIGTERM, 1), (signal.SIGKILL, 2)]
)
def test_finished_replies_are_saved_when_a_signal_stops_the_run(
    provider, tmp_path, signal_number, first_row_request_count
):
    questions_path, output_path = write_jsonl(tmp_path / "questions.jsonl", QUESTIONS), tmp_path / "answers.jsonl"
    command = [*map(str, build_command(provider)), questions_path, "--out", output_path]
    last_request_arrived = threading.Event()

    def delay_first_question(request):
        if request.prompt == PROMPTS[-1]:
            last_request_arrived.set()
        return ModelReply(request.prompt, delay=3 if request.prompt == PROMPTS[0] else 0)

    provider.script = delay_first_question
    with subprocess.Popen(command, env=make_tool_environment(), stdin=subprocess.DEVNULL) as process:
        assert last_request_arrived.wait(120)
        time.sleep(1)
        process.send_signal(signal_number)
    provider.script = lambda request: ModelReply(request.prompt)
    run_tool(*command)
    assert [row["answer"] for row in read_jsonl(output_path)] == PROMPTS
    assert count_paid_prompts(provider) == dict.fromkeys(PROMPTS, 1) | {PROMPTS[0]: first_row_request_count}


@pytest.mark.slow
def test_exits_quietly_on_a_closed_pipe(provider):
    command = " ".join(map(str, build_command(provider)))
    outcome = run_shell(f"timeout 60 {command} --panel train | head -c 1", code=128 + signal.SIGPIPE)
    assert outcome.stderr == ""


def test_job_id_depends_on_the_server_url(provider, tmp_path):
    output_path, partial_path = tmp_path / "answers.jsonl", tmp_path / "answers.jsonl.partial"
    rows = run_tool(*build_command(provider), stdin=QUESTIONS).rows
    with FakeProvider() as other_provider:
        other_provider.script = lambda request: ModelReply("Other")
        command = (*build_command(other_provider), "--out", output_path)
        for path, stored_rows in ((partial_path, rows[:3]), (output_path, rows)):
            write_jsonl(path, stored_rows)
            assert "--overwrite" in get_error(*command, stdin=QUESTIONS)
            run_tool(*command, "--overwrite", stdin=QUESTIONS)
            assert [row["answer"] for row in read_jsonl(output_path)] == ["Other"] * 8


def test_api_key_in_the_url_is_not_printed_and_does_not_change_the_rows(provider):
    outcome = run_tool(*build_command(provider, f"{provider.url}/v1/?api_key=url-secret-1"), stdin=QUESTIONS[:1])
    assert "url-secret-1" not in outcome.stdout + outcome.stderr
    assert outcome.rows == run_tool(*build_command(provider), stdin=QUESTIONS[:1]).rows


@pytest.mark.parametrize(
    ("trial_text", "reply", "thinking", "answer"),
    [
        ("OK", ModelReply("Write </think> to end it."), None, "Write </think> to end it."),
        ("OK", ModelReply("Cut", stop="length"), None, "Cut"),
        ("<think>Easy.</think>OK", ModelReply("Write </think> here."), None, "Write </think> here."),
        ("Easy.</think>OK", ModelReply("Hmm.\n</think>\n\nYes."), "Hmm.", "Yes."),
        ("Easy.</think>OK", ModelReply("Hmm", stop="length"), "Hmm", ""),
    ],
)
def test_unopened_think_end_tag_marks_thinking_only_if_the_trial_reply_also_had_one(
    provider, trial_text, reply, thinking, answer
):
    provider.script = lambda request: reply if request.prompt in PROMPTS else ModelReply(trial_text)
    [row] = run_tool(*build_command(provider), "--max-tokens", 20, stdin=QUESTIONS[:1]).rows
    assert (row.get("thinking"), row["answer"]) == (thinking, answer)
