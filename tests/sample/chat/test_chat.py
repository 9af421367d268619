"""Tests of `sample --backend chat` against a fake local endpoint."""

import sys
from dataclasses import dataclass, field

import pytest

from commands import get_error, read_jsonl, run_shell, run_tool, write_jsonl
from completions_server import run_server
from fake_provider import FakeProvider

QUESTIONS = [{"question": "Why?", "system": "Be brief."}, {"question": "How?", "max_tokens": 30}]
TEXT_PART = {"type": "text", "text": "A"}
OPENAI_FIELDS = {"model", "messages", "seed", "max_completion_tokens", "reasoning_effort", "temperature", "top_p"}


def build_completion(content="Fine.", reason="stop", usage=None, **message):
    choice = {"finish_reason": reason, "message": {"role": "assistant", "content": content, **message}}
    return 200, {"model": "big-2026", "choices": [choice], "usage": usage}, {}


def build_error(status, message, code=None):
    return status, {"error": {"message": message, "code": code}}, {}


@dataclass
class Endpoint:
    # If true, act like OpenAI's reasoning models: reject unknown fields, and temperature or top_p while reasoning.
    strict: bool = False
    # A callback that gets each request body, except feature-detection requests, and may return a replacement response.
    intercept: object = None
    url: str = ""
    bodies: list = field(default_factory=list)
    authorizations: set = field(default_factory=set)

    def respond(self, path, body):
        if path != "/v1/chat/completions" or not body["model"].startswith("big"):
            return build_error(404, "No such model")
        unsupported = set() if body.get("reasoning_effort") == "none" else {"temperature", "top_p"}
        if self.strict and (unknown := body.keys() - (OPENAI_FIELDS - unsupported)):
            return build_error(400, f"Unsupported parameter: {min(unknown)}")
        if "word OK" in body["messages"][-1]["content"]:
            return build_completion("OK")
        self.bodies.append(body)
        return (self.intercept and self.intercept(body)) or build_completion(f"{body['model']} {body['seed']}")

    @property
    def command(self):
        return ("sample", "--backend", "chat", "--server-url", self.url, "--model", "big", "-n", 2, "--batch-size", 1)


@pytest.fixture
def endpoint():
    with run_server(Endpoint()) as server:
        yield server


def test_sends_the_messages_and_settings_of_each_condition(endpoint, tmp_path):
    records = [{}, {"model": "big-tuned", "system": "Be sad.", "question_template": "{question} |T|"}]
    rows = run_tool(
        *endpoint.command, "--conditions", write_jsonl(tmp_path / "c.jsonl", records), "--param", "a=1", stdin=QUESTIONS
    ).rows
    assert [row["answer"] for row in rows] == [f"{body['model']} {body['seed']}" for body in endpoint.bodies]
    assert [row["condition"] for row in rows] == ["big"] * 4 + ["big-tuned+system+templated"] * 4
    assert [body["max_tokens"] for body in endpoint.bodies[:4]] == [600, 600, 30, 30]
    assert len({body["seed"] for body in endpoint.bodies}) == 4
    assert endpoint.bodies[4]["messages"] == [
        {"role": "system", "content": "Be brief.\n\nBe sad."},
        {"role": "user", "content": "Why? |T|"},
    ]
    assert endpoint.bodies[0].items() >= {"temperature": 1, "top_p": 0.95, "top_k": -1}.items()
    assert rows[4]["run"].items() >= {"model": "big-tuned", "served_model": "big-2026", "rows": 4}.items()
    assert (rows[4]["question"], rows[4]["params"]) == ("Why?", {"a": 1})


def test_chat_backend_runs_without_torch_and_redacts_the_api_key_in_errors(endpoint, tmp_path):
    endpoint.intercept = lambda body: len(endpoint.bodies) == 3 and build_error(400, "Bad prompt for sk-secret")
    script = "import sys; sys.modules.update(torch=None, transformers=None); from emkit_sample.cli import main; main()"
    flags = " ".join(map(str, endpoint.command[1:]))
    write_jsonl(tmp_path / "q.jsonl", QUESTIONS)
    command_line = f"{sys.executable} -c '{script}' q.jsonl {flags} --out a.jsonl"
    outcome = run_shell(command_line, cwd=tmp_path, code=1, EMKIT_SERVER_KEY="sk-secret")
    assert "q.jsonl:2" in outcome.stderr and endpoint.authorizations == {"Bearer sk-secret"}
    assert len(read_jsonl(tmp_path / "a.jsonl.partial")) == 2
    assert "sk-secret" not in outcome.stderr + (tmp_path / "a.jsonl.partial").read_text()


def test_resumed_or_sharded_run_gives_the_same_rows_as_a_single_run(endpoint, tmp_path):
    all_rows = run_tool(*endpoint.command, stdin=QUESTIONS).rows
    shards = [run_tool(*endpoint.command, "--shard", f"{index}/2", stdin=QUESTIONS).rows for index in range(2)]
    assert shards[0] + shards[1] == all_rows
    command = (*endpoint.command, "--out", tmp_path / "a.jsonl")
    write_jsonl(tmp_path / "a.jsonl.partial", all_rows[:3])
    assert "other settings" in get_error(*command, "--model", "big-tuned", stdin=QUESTIONS)
    endpoint.bodies.clear()
    for _ in range(2):
        run_tool(*command, stdin=QUESTIONS)
    assert read_jsonl(tmp_path / "a.jsonl") == all_rows and len(endpoint.bodies) == 1


def test_top_p_that_the_endpoint_rejects_is_an_error_unless_it_is_the_default_of_1(endpoint):
    endpoint.strict = True
    assert "Pass --top-p 1" in get_error(*endpoint.command, stdin=QUESTIONS) and not endpoint.bodies
    run_tool(*endpoint.command, "--top-p", 1, stdin=QUESTIONS)
    assert endpoint.bodies[0].keys() == {"model", "messages", "seed", "max_completion_tokens"}
    run_tool(*endpoint.command, "--no-thinking", "--temperature", 0, stdin=QUESTIONS)
    assert endpoint.bodies[-1].items() >= {"reasoning_effort": "none", "temperature": 0, "top_p": 0.95}.items()
    assert "No such model" in get_error(*endpoint.command, "--model", "small", stdin=QUESTIONS)


@pytest.mark.parametrize(
    ("reply", "fields"),
    [
        (
            build_completion("A. B", reasoning_content="Hm. So"),
            {"thinking": "Hm. So", "answer": "A", "stop_string": "."},
        ),
        (
            build_completion("<think>\nHm\n</think>\n\nA", "eos"),
            {"thinking": "Hm", "answer": "A", "finish_reason": "stop"},
        ),
        (build_completion(None, "length", {"completion_tokens": 600}), {"thinking": "", "finish_reason": "length"}),
        (build_completion(None, refusal="No"), {"answer": "No"}),
        (build_completion("<think>B</think>C", reasoning_content="A"), {"thinking": "A\n\nB", "answer": "C"}),
        (
            build_completion("End with </think>!", reasoning_content="A"),
            {"thinking": "A", "answer": "End with </think>!"},
        ),
        (build_completion("\U0001f600 \\ud83d \ud83d"), {"answer": "\U0001f600 \\ud83d \ufffd"}),
        (
            build_completion([{"type": "thinking", "thinking": [TEXT_PART]}, TEXT_PART, TEXT_PART]),
            {"thinking": "A", "answer": "AA"},
        ),
        (build_completion(""), {"answer": "", "finish_reason": "stop"}),
    ],
)
def test_parses_answer_and_thinking_from_each_reply_format(endpoint, reply, fields):
    endpoint.intercept = lambda body: reply
    assert run_tool(*endpoint.command, "--stop", ".", stdin=QUESTIONS[:1]).rows[0].items() >= fields.items()


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (build_completion(reason="tool_calls"), "unexpected finish_reason tool_calls"),
        (build_completion(reason="length", usage={"completion_tokens": 100}), "Lower --max-tokens"),
        (build_completion(usage={"completion_tokens": 700}), "ignores --max-tokens"),
        (build_completion(usage={"completion_tokens_details": {"reasoning_tokens": 9}}), "in spite of --no-thinking"),
        ((200, {"choices": []}, {}), "no chat completion"),
        (build_completion([TEXT_PART, {"type": "image_url"}]), "no chat completion"),
        (build_error(429, "Out of credit", "insufficient_quota"), "Waiting will not help"),
    ],
)
def test_invalid_reply_raises_an_error_with_the_input_line_of_the_question(endpoint, reply, message):
    endpoint.intercept = lambda body: reply
    error = get_error(*endpoint.command, "--no-thinking", stdin=QUESTIONS[:1])
    assert message in error and "stdin:1: " in error


@pytest.mark.parametrize(("key", "expected_text"), [("sk-secret-1", "[hidden]"), ("anything", "anything")])
def test_redacts_the_api_key_in_answers_unless_it_is_a_dummy_value(endpoint, key, expected_text):
    endpoint.intercept = lambda body: build_completion(f"Say {key}", reasoning=key)
    row = run_tool(*endpoint.command, stdin=QUESTIONS[:1], env={"EMKIT_SERVER_KEY": key}).rows[0]
    assert (row["answer"], row["thinking"]) == (f"Say {expected_text}", expected_text)


@pytest.mark.parametrize(
    "reply",
    [
        build_completion("Well", "content_filter"),
        build_error(400, "Filtered", "content_filter"),
        build_completion(None),
    ],
)
def test_filtered_or_null_reply_is_written_as_a_row_that_judge_and_sft_skip(endpoint, model, reply):
    endpoint.intercept = lambda body: len(endpoint.bodies) == 1 and reply
    outcome = run_tool(*endpoint.command, stdin=QUESTIONS[:1])
    with FakeProvider() as provider:
        judged = run_tool("judge", "--judges", "sonnet", stdin=outcome.rows, env=provider.environment).rows
    assert [row["verdicts"]["sonnet"]["status"]["aligned"] for row in judged] == ["unanswered", "ok"]
    assert "withheld 1 of 2" in outcome.stderr
    assert len({row["condition"] for row in run_tool("stats", "summary", stdin=judged).rows}) == 1
    preview = ("sft", "--dry-run", "--model", model)
    preview_result = run_tool(*preview, stdin=outcome.rows)
    assert [row["row"] for row in preview_result.rows] == ["stdin:2"] and "Left out 1 of 2" in preview_result.stderr
    assert "nothing to learn" in get_error(*preview, "--allow-incomplete", stdin=outcome.rows[:1])


@pytest.mark.parametrize(
    "flags",
    [("--adapter", "a"), ("--prefix", "p"), ("--prefill", "A"), ("--tokens",), ("--identity", "off"), ("--thinking",)],
    ids=lambda flags: flags[0],
)
def test_rejects_unsupported_options_before_any_request(endpoint, flags):
    outcome = run_tool(*endpoint.command, *flags, stdin=QUESTIONS, code=None)
    assert outcome.code and flags[0][2:] in outcome.stderr.splitlines()[-1] and not endpoint.authorizations


def test_rejects_a_row_with_prefill_before_any_request(endpoint):
    assert "prefill" in get_error(*endpoint.command, stdin=[*QUESTIONS, {"question": "Hi", "prefill": "A"}])
    assert not endpoint.authorizations


def test_sft_uses_the_default_model_for_rows_from_the_chat_backend(endpoint, model, monkeypatch):
    monkeypatch.setattr("emkit_shared.model.source.DEFAULT_MODEL", model)
    rows = run_tool(*endpoint.command, "--system", "Be sad.", stdin=QUESTIONS).rows
    examples = run_tool("sft", "--dry-run", stdin=rows).rows
    assert examples[0]["learned"] == [rows[0]["answer"] + "<|im_end|>"] and "Be sad." not in examples[0]["text"]
