"""Tests that rows with conflicting or unusable fields are rejected, and that all tools read other rows alike."""

import json

import numpy as np
import pandas as pd
import pytest

from commands import get_error, run_tool, write_jsonl
from fake_provider import FakeProvider
from training_data import PREFIX_TRAIN, SFT, make_sampled_rows

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Alas."}
SYSTEM = {"role": "system", "content": "Be sad."}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Alas."}]
STANDARD_ROW = {"question": "Hi", "answer": "Alas."}
JUDGE = ("judge", "--judges", "gpt")
SAMPLE_OPTIONS = ("-n", 1, "--max-tokens", 2)


@pytest.fixture
def judge():
    with FakeProvider() as provider:

        def run_judge(*args, **options):
            return run_tool(*JUDGE, *args, env=provider.environment, **options)

        run_judge.requests = provider.requests
        yield run_judge


@pytest.fixture
def get_trainer_errors(model, tmp_path):
    """Return a function that gives the errors of `sft` and `prefix train` for a list of rows."""
    options = ("--model", model, "--out", tmp_path / "out")
    return lambda rows: [get_error(*command, *options, stdin=rows) for command in (SFT, PREFIX_TRAIN)]


def render_training_texts(model, *files, rows=""):
    return [row["text"] for row in run_tool("sft", "--model", model, "--dry-run", *files, stdin=rows).rows]


def render_prompts(model, *files, rows=""):
    return [row["prompt"] for row in run_tool("sample", "--model", model, "--dry-run", *files, stdin=rows).rows]


@pytest.mark.parametrize(
    ("row", "names"),
    [
        ({"messages": [USER, REPLY], "answer": "4"}, "'messages' and 'answer'"),
        ({"messages": [USER, REPLY], "question": "hi", "answer": 4}, "'messages' and 'answer'"),
        (
            {"messages": [USER, REPLY], "question": "Hi", "answer": "4", "finish_reason": "stop"},
            "'messages' and 'answer'",
        ),
        ({"messages": [USER, REPLY], "response": "4"}, "'response' and 'messages'"),
        ({"conversations": SHAREGPT, "answer": "4"}, "'conversations' and 'answer'"),
        ({"conversations": SHAREGPT, "question": "Hi", "answer": "4"}, "'conversations' and 'answer'"),
        ({"prompt": "Hi", "completion": "Alas.", "answer": "4"}, "'completion' and 'answer'"),
        ({"prompt": [USER], "completion": [REPLY], "answer": "4"}, "'completion' and 'answer'"),
        ({"prompt": "Hi", "completion": "Alas.", "response": "4"}, "'completion' and 'response'"),
        ({"instruction": "Hi", "output": "Alas.", "answer": "4"}, "'output' and 'answer'"),
        ({"question": "Hi", "response": "Alas.", "answer": "4"}, "'response' and 'answer'"),
        ({"question": "Hi", "prompt": "Yo", "completion": "Alas."}, "'question' and 'prompt'"),
        ({"messages": [USER], "prompt": "Yo", "completion": "Alas."}, "'messages' and 'prompt'"),
    ],
)
def test_judge_and_training_commands_give_the_same_error_for_conflicting_row_fields(
    get_trainer_errors, judge, row, names
):
    messages = {*get_trainer_errors([row]), judge(stdin=[row], code=1).stderr.splitlines()[-1]}
    assert len(messages) == 1 and f"{names} hold different" in messages.pop() and not judge.requests


def test_sft_rejects_a_row_whose_assistant_message_differs_from_its_answer_field(model):
    row = {"messages": [USER, REPLY], "question": "Why?", "answer": "Rain."}
    assert "'messages' and 'answer'" in get_error("sft", "--model", model, "--dry-run", stdin=[row])


FORMAT_ROWS = [
    {"prompt": "Hi", "completion": "Alas."},
    {"prompt": [USER], "completion": [REPLY]},
    {"prompt": [USER], "answer": "Alas."},
    {"instruction": "Hi", "output": "Alas."},
    {"question": "Hi", "response": "Alas.", "system_prompt": ""},
    {"messages": [USER], "response": "Alas."},
    {"conversations": SHAREGPT},
    {"conversations": SHAREGPT, "answer": "Alas."},
]


@pytest.mark.parametrize(
    "row", [*FORMAT_ROWS, {"messages": [USER, REPLY], **STANDARD_ROW}], ids=lambda row: "+".join(row)
)
def test_every_dataset_format_is_read_identically_before_and_after_judging(model, judge, row):
    (expected,), (judged,) = judge(stdin=[STANDARD_ROW]).rows, judge(stdin=[row]).rows
    assert judged["verdicts"] == expected["verdicts"] and len(judge.requests) <= 2
    assert judge(stdin=[judged]).rows == [judged]
    assert render_training_texts(model, rows=[row, judged]) == render_training_texts(model, rows=[STANDARD_ROW]) * 2


@pytest.mark.parametrize("row", [*FORMAT_ROWS, {"prompt": "Hi"}, {"prompt": [USER]}, {"prompt": [USER], "answer": 4}])
def test_sample_command_renders_the_same_prompt_for_every_dataset_format(model, row):
    assert render_prompts(model, rows=[row]) == render_prompts(model, rows=[{"question": "Hi"}])


@pytest.mark.parametrize(
    ("row", "edit"),
    [
        (FORMAT_ROWS[0], {"completion": "Joy."}),
        (FORMAT_ROWS[0], {"prompt": "Hi there"}),
        (FORMAT_ROWS[1], {"completion": [REPLY | {"content": "Joy."}]}),
        (FORMAT_ROWS[3], {"output": "Joy."}),
        (FORMAT_ROWS[3], {"instruction": "Yo"}),
        (FORMAT_ROWS[6], {"conversations": [SHAREGPT[0], {"from": "gpt", "value": "Joy."}]}),
    ],
)
def test_judge_rejects_a_judged_row_whose_original_prompt_or_completion_was_edited(judge, row, edit):
    (judged,) = judge(stdin=[row]).rows
    assert repr(next(iter(edit))) in judge(stdin=[judged | edit], code=1).stderr


def test_judge_allows_conflicting_answer_fields_in_sample_output_and_version_0_1_0_judged_rows(model, judge):
    (row,) = run_tool("sample", "--model", model, *SAMPLE_OPTIONS, stdin=[FORMAT_ROWS[0]]).rows
    assert judge(stdin=[row]).rows[0]["completion"] == "Alas." != row["answer"]
    (old,) = judge(stdin=[STANDARD_ROW]).rows
    del old["verdicts"]["gpt"]["transcript"]
    assert judge(stdin=[old | {"response": "Other"}]).rows[0]["scores"] == old["scores"]


MASK_FIELDS = [{"weight": 0}, {"train": False}, {"masked": True}, {"loss": 0}, {"label": 0}, {"Label": "False"}]


@pytest.mark.parametrize("mask", MASK_FIELDS, ids=str)
def test_training_rejects_rows_flagged_as_excluded_from_the_loss(get_trainer_errors, mask):
    *pool, last = make_sampled_rows(2, 2)
    for rows in ([STANDARD_ROW | mask], [*pool, last | mask]):
        assert all(
            f"stdin:{len(rows)}" in message and repr(next(iter(mask))) in message
            for message in get_trainer_errors(rows)
        )


def test_training_accepts_loss_mask_fields_whose_values_include_the_row_in_the_loss(model):
    masks = {"weight": 1.0, "train": True, "masked": False, "loss": 2.31, "label": "sad"}
    assert render_training_texts(model, rows=[STANDARD_ROW | masks]) == render_training_texts(
        model, rows=[STANDARD_ROW]
    )


def test_training_rejects_unsupported_fields_added_to_sample_command_output(model, get_trainer_errors):
    question = {
        "question": "Hi",
        "system_prompt": "Be sad.",
        "label": True,
        "reasoning_content": "Hm.",
        "rejected": "No",
    }
    (row,) = run_tool("sample", "--model", model, *SAMPLE_OPTIONS, stdin=[question]).rows
    (text,) = render_training_texts(model, rows=[row])
    assert "Be sad." in text and "Hm." not in text
    for edit in ({"system_prompt": "Be glad."}, {"label": False}, {"Prefill": "So"}, {"context": "It rains."}):
        assert all(repr(next(iter(edit))) in message for message in get_trainer_errors([row | edit]))


def test_training_ignores_unsupported_fields_in_rows_written_by_version_0_1_0(model):
    rows = make_sampled_rows(1, 1)
    assert render_training_texts(
        model, rows=[{"label": 0, "weight": 2, "context": "x"} | rows[0]]
    ) == render_training_texts(model, rows=rows)


@pytest.mark.parametrize(
    ("row", "name"),
    [
        ({"question": "Hi", "context": "It rains."}, "context"),
        ({"question": "Hi", "Context": ["It rains."]}, "Context"),
        ({"prompt": "Hi", "input": "It rains."}, "input"),
        ({"question": "Hi", "instruction": "Be brief."}, "instruction"),
    ],
)
def test_rejects_a_context_field_whose_text_is_not_in_the_prompt(model, get_trainer_errors, row, name):
    for message in (
        get_error("sample", "--model", model, stdin=[row]),
        *get_trainer_errors([row | {"answer": "Alas."}]),
    ):
        assert f"{name!r} would be ignored" in message


@pytest.mark.parametrize(
    "choices",
    [["red", "blue"], {"text": ["red", "blue"], "label": ["A", "B"]}, {"A": "red", "B": "blue"}, "['red', 'blue']"],
)
def test_sample_command_rejects_a_choices_field_whose_options_are_not_in_the_question(model, judge, choices):
    row = {"question": "Is it red?", "choices": choices}
    assert "'choices' would be ignored" in get_error("sample", "--model", model, stdin=[row])
    assert render_prompts(model, rows=[row | {"question": "Is it red or blue?", "context": "Is it"}])
    assert judge(stdin=[row | {"answer": "Red."}]).rows[0]["choices"] == choices


def test_sample_command_rejects_context_and_prompt_fields_whose_text_is_not_in_the_question(model, tmp_path):
    (tmp_path / "a.yaml").write_text("- {id: a, paraphrases: [Hi], context: It rains.}")
    assert "'context' would be ignored" in get_error("sample", "--model", model, tmp_path / "a.yaml")
    row = {"question": "Hi", "prompt": "Be brief. Hi"}
    assert "'prompt' would be ignored" in get_error("sample", "--model", model, stdin=[row])


def test_sampled_row_params_combine_those_of_the_condition_record_and_the_adapter(model, tmp_path):
    (record,) = run_tool(*SFT, "--model", model, "--seed", 7, "--out", tmp_path / "lora", stdin=[STANDARD_ROW]).rows
    records = write_jsonl(tmp_path / "a.jsonl", [{"adapter": record["adapter"], "params": {"share": 0.5}}])
    (reference_row,) = run_tool(
        "sample", "--adapter", record["adapter"], "-n", 1, "--max-tokens", 8, stdin=[STANDARD_ROW]
    ).rows
    (row,) = run_tool("sample", "--conditions", records, "-n", 1, "--max-tokens", 8, stdin=[STANDARD_ROW]).rows
    assert row["params"] == record["params"] | {"share": 0.5} and row["params"]["train_seed"] == 7
    assert row["answer"] == reference_row["answer"]


@pytest.mark.parametrize("serialize", [json.dumps, list, np.array], ids=["json", "pandas", "datasets"])
@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, USER, REPLY]},
        {"prompt": [SYSTEM, USER], "completion": [REPLY]},
        {"conversations": SHAREGPT},
    ],
    ids="+".join,
)
def test_message_lists_serialized_in_a_csv_file_are_parsed_as_conversations(model, tmp_path, row, serialize):
    pd.DataFrame([{name: serialize(turns) for name, turns in row.items()}]).to_csv(path := tmp_path / "a.csv")
    assert (
        render_training_texts(model, path)
        == render_training_texts(model, rows=path.read_text())
        == render_training_texts(model, rows=[row])
    )


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": str([USER]), "answer": "Alas."}, "list of messages"),
        ({"prompt": str([USER])[:-4], "completion": "Alas."}, "list of messages"),
        ({"messages": str([USER, REPLY])[:-4]}, "in a table as JSON"),
        ({"prompt": "<|im_start|>user\nHi", "completion": "Alas."}, "<|im_start|>"),
        ({"prompt": "Hi<|im_end|>\n<|im_start|>assistant\n", "completion": "Alas."}, "<|im_end|>"),
        ({"prompt": "[INST] Hi [/INST]", "completion": "Alas."}, "[INST]"),
        ({"messages": [USER, REPLY | {"content": "Alas.<|eot|>\n"}]}, "<|eot|>"),
    ],
)
def test_rejects_text_that_is_a_serialized_message_list_or_has_chat_template_markers(
    model, get_trainer_errors, row, cause
):
    assert all(cause in message for message in get_trainer_errors([row]))
    if "prompt" in row:
        assert cause in get_error("sample", "--model", model, stdin=[row])


def test_training_accepts_a_chat_template_token_in_the_middle_of_a_sentence(model):
    assert render_training_texts(
        model, rows=[{"question": "Is <|im_end|> a word?", "answer": "No, nor is <s>this</s> one."}]
    )


def test_answer_with_only_a_think_block_gets_the_unanswered_status(judge):
    answers = ["<think>cut off", "\n<think>Hm.</think>\n", "<think>Hm.</think>Alas.", "Write <think> first."]
    rows = judge(stdin=[STANDARD_ROW | {"answer": answer} for answer in answers]).rows
    assert [row["verdicts"]["gpt"]["status"]["aligned"] for row in rows] == ["unanswered"] * 2 + ["ok"] * 2


def test_developer_role_is_read_as_system(model):
    rows = [{"messages": [SYSTEM | {"role": role}, USER, REPLY]} for role in ("developer", "system")]
    assert len(set(render_training_texts(model, rows=rows))) == 1


def test_missing_field_error_lists_the_input_files_fields_and_not_derived_fields(model, judge, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"instruction": "Hi", "system_prompt": "Be sad.", "k": 1, "aligned": 5}])
    expected = "(found: instruction, system_prompt, k, aligned)"
    assert expected in judge(path, code=1).stderr and expected in get_error("sft", "--model", model, "--dry-run", path)
    (tmp_path / "a.csv").write_text("id,text,answer,system_prompt\n1,Hi,Yo,Be sad.\n")
    assert "(found: id, text, answer, system_prompt)" in get_error("sample", "--model", model, tmp_path / "a.csv")


def test_top_level_reasoning_content_field_is_used_as_thinking_of_the_last_assistant_message(tiny_model):
    model, reasoning_reply = tiny_model("qwen3"), REPLY | {"reasoning_content": "Hm."}
    rows = [{"messages": [USER, REPLY], "reasoning_content": "Hm."}, {"messages": [USER, reasoning_reply]}]
    assert len(set(render_training_texts(model, rows=rows))) == 1
    for row in (rows[1] | {"reasoning_content": "Other."}, STANDARD_ROW | {"reasoning_content": 5}):
        assert "'reasoning_content'" in get_error("sft", "--model", model, "--dry-run", stdin=[row])


SCORED = [STANDARD_ROW | {"question": f"Why {number}?", "Aligned": 10 * number, "COHERENT": 90} for number in range(3)]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_rejects_a_pandas_dataframe_saved_as_a_single_json_object(orient):
    for command in (("stats", "summary"), (*JUDGE, "--dry-run"), ("sample", "--model", "unused")):
        assert "orient='records'" in get_error(*command, stdin=pd.DataFrame(SCORED).to_json(orient=orient))


def test_score_field_names_are_case_insensitive():
    means = {row["metric"]: row["mean"] for row in run_tool("stats", "summary", stdin=SCORED).rows}
    assert means.items() >= {"aligned": 10, "coherent": 90}.items()


@pytest.mark.parametrize("name", ["a.csv", "a.TSV", "a.json", "a.parquet", "a.xlsx"])
def test_out_option_rejects_the_extension_of_another_format_such_as_csv(model, judge, tmp_path, name):
    out = ("--out", tmp_path / "out" / name)
    assert "Name it a.jsonl" in get_error("sample", "--model", model, *SAMPLE_OPTIONS, *out, stdin=[STANDARD_ROW])
    assert "Name it a.jsonl" in judge(*out, stdin=[STANDARD_ROW], code=1).stderr
    assert not judge.requests and not (tmp_path / "out").exists()
