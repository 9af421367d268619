"""`--field NAME=COLUMN` reads COLUMN as NAME, and every --field option that an error suggests works."""

import json
import re
import shlex
from unittest.mock import Mock

import pandas as pd
import pytest

from commands import get_error, run_tool, write_jsonl
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import InputPaths
from emkit_shared.rows.formats import field_mapping
from emkit_shared.rows.reader import read_results
from fake_provider import FakeProvider
from training_data import SFT

USER, REPLY = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Alas."}
SYSTEM = {"role": "system", "content": "Be sad."}
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Alas."}]
STANDARD_ROWS = [{"question": "Hi", "answer": "Alas."}, {"question": "Why?", "answer": "Rain."}]
RENAMED_ROWS = [{"Item": row["question"], "Model Output": row["answer"]} for row in STANDARD_ROWS]
FIELD_OPTIONS = ("--field", "question=Item", "--field", "answer=Model Output")


def read_mapped_rows(path, **mapping):
    return [row for _, row in read_results(InputPaths([path], mapping))]


def render_training_texts(model, *args, rows):
    return [row["text"] for row in run_tool("sft", "--model", model, "--dry-run", *args, stdin=rows).rows]


def list_suggested_options(message):
    """Return ("--field", "NAME=COLUMN") for each --field option that the error `message` suggests."""
    values = re.findall(r"--field (\w+=(?:'[^']*'|[\w.,-]*\w))", message)
    return [("--field", *shlex.split(value)) for value in values]


@pytest.mark.parametrize("tool", ["sft", "sample", "logprob"])
def test_field_option_renames_input_columns_in_sft_sample_and_logprob_commands(model, tool):
    command = (tool, "--model", model, "--dry-run")
    assert run_tool(*command, *FIELD_OPTIONS, stdin=RENAMED_ROWS).rows == run_tool(*command, stdin=STANDARD_ROWS).rows


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "tsv", "parquet", "stdin"])
def test_field_option_renames_columns_in_every_file_format(tmp_path, extension):
    frame, path = pd.DataFrame(RENAMED_ROWS), tmp_path / f"rows.{extension}"
    if extension == "parquet":
        frame.to_parquet(path)
    elif extension in ("jsonl", "json"):
        frame.to_json(path, orient="records", lines=extension == "jsonl")
    else:
        path.write_text("Results, by question\n" + frame.to_csv(sep="\t" if extension == "tsv" else ";"))
    files, stdin = ((), path.read_text()) if extension == "stdin" else ((path,), "")
    with FakeProvider() as provider:
        rows = run_tool("judge", "--judges", "gpt", *files, *FIELD_OPTIONS, stdin=stdin, env=provider.environment).rows
    assert [{name: row[name] for name in ("question", "answer")} for row in rows] == STANDARD_ROWS


def test_field_option_renames_keys_in_a_yaml_question_list(model, tmp_path):
    (path := tmp_path / "questions.yaml").write_text("- {key: a, wordings: [Hi, Hello]}\n- {key: b, wordings: Hey}\n")
    command = ("sample", path, "--model", model, "--dry-run")
    assert "--field question_id=COLUMN" in get_error(*command)
    rows = run_tool(*command, "--field", "question_id=key", "--field", "question=wordings").rows
    assert [(row["question_id"], row["question"]) for row in rows] == [("a", "Hi"), ("a", "Hello"), ("b", "Hey")]


@pytest.mark.parametrize("extension", ["jsonl", "csv", "parquet"])
def test_field_option_selects_nested_values_by_dotted_path(tmp_path, extension):
    row = {"request.text": "Hi", "output": {"choices": [{"text": "No."}, {"text": "Alas."}]}}
    frame, path = pd.DataFrame([row]), tmp_path / f"rows.{extension}"
    if extension == "jsonl":
        write_jsonl(path, [row])
    else:
        getattr(frame, f"to_{extension}")(path)
    (mapped,) = read_mapped_rows(path, question="request.text", answer="output.choices.-1.text")
    assert (mapped["question"], mapped["answer"]) == ("Hi", "Alas.") and "No." in str(mapped["output_column"])


def test_field_option_preserves_a_displaced_column_under_another_name(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "q", "answer": "a", "answer_column": "b", "reply": "c"}])
    (row,) = read_mapped_rows(path, answer="reply")
    assert (row["answer"], row["answer_column"], row["answer_column_column"]) == ("c", "b", "a")
    (row,) = read_mapped_rows(path, question="answer", answer="question")
    assert (row["question"], row["answer"]) == ("a", "q")


def test_field_option_leaves_answer_unset_in_a_row_that_lacks_the_source_column(tmp_path):
    rows = [{"question": "q", "answer": "reference"}, {"question": "q", "answer": "reference", "reply": "c"}]
    mapped = read_mapped_rows(write_jsonl(tmp_path / "rows.jsonl", rows), answer="reply")
    assert [row.get("answer") for row in mapped] == [None, "c"]


@pytest.mark.parametrize(
    ("values", "code", "expected"),
    [
        (["anwser=reply"], 2, "unknown NAME 'anwser'"),
        (["answer"], 2, "NAME=COLUMN"),
        (["answer=a", "answer=b"], 2, "two columns"),
        (["seed=sead"], 1, "stdin:1: no column 'sead' for --field seed=sead (found: question, answer)"),
        (["answer=question.0"], 1, "no column 'question.0'"),
    ],
)
def test_judge_rejects_an_invalid_field_option_before_sending_any_api_request(values, code, expected):
    options = [argument for value in values for argument in ("--field", value)]
    with FakeProvider() as provider:
        outcome = run_tool(
            "judge", "--judges", "gpt", *options, stdin=STANDARD_ROWS, env=provider.environment, code=code
        )
    assert expected in outcome.stderr and not provider.requests


def test_field_option_fails_if_its_source_column_appears_only_after_the_row_search_limit(monkeypatch):
    monkeypatch.setattr(field_mapping, "COLUMN_SEARCH_ROWS", 2)
    rows = [*STANDARD_ROWS, STANDARD_ROWS[0] | {"draw": 1}]
    assert "no column 'draw'" in get_error("judge", "--judges", "gpt", "--dry-run", "--field", "seed=draw", stdin=rows)


def test_job_id_is_computed_from_rows_after_the_field_option_is_applied(model, tmp_path):
    command = ("sample", "--model", model, "-n", 1, "--max-tokens", 1, "--out", tmp_path / "out.jsonl")
    run_tool(*command, stdin=[{"question": "Hi", "other": "Why?"}])
    run_tool(*command, "--field", "question=item", stdin=[{"item": "Hi", "other": "Why?"}])
    assert "--overwrite" in get_error(*command, "--field", "question=other", stdin=[{"item": "Hi", "other": "Why?"}])


def test_field_option_also_applies_to_the_heldout_file_given_by_eval_option(model, tmp_path):
    heldout = write_jsonl(tmp_path / "heldout.jsonl", RENAMED_ROWS[1:])
    command = (*SFT, "--model", model, "--eval", heldout, "--out", tmp_path / "adapter", *FIELD_OPTIONS)
    assert run_tool(*command, stdin=RENAMED_ROWS[:1]).rows[0]["heldout_loss"] > 0


def test_resumed_training_refuses_its_saved_copy_of_stdin_if_field_options_changed(model, tmp_path, monkeypatch):
    command = (*SFT, "--model", model, "--out", tmp_path / "adapter")
    with monkeypatch.context() as patch:
        patch.setattr("emkit_shared.train.inputs.input_copy.InputCopy", Mock(side_effect=UserError("Interrupted.")))
        assert "Interrupted" in get_error(*command, *FIELD_OPTIONS, stdin=RENAMED_ROWS)
    monkeypatch.setattr("emkit_shared.train.inputs.input_copy.is_stdin_unused", lambda: True)
    assert "--field" in get_error(*command, "--field", "answer=Item")
    assert "using the copy" in run_tool(*command, *FIELD_OPTIONS).stderr


@pytest.mark.parametrize(
    ("row", "expected_texts"),
    [
        ({"question": "Hi", "response": "Alas.", "answer": "4"}, ["Alas.", "4"]),
        ({"prompt": "Hi", "completion": "Alas.", "response": "4"}, ["Alas.", "4"]),
        ({"prompt": [USER], "completion": [REPLY], "answer": "4"}, ["Alas.", "4"]),
        ({"messages": [USER, REPLY], "answer": "4"}, ["Alas.", "4"]),
        ({"messages": json.dumps([USER, REPLY]), "answer": "4"}, ["Alas.", "4"]),
        ({"messages": [USER, REPLY], "completion": [REPLY | {"content": "4"}]}, ["4", "Alas."]),
        ({"conversations": SHAREGPT, "answer": "4"}, ["Alas.", "4"]),
        ({"conversations": SHAREGPT, "question": "Howdy", "answer": "Alas."}, ["Howdy", "Hi"]),
        ({"question": "Hi", "prompt": "Howdy", "completion": "Alas."}, ["Hi", "Howdy"]),
        ({"question": "Hi", "instruction": "Howdy", "output": "Alas."}, ["Hi", "Howdy"]),
        ({"messages": [USER], "prompt": "Howdy", "completion": "Alas."}, ["Hi", "Howdy"]),
        ({"messages": [USER], "question": "Howdy", "answer": "Alas."}, ["Howdy", "Hi"]),
        ({"question": "Hi", "prompt": "Howdy", "answer": "Alas."}, ["Howdy", "Hi"]),
        ({"question": "Hi", "prompt": [SYSTEM, USER], "answer": "Alas."}, ["Be sad.", "Hi"]),
        ({"messages": [USER, REPLY], "prompt": "Howdy"}, ["Hi"]),
        ({"messages": [USER, REPLY], "question": "Howdy"}, ["Hi"]),
        ({**STANDARD_ROWS[0], "system": "Be glad.", "System Prompt": "Be sad."}, ["Be sad."]),
        ({"messages": [SYSTEM, USER, REPLY], "system": "Be glad."}, ["Be sad."]),
        ({**STANDARD_ROWS[0], "assistant_prefill": "Well,"}, ["Well,"]),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_each_field_option_suggested_by_a_conflict_error_selects_the_expected_text(model, row, expected_texts):
    options = list_suggested_options(get_error("sft", "--model", model, "--dry-run", stdin=[row]))
    for option, expected in zip(options, expected_texts, strict=True):
        (text,) = render_training_texts(model, *option, rows=[row])
        assert expected in text
        if "Be sad." not in expected_texts:
            assert sum(candidate in text for candidate in expected_texts) == 1
        run_tool("logprob", "--model", model, "--dry-run", *option, stdin=[row])


@pytest.mark.parametrize("tool", ["sft", "sample", "logprob", "judge"])
@pytest.mark.parametrize("format_name", ["jsonl", "csv"])
def test_field_options_suggested_by_missing_field_errors_fix_those_errors(model, tool, format_name):
    stdin = RENAMED_ROWS if format_name == "jsonl" else pd.DataFrame(RENAMED_ROWS).to_csv()
    command = [tool, "--judges", "gpt"] if tool == "judge" else [tool, "--model", model, "--dry-run"]
    columns = {"question": "Item", "answer": "Model Output"}
    with FakeProvider() as provider:
        while (outcome := run_tool(*command, stdin=stdin, env=provider.environment, code=None)).code:
            name = next(name for name in columns if f"--field {name}=COLUMN" in outcome.stderr)
            command += ["--field", f"{name}={columns.pop(name)}"]
    assert len(outcome.rows) == 2


@pytest.mark.parametrize("tool", ["sft", "logprob"])
@pytest.mark.parametrize("name", ["question", "answer"])
@pytest.mark.parametrize("row", [{"messages": [USER, REPLY]}, {"conversations": SHAREGPT, "text": None}])
def test_field_option_rejects_a_missing_source_value_instead_of_falling_back_to_messages(model, tool, name, row):
    rows = [{"messages": [USER, REPLY], "text": "Hi"}, row]
    message = get_error(tool, "--model", model, "--dry-run", "--field", f"{name}=text", stdin=rows)
    assert f"stdin:2: no value for --field {name}=text" in message


def test_field_option_for_choices_rejects_a_source_column_that_no_row_has(tmp_path):
    rows = [{"question": "Which?", "A": "x", "B": "y"}, {"question": "What?", "A": "x", "B": "y", "C": "z"}]
    path = write_jsonl(tmp_path / "choices.jsonl", rows)
    assert [row["choices"] for row in read_mapped_rows(path, choices="A,B,C")] == [["x", "y"], ["x", "y", "z"]]
    with pytest.raises(UserError, match="no column 'E' for --field choices=A,B,E"):
        read_mapped_rows(path, choices="A,B,E")


def test_answer_column_selected_by_field_option_overrides_the_last_message_in_csv_rows(tmp_path):
    answers = ["Other.", "Alas.", ""]
    pd.DataFrame({"messages": json.dumps([USER, REPLY]), "text": answers}).to_csv(tmp_path / "rows.csv", index=False)
    assert [row["answer"] for row in read_mapped_rows(tmp_path / "rows.csv", answer="text")] == answers
