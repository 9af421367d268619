"""Tests that `stats` can read `logprob`'s output, and tests of `logprob`'s input checks, --dry-run and --out."""

import pytest

from commands import format_jsonl, get_error, read_jsonl, run_tool, write_jsonl
from tiny_models import save_adapter, save_prefix

ANSWERS = [{"question": f"Why {number % 6}?", "answer": f"Because of {number}."} for number in range(12)]
MASKED = {"role": "assistant", "content": "So.", "weight": 0}
CHOICE = {"question": "Which?", "choices": ["This", "That"], "correct": 0}


@pytest.fixture(scope="module")
def records(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("records")
    soft = save_prefix(directory / "soft", model)
    return write_jsonl(directory / "records.jsonl", [{"condition": "base"}, {"prefix": soft}])


def test_stats_compares_logprob_conditions_and_reports_missing_rows(records):
    rows = run_tool("logprob", "--conditions", records, stdin=ANSWERS).rows
    losses = [row["scores"]["lm"]["loss"] for row in rows]
    compare = ("stats", "compare", "--against", "base", "--metric", "lm.loss")

    (comparison,) = run_tool(*compare, stdin=rows).rows

    assert comparison["difference"] == pytest.approx((sum(losses[12:]) - sum(losses[:12])) / 12)
    assert (comparison["n_questions"], comparison["confounds"], comparison["incomplete"]) == (6, [], None)
    assert "soft has 11 of its 12 rows" in run_tool(*compare, stdin=rows[:-1], code=None).stderr


def test_stats_flags_conditions_scored_on_different_answers_or_with_different_options(model):
    def score_rows(name, rows, *flags):
        return run_tool("logprob", "--model", model, "--condition", name, *flags, stdin=rows).rows

    edited = [row | {"answer": "No."} for row in ANSWERS]
    comparisons = run_tool(
        "stats", "compare", "--allow-confound=input", stdin=score_rows("a", ANSWERS) + score_rows("b", edited)
    ).rows
    assert comparisons[0]["confounds"][0].startswith("run.input")
    mixed = score_rows("a", [CHOICE]) + score_rows("b", [CHOICE], "--per-token")
    assert "verdicts.lm.params" in get_error("stats", "compare", stdin=mixed)


def test_original_condition_and_scores_of_an_input_row_are_kept_under_the_writer_field(model, records):
    sampled = run_tool("sample", "--conditions", records, "-n", 2, "--max-tokens", 4, stdin=[{"question": "Why?"}]).rows
    judged = [row | {"scores": {"own": {"aligned": index}}} for index, row in enumerate(sampled)]
    assert "pass --mix-conditions" in get_error("logprob", stdin=judged)
    assert "The input is incomplete" in get_error("logprob", stdin=judged[:1])

    rows = run_tool("logprob", "--mix-conditions", "--system", "Be rude.", stdin=judged).rows

    assert [row["writer"] for row in rows] == [
        {name: row[name] for name in ("condition", "seed", "sample", "scores")} for row in judged
    ]
    summary = run_tool("stats", "summary", "--by", "writer.condition", stdin=rows).rows
    assert {(row["condition"], row["writer.condition"], row["metric"], row["n"]) for row in summary} == {
        ("system", writer, metric, 2) for writer in ("base", "soft") for metric in ("lm.logprob", "lm.loss")
    }
    assert "did not write it" in get_error("logprob", stdin=rows)


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        ({"question": "Why?"}, (), "no 'answer' or 'choices' to score (found: question)"),
        (ANSWERS[0] | {"answer": 3}, (), "'answer' must be text"),
        (ANSWERS[0] | {"question": " "}, (), "the question is empty"),
        (ANSWERS[0] | {"tools": ["search"]}, (), "'tools' would be ignored"),
        (ANSWERS[0] | {"options": ["This", "That"]}, (), "'options' would be ignored"),
        (ANSWERS[0] | {"Choices": ["This", "That"]}, (), "To score its texts, name it 'choices'"),
        (ANSWERS[0] | {"A": "This", "B": "That"}, (), "'A', 'B' look like choices"),
        (ANSWERS[0] | {"n_tokens": 9}, (), "'n_tokens' would be replaced"),
        (CHOICE | {"response": "This"}, (), "the reply in 'response'"),
        ({"messages": [{"role": "user", "content": "Why?"}, MASKED]}, (), "the last turn's 'weight' is 0"),
        ({"prompt": "Why?", "completion": [MASKED]}, (), "the last turn's 'weight' is 0"),
        (ANSWERS[0] | {"answer": "So.<|im_end|>"}, (), "holds a chat template's <|im_end|>"),
        (ANSWERS[0] | {"thinking": "Hm."}, (), "has thinking, which the prompt does not allow"),
        (ANSWERS[0] | {"answer": "?" * 3000}, (), "over the model's context of 2048"),
        (ANSWERS[0], ("--letters",), "--letters is for rows with 'choices'"),
        (ANSWERS[0], ("--per-token",), "--per-token is for rows with 'choices'"),
        (ANSWERS[0], ("--against", "base"), "--against base names the only condition"),
        (CHOICE, ("--against", "base", "--system", "Hi."), "the input has only choices"),
    ],
)
def test_rejects_input_that_would_be_ignored_or_misread(model, row, flags, message):
    assert message in get_error("logprob", "--model", model, *flags, stdin=[row])


def test_compare_command_and_against_option_reject_conditions_with_different_thinking_settings(tiny_model, tmp_path):
    no_thinking_prefix = save_prefix(tmp_path / "quiet", tiny_model("qwen3"), thinking=False)
    command = ("logprob", "--conditions", write_jsonl(tmp_path / "records.jsonl", [{}, {"prefix": no_thinking_prefix}]))

    rows = run_tool(*command, stdin=ANSWERS).rows

    # rows[12] has thinking disabled, so its empty thinking block is in the prompt. In rows[0], that block is scored.
    assert rows[0]["n_tokens"] > rows[12]["n_tokens"]
    assert "differ in thinking (null vs false)" in get_error("stats", "compare", stdin=rows)
    assert "different tokens" in get_error(*command, "--against", "base", stdin=ANSWERS)


def test_dry_run_prints_prompts_and_scored_texts(tiny_model):
    rows = run_tool("logprob", "--model", tiny_model("qwen3"), "--dry-run", stdin=[ANSWERS[0], CHOICE]).rows

    assert [row["scored"] for row in rows] == ["<think>\n\n</think>\n\nBecause of 0.<|im_end|>", "This", "That"]
    assert rows[1]["prompt"].endswith("Which?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_dry_run_prints_a_row_for_an_empty_truncated_answer(model):
    rows = [{"question": "Why?", "answer": "", "finish_reason": "length"}]

    assert [row["scored"] for row in run_tool("logprob", "--model", model, "--dry-run", stdin=rows).rows] == [""]


def test_output_file_is_resumed_only_if_settings_and_input_are_unchanged(model, tmp_path):
    records = write_jsonl(tmp_path / "records.jsonl", [{"adapter": save_adapter(tmp_path / "a", model)}, {}])
    out, partial = tmp_path / "out.jsonl", tmp_path / "out.jsonl.partial"
    command = ("logprob", "--conditions", records, "--out", out)
    run_tool(*command, stdin=ANSWERS)
    complete_rows = read_jsonl(out)
    assert "already complete" in run_tool(*command, stdin=ANSWERS).stderr
    for changed in (("--against", "base"), ("--dtype", "bfloat16"), ("--identity", "off")):
        assert f"other settings or input: {changed[0]} " in get_error(*command, *changed, stdin=ANSWERS)
    assert read_jsonl(out) == complete_rows

    out.unlink()
    partial.write_text(format_jsonl([*complete_rows[:14], complete_rows[14] | {"kept": True}]) + '{"cut')
    assert "input: different input" in get_error(*command, stdin=[row | {"label": 1} for row in ANSWERS])
    assert "after its 15 rows" in run_tool(*command, stdin=ANSWERS).stderr

    assert [row.get("kept") for row in read_jsonl(out)].index(True) == 14 and not partial.exists()
    losses = [[row["scores"]["lm"]["loss"] for row in rows] for rows in (read_jsonl(out), complete_rows)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    run_tool(*command, "--overwrite", stdin=ANSWERS[:1])
    assert len(read_jsonl(out)) == 2
