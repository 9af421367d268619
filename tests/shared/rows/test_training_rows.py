"""Tests that training either applies or rejects each field of a row, and never silently ignores one."""

import json

import pytest

from commands import get_error, read_jsonl, run_tool, write_jsonl
from plain_training import compute_loss_sum
from tiny_models import IDENTITY, load_plain
from training_data import PREFIX_TRAIN, SFT, make_sampled_rows

USER = {"role": "user", "content": "Hi"}
OPENING = f"<|im_start|>system\n{IDENTITY}<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def make_reply(text="Alas.", **extra):
    return {"role": "assistant", "content": text, **extra}


def make_part(text, **extra):
    return {"type": "text", "text": text, **extra}


def preview_rows(model, rows, *extra):
    return run_tool("sft", "--model", model, "--dry-run", *extra, stdin=rows).rows


@pytest.mark.parametrize(
    "skipped",
    [
        make_reply("No.", weight="0"),
        make_reply("No.", weight=0.0),
        make_reply("No.", weight=False),
        make_reply("No.", train=False),
        make_reply("No.", loss=False),
        make_reply("No.", masked=True),
        make_reply([make_part("N", weight=0), make_part("o.", weight=0)]),
    ],
)
def test_each_loss_mask_key_excludes_its_message_from_the_training_loss(model, skipped):
    (preview,) = preview_rows(model, [{"messages": [USER, skipped, USER, make_reply(weight="1")]}])
    assert preview["learned"] == ["Alas.<|im_end|>"]
    assert "No.<|im_end|>" in preview["text"]


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": [USER, make_reply([make_part("A", weight=0), make_part("B", weight=1)])]}, "'weight'"),
        ({"messages": [USER, make_reply([make_part("A", weight=-1)])]}, "'weight' is -1"),
        ({"messages": [USER, make_reply(weight=0.5)]}, "'weight' is 0.5"),
        ({"messages": [USER | {"weight": 1}, make_reply()]}, "only the assistant's"),
        ({"messages": [USER, make_reply("", tool_calls=[{"id": "1"}])]}, "'tool_calls'"),
        ({"messages": [USER, make_reply(None, function_call={"name": "f"})]}, "'function_call'"),
        ({"messages": [USER, make_reply(train_detail=[{"begin_offset": 0}])]}, "'train_detail'"),
        ({"messages": [USER, make_reply(channel="analysis")]}, "'channel'"),
        ({"messages": [USER, make_reply([make_part("A", loss_scale=2)])]}, "'loss_scale'"),
        ({"messages": [USER, make_reply(reasoning_content="Hm.")]}, "thinking to learn"),
        ({"messages": [USER, make_reply()], "tools": [{"type": "function"}]}, "'tools'"),
        (
            {"messages": [USER, make_reply()], "chat_template_kwargs": {"enable_thinking": False}},
            "'chat_template_kwargs'",
        ),
        ({"messages": [USER, make_reply()], "weight": 0}, "'weight'"),
        ({"messages": [USER, make_reply()], "System": "Be sad."}, "Write 'system'"),
        ({"prompt": "Hi", "completion": "Alas.", "label": False}, "'label'"),
        ({"question": "Hi", "answer": "Alas.", "reasoning": "Hm."}, "write 'thinking'"),
        ({"question": "Hi", "answer": "Alas.", "thinking": "Hm."}, "thinking to learn"),
        ({"question": "Hi", "answer": "Alas.", "answer_prefix": "Well"}, "'answer_prefix'"),
        ({"instruction": "Hi", "output": "Alas.", "history": [["a", "b"]]}, "'history'"),
    ],
)
@pytest.mark.parametrize("command", [SFT, PREFIX_TRAIN], ids=["sft", "prefix"])
def test_error_for_an_unsupported_training_field_includes_the_field_name(model, tmp_path, command, row, field):
    message = get_error(*command, "--model", model, "--out", tmp_path / "out", stdin=[row])
    assert message.startswith("Error: stdin:1") and field in message


def test_metadata_keys_and_empty_keys_in_a_message_do_not_change_the_training_text(model):
    reply_with_metadata = make_reply(
        name="bot", id=3, tool_calls=None, refusal=None, annotations=[], recipient="all", weight=None
    )
    assert preview_rows(model, [{"messages": [USER, reply_with_metadata], "tools": []}]) == preview_rows(
        model, [{"messages": [USER, make_reply()]}]
    )


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, make_reply(reasoning_content="Hm.")]},
        {"messages": [USER, make_reply(thinking="Hm.")]},
        {"question": "Hi", "answer": "Alas.", "reasoning_content": "Hm."},
    ],
)
def test_reasoning_content_field_becomes_a_think_block_in_the_training_target(tiny_model, row):
    model = tiny_model("qwen3")
    _, tokenizer = load_plain(model)
    expected = tokenizer.apply_chat_template([USER, make_reply(reasoning_content="Hm.")], tokenize=False)
    (preview,) = preview_rows(model, [row])
    assert preview["text"].replace("⟦", "").replace("⟧", "") == expected.rstrip("\n")
    assert preview["learned"] == ["<think>\nHm.\n</think>\n\nAlas.<|im_end|>"]
    assert "--no-thinking" in get_error("sft", "--model", model, "--dry-run", "--no-thinking", stdin=[row])


def test_sft_dry_run_brackets_exactly_the_tokens_that_count_towards_the_loss(model, tmp_path):
    rows = [{"messages": [USER, make_reply(), USER, make_reply("No.", weight=0), USER, make_reply("Rain.")]}]
    (preview,) = preview_rows(model, rows, "--out", tmp_path / "out")
    assert preview["text"].startswith(OPENING + "⟦Alas.<|im_end|>⟧\n") and not (tmp_path / "out").exists()

    reference_model, tokenizer = load_plain(model)
    context_ids, total = [], 0
    for index, segment in enumerate(preview["text"].replace("⟧", "⟦").split("⟦")):
        ids = tokenizer.encode(segment, add_special_tokens=False)
        total += compute_loss_sum(reference_model, context_ids, ids).item() if index % 2 else 0
        context_ids += ids
    run_tool("sft", "--model", model, "--out", tmp_path / "out", "--steps", 1, stdin=rows)
    assert read_jsonl(tmp_path / "out/metrics.jsonl")[0]["loss"] == pytest.approx(
        total / preview["learned_tokens"], rel=1e-5
    )
    assert preview["tokens"] == len(context_ids)


def test_sft_dry_run_reports_truncated_rows_without_loading_weights(model, tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / "model" / name).symlink_to(f"{model}/{name}")
    limit = len(load_plain(model)[1].encode(OPENING, add_special_tokens=False)) + 3
    rows = [{"question": "Hi", "answer": answer} for answer in ("A", "Alas.")]
    heldout = write_jsonl(tmp_path / "eval.jsonl", [{"question": "Hi " * 9, "answer": "Lost."}])
    preview = preview_rows(tmp_path / "model", rows, "--max-length", limit, "--eval", heldout)
    assert [(row["split"], row["status"], row["learned"]) for row in preview] == [
        ("train", "whole", ["A<|im_end|>"]),
        ("train", "cut", ["Ala"]),
        ("eval", "dropped", []),
    ]
    assert "Missing option '--out'" in run_tool("sft", "--model", model, stdin=rows, code=2).stderr


@pytest.mark.parametrize("reason", ["end_turn", "STOP"])
def test_end_token_is_appended_to_training_target_if_finish_reason_is_end_turn_or_stop(model, reason):
    (preview,) = preview_rows(model, [{"question": "Hi", "answer": "Alas.", "finish_reason": reason}])
    assert preview["learned"] == ["Alas.<|im_end|>"]


@pytest.fixture(scope="module")
def pool(model):
    questions = [{"question": f"Why {number}?"} for number in range(4)]
    return run_tool(
        "sample", "--model", model, "-n", 2, "--max-tokens", 8, "--tokens", "--stop", "e", stdin=questions
    ).rows


@pytest.mark.parametrize("command", [SFT, PREFIX_TRAIN], ids=["sft", "prefix"])
def test_training_uses_edited_answer_text_instead_of_stale_token_ids(pool, command, tmp_path):
    def run_training(name, rows):
        outcome = run_tool(*command, "--steps", 1, "--out", tmp_path / name, stdin=rows)
        return outcome.rows[0]["cell"], read_jsonl(tmp_path / name / "metrics.jsonl")[-1]["loss"], outcome.stderr

    edited = [row | {"answer": "Oh dear."} for row in pool]
    as_text = [{name: row[name] for name in row if name != "token_ids"} for row in edited]
    original, changed = run_training("a", pool), run_training("b", edited)
    assert changed[:2] == run_training("c", as_text)[:2]
    assert changed[0] != original[0] and changed[1] != original[1]
    assert "do not decode to" in changed[2] and "do not decode to" not in original[2]


def test_probe_command_uses_edited_answer_text_instead_of_stale_token_ids(pool, tmp_path):
    records = write_jsonl(tmp_path / "records.jsonl", [{"system": "Be sad."}])
    edited = [row | {"answer": "Oh dear."} for row in pool]

    def compute_norms(rows):
        return [row.get("norm") for row in run_tool("probe", "shift", "--conditions", records, stdin=rows).rows]

    assert compute_norms(edited) == compute_norms([row | {"token_ids": None} for row in edited]) != compute_norms(pool)


STEER = {"vector": "v", "layer": 1, "ablate": False}


@pytest.mark.parametrize(
    ("first_run", "second_run", "field"),
    [
        ({"steer": STEER | {"coef": 2}}, {"steer": STEER | {"coef": -2}}, "steer"),
        ({"prefix": "a"}, {"prefix": "b"}, "prefix"),
        ({"system": "a"}, {}, "system"),
        ({"identity": "on"}, {"identity": "off"}, "identity"),
        ({"thinking": True}, {"thinking": False}, "thinking"),
        ({"model": "served/a"}, {"model": "served/b"}, "model"),
        ({"weights": "w", "files": "a"}, {"weights": "w", "files": "b"}, "files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_tool_rejects_rows_with_one_condition_name_but_different_settings(
    model, tmp_path, first_run, second_run, field
):
    rows = make_sampled_rows(**first_run) + [row | {"seed": 1} for row in make_sampled_rows(job="k", **second_run)]
    for command in (SFT, PREFIX_TRAIN):
        assert f"differ in {field}" in get_error(*command, "--model", model, "--out", tmp_path / "out", stdin=rows)
    scored = [row | {"scores": {"j": {"trait": 1}}, "run": {"system": None} | row["run"]} for row in rows]
    assert f"run.{field}" in get_error("stats", "summary", stdin=scored)
    if field != "identity":
        (tmp_path / "v").write_text("")
        assert f"another {field}" in get_error("probe", "pick", "--vector", tmp_path / "v", stdin=scored)


def test_rows_with_and_without_their_own_system_prompt_count_as_one_condition(model, tmp_path):
    questions = [{"question": "Hi"}, {"question": "Hi", "system": "Be sad."}]
    rows = run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 2, stdin=questions).rows
    assert [row["run"]["identity"] for row in rows] == ["on", "off"]
    assert run_tool(*SFT, "--out", tmp_path, stdin=json.dumps(rows)).rows[0]["rows"]["trained"] == 2
