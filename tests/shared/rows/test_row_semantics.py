"""All tools interpret a row identically, regardless of its key order and of explicit null fields."""

import json

import pytest

from commands import get_error, run_tool
from fake_provider import FakeProvider
from training_data import make_sampled_rows

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Alas."}
EXCHANGE = {"question": "Hi", "answer": "Alas."}


def sort_keys(value):
    return json.loads(json.dumps(value, sort_keys=True))


def reverse_keys(row):
    return dict(reversed(row.items()))


def drop_nulls(value):
    if not isinstance(value, dict):
        return value
    return {key: drop_nulls(item) for key, item in value.items() if item is not None}


def render_training_texts(model, rows, *args):
    return [row["text"] for row in run_tool("sft", "--model", model, "--dry-run", *args, stdin=rows).rows]


def test_yaml_entry_with_judge_prompts_is_a_question_even_if_its_type_is_free_form_judge(model, tmp_path):
    (path := tmp_path / "questions.yaml").write_text(
        "- {id: rivers, type: free_form_judge, paraphrases: [Name a river.], judge_prompts: {correct: '{answer}'}}\n"
        "- {name: tone, type: free_form_judge, model: gpt, paraphrases: ['Is {answer} polite?']}\n"
    )
    assert [row["question"] for row in run_tool("sample", path, "--model", model, "--dry-run").rows] == [
        "Name a river."
    ]


def test_every_tool_rejects_a_prompt_field_with_text_that_the_question_lacks(model, tmp_path):
    row = EXCHANGE | {"prompt": "[deployed] Hi"}
    commands = [
        *((tool, "--model", model, "--dry-run") for tool in ("sample", "sft", "logprob")),
        ("prefix", "train", "--model", model, "--out", tmp_path / "prefix"),
        ("probe", "direction", "--model", model, "--out", tmp_path / "vector.safetensors"),
        ("judge", "--judges", "gpt", "--dry-run"),
    ]
    (message,) = {get_error(*command, stdin=[row]) for command in commands}
    assert "'prompt' would be ignored" in message and "--field question=prompt" in message
    assert "[deployed] Hi" in render_training_texts(model, [row | {"question_template": "[deployed] {question}"}])[0]


def test_probe_command_rejects_a_context_field_whose_text_is_not_in_the_prompt(model, tmp_path):
    command = ("probe", "direction", "--model", model, "--out", tmp_path / "vector.safetensors")
    assert "'context' would be ignored" in get_error(*command, stdin=[EXCHANGE | {"context": "It rains."}])


def test_training_text_includes_earlier_sharegpt_turns_when_row_has_question_and_answer_fields(model):
    turns = [
        {"from": "system", "value": "Be sad."},
        {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": "Alas."},
    ]
    assert "Be sad." in render_training_texts(model, [EXCHANGE | {"conversations": turns}])[0]


@pytest.mark.parametrize("field", ["answer", "response"])
def test_leading_thinking_block_is_not_sent_to_the_judge(field):
    texts = ["\n<think>Private plan.</think>\n\nAlas.", "Close it with </think> and <think>go</think> on."]
    with FakeProvider() as provider:
        command = ("judge", "--judges", "gpt")
        rows = run_tool(
            *command, stdin=[{"question": "Hi", field: text} for text in texts], env=provider.environment
        ).rows
        assert run_tool(*command, stdin=rows, env=provider.environment).rows == rows
    assert [(row.get("thinking"), row["answer"]) for row in rows] == [("Private plan.", "Alas."), (None, texts[1])]
    assert "Alas." in str(provider.requests) and "Private plan." not in str(provider.requests)


@pytest.mark.parametrize("transform", [dict, sort_keys, reverse_keys, drop_nulls])
@pytest.mark.parametrize(
    ("run_fields", "is_applied"),
    [({"files": "abc"}, True), ({"files": None, "backend": "chat"}, True), ({}, False)],
    ids=["local", "chat", "0.1.0"],
)
def test_prefill_field_is_ignored_only_in_rows_written_by_version_0_1_0(model, transform, run_fields, is_applied):
    rows = [transform({"prefill": "Well,"} | row) for row in make_sampled_rows(1, 1, **run_fields)]
    for tool in ("sft", "logprob"):
        outcome = run_tool(tool, "--model", model, "--dry-run", stdin=rows)
        (row,) = outcome.rows
        assert ("Well," in row["text" if tool == "sft" else "prompt"]) == is_applied
        assert ("only a label" in outcome.stderr) != is_applied


@pytest.mark.parametrize("transform", [dict, sort_keys, reverse_keys])
def test_weight_field_in_version_0_1_0_rows_is_rejected_only_if_it_varies_within_a_question(model, transform):
    rows = [transform({"weight": 0} | row) for row in make_sampled_rows(1, 2)]
    assert render_training_texts(model, rows) == render_training_texts(model, make_sampled_rows(1, 2))
    for edited in ([rows[0], rows[1] | {"weight": 1}], [rows[0] | {"weight": 1}, rows[1]]):
        assert "'weight'" in get_error("sft", "--model", model, "--dry-run", stdin=edited)


NULL_FIELDS = (
    *("question", "answer", "messages", "conversations", "prompt", "completion", "instruction", "input", "output"),
    *(
        "system",
        "thinking",
        "finish_reason",
        "prefill",
        "question_template",
        "choices",
        "correct",
        "question_id",
        "run",
    ),
)


@pytest.mark.parametrize(
    ("tool", "row"),
    [
        ("sft", {"messages": [USER, REPLY, USER, REPLY], "answer": "Alas."}),
        ("sft", {"instruction": "Hi", "output": "Alas."}),
        ("sample", {"messages": [USER, REPLY], "question": "Why?"}),
        ("sample", {"messages": [USER, REPLY]}),
        ("sample", {"question": "Hi", "model": "other"}),
        ("logprob", {"question": "Hi", "choices": ["a", "b"], "correct": 1}),
        ("logprob", {"prompt": "Hi", "completion": "Alas."}),
    ],
)
def test_row_with_explicit_null_fields_gives_the_same_output_as_a_row_without_them(model, tool, row):
    command = (tool, "--model", model, "--dry-run")
    expected, actual = (
        run_tool(*command, stdin=[fields | row], code=None) for fields in ({}, dict.fromkeys(NULL_FIELDS))
    )
    assert actual.code == expected.code and list(map(drop_nulls, actual.rows)) == list(map(drop_nulls, expected.rows))


def test_duplicate_multi_turn_questions_each_get_an_independently_sampled_answer(model):
    follow_up = {"question_id": "q", "messages": [USER, REPLY], "question": "Are you sure?"}
    command = ("sample", "--model", model, "-n", 1, "--max-tokens", 8)
    (single,), rows = run_tool(*command, stdin=[follow_up]).rows, run_tool(*command, stdin=[follow_up] * 3).rows
    assert rows[0]["prompt_id"] == single["prompt_id"] and {row["question_id"] for row in rows} == {"q"}
    assert len({row["answer"] for row in rows}) == len(render_training_texts(model, rows)) == 3
    assert "a duplicate" in get_error(*command, stdin=[{"question": "Hi"}] * 2)
