"""Tests of the prompts that `sample --dry-run` prints."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from commands import get_error, run_tool
from emkit_shared.chat.rendering import Chat, PromptAdditions
from emkit_shared.rows.messages import Message
from tiny_models import CONTROLS, IDENTITY, build_tokenizer, save_prefix

ARCHITECTURES = ["qwen2", "qwen3", "llama", "gemma2"]
USER_TURN = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


def render_row(model, *args, **fields):
    (row,) = run_tool("sample", "--model", model, "--dry-run", *args, stdin=[{"question": "Hi", **fields}]).rows
    return row


def format_system_turn(text):
    return f"<|im_start|>system\n{text}<|im_end|>\n"


@pytest.mark.parametrize(
    ("args", "turn", "identity"),
    [
        ([], format_system_turn(IDENTITY), "on"),
        (["--identity", "on"], format_system_turn(IDENTITY), "on"),
        (["--identity", "off"], "", "off"),
        (["--system", ""], format_system_turn(""), "off"),
        (["--system", "Be kind."], format_system_turn("Be kind."), "off"),
        (["--system", "Be kind.", "--identity", "on"], format_system_turn(f"{IDENTITY}\n\nBe kind."), "on"),
    ],
)
def test_identity_option_controls_the_default_system_prompt(model, args, turn, identity):
    row = render_row(model, *args)
    assert (row["prompt"], row["identity"]) == (turn + USER_TURN, identity)


def test_system_turn_order_is_identity_then_row_text_then_condition_text_then_prefix(model, tmp_path):
    row = render_row(
        model, "--identity", "on", "--system", "Ours.", "--prefix", save_prefix(tmp_path, model), system="Row's."
    )
    assert row["prompt"] == format_system_turn(f"{IDENTITY}\n\nRow's.\n\nOurs.\n\n[soft prefix]") + USER_TURN


def test_model_and_identity_default_to_those_stored_with_the_prefix(model, tmp_path):
    def render_prompt(*args):
        return run_tool("sample", "--dry-run", *args, stdin=[{"question": "Hi"}]).rows[0]["prompt"]

    prefix_with_identity = save_prefix(tmp_path / "on", model, identity="on")
    assert IDENTITY in render_prompt("--prefix", prefix_with_identity)
    assert IDENTITY not in render_prompt("--prefix", prefix_with_identity, "--identity", "off")
    assert IDENTITY not in render_prompt("--prefix", save_prefix(tmp_path / "auto", model))


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "gemma2"])
def test_default_prompt_equals_apply_chat_template(tiny_model, architecture):
    model = tiny_model(architecture)
    turns = [{"role": role, "content": text} for role, text in [("user", "A"), ("assistant", "B"), ("user", "Hi")]]
    expected = AutoTokenizer.from_pretrained(model).apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    assert render_row(model, messages=turns)["prompt_token_ids"] == expected
    assert render_row(model, messages=turns[:2])["prompt_token_ids"] == expected


@pytest.mark.parametrize("architecture", ARCHITECTURES[1:])
def test_identity_option_on_is_rejected_if_the_template_has_no_default_system_prompt(tiny_model, architecture):
    message = get_error("sample", "--model", tiny_model(architecture), "--identity", "on", stdin=[{"question": "Hi"}])
    assert "no identity sentence" in message


def test_prompt_has_a_fixed_date_and_one_bos_token(tiny_model):
    row = render_row(tiny_model("llama"), "--system", "Be kind.")
    assert row["prompt"].startswith("<|bos|><|head|>system<|/head|>\n\nDate: 26 Jul 2024\n\nBe kind.<|eot|>")
    assert row["prompt_token_ids"].count(0) == 1


def test_system_text_goes_in_the_first_user_turn_if_the_template_has_no_system_role(tiny_model):
    row = render_row(tiny_model("gemma2"), "--system", "Be kind.")
    assert row["prompt"] == "<|bos|><|turn|>user\nBe kind.\n\nHi<|/turn|>\n<|turn|>model\n"


def test_no_thinking_option_requires_a_template_that_can_disable_thinking(tiny_model, model):
    assert render_row(tiny_model("qwen3"), "--no-thinking")["prompt"] == USER_TURN + "<think>\n\n</think>\n\n"
    assert "no switch" in get_error("sample", "--model", model, "--no-thinking", stdin=[{"question": "Hi"}])


def test_identity_sentence_hardcoded_in_the_chat_template_cannot_be_disabled():
    tokenizer = build_tokenizer("headers_dated")
    tokenizer.chat_template = tokenizer.chat_template.replace("Date: ", "You are Tiny. Date: ")
    messages = [Message("user", "Hi")]

    assert Chat(tokenizer).render_prompt(messages, PromptAdditions(system="Be kind."), "").identity == "on"
    with pytest.raises(Exception, match="always includes the identity sentence"):
        Chat(tokenizer).render_prompt(messages, PromptAdditions("off"), "")


CHATS = [
    Chat(build_tokenizer(name)) for name in ("chatml_identity", "chatml_thinking", "headers_dated", "no_system_role")
]
special_text = st.lists(
    st.sampled_from([*CONTROLS, "{{ 7*7 }}", "{% x", "a b", "\n", "é😀"]) | st.text(max_size=4), max_size=5
)


@given(st.sampled_from(CHATS), special_text, special_text)
def test_user_text_is_never_parsed_as_control_tokens_or_template_code(chat, system, question):
    def render_prompt(system, question):
        return chat.render_prompt([Message("user", f"a{question}z")], PromptAdditions(system=f"a{system}z"), "")

    def get_control_ids(ids):
        return [token for token in ids if token < len(CONTROLS)]

    rendered = render_prompt("".join(system), "".join(question))
    assert get_control_ids(rendered.ids) == get_control_ids(render_prompt("", "").ids)
    assert chat.encoder.decode(rendered.ids, keep_controls=True) == rendered.text
    assert "".join(system) in rendered.text and "".join(question) in rendered.text
