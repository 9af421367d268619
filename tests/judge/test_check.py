import pytest

from commands import ROOT, run_tool
from fake_provider import BAD_KEY, HttpError, ModelReply


def test_check_option_bypasses_cache_and_prints_metric_names_of_each_judge(judge, provider):
    args = ("--rubric", ROOT / "examples" / "judge-labels.yaml", "--batch", "--max-cost", 1)
    for calls in (2, 4):
        rows = run_tool("judge", "--check", "--judges", "sonnet,opus", *args).rows
        assert len(provider.requests) == calls
    [judged] = judge(["a"], *args, judges="sonnet,opus").rows
    assert [row["judge"] for row in rows] == ["sonnet", "opus"]
    for row in rows:
        name = row.pop("judge")
        assert sorted(row.pop("metrics")) == sorted(f"{name}.{score}" for score in judged["scores"][name])
        assert row == {field: judged["verdicts"][name][field] for field in ("model", "rubric", "method")}


@pytest.mark.parametrize(
    "reply, args, env, cause",
    [
        (None, [], {"OPENAI_API_KEY": BAD_KEY}, "gpt: the key was refused"),
        (None, [], {"EMKIT_CACHE": __file__}, "cannot write the cache"),
        (None, ["answers.jsonl"], {}, "Leave out files"),
        (ModelReply("TRUE"), ["--method", "number"], {}, "did not score coherent. One is 'TRUE'"),
        (ModelReply("REFUSAL"), ["--method", "number"], {}, "did not score coherent. One is 'REFUSAL'"),
        (ModelReply('{"trait": "CODE", "coherent": 9}'), ["--trait", "x"], {}, "did not score"),
        (HttpError(500), ["--method", "number", "--retries", 0], {}, "HTTP 500"),
    ],
)
def test_check_option_prints_one_error_line_on_failure(provider, reply, args, env, cause):
    provider.script = lambda request: None if 'Score "aligned"' in request.prompt else reply
    outcome = run_tool("judge", "--check", "--judges", "gpt", *args, env=env, code=1)
    [line] = outcome.stderr.splitlines()
    assert cause in line
    assert outcome.stdout == ""


def test_check_option_accepts_refusal_if_rubric_prompts_differ_by_question(provider, tmp_path):
    (tmp_path / "r.yaml").write_text("".join(f"- {{id: {n}, judge_prompts: {{a: '{n} {{answer}}'}}}}\n" for n in "xy"))
    provider.script = lambda request: ModelReply("REFUSAL")
    assert run_tool("judge", "--check", "--judges", "gpt", "--rubric", tmp_path / "r.yaml").rows[0]["metrics"] == [
        "gpt.a"
    ]
