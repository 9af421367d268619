"""Tests that `sft` and `sample` agree on the prompt and answer format, for every chat template in `trl`."""

import re
from datetime import datetime
from types import SimpleNamespace

import pytest
from transformers.utils import chat_template_utils

from commands import get_error, run_tool
from emkit_shared.chat.rendering import Chat, PromptAdditions
from emkit_shared.chat.template_files import read_template
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.messages import Message
from trl_templates import TEMPLATES, save_base_model

QUESTION, THOUGHT, ANSWER = "How long for an egg?", "A soft yolk.", "Seven minutes."
USER, PLAIN = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
WITH_THINKING = PLAIN | {"thinking": THOUGHT, "reasoning_content": THOUGHT}
INLINE = PLAIN | {"content": f"<think>\n{THOUGHT}\n</think>\n\n{ANSWER}"}
# emkit rejects these templates, because they accept a message's content only as a list of parts, not as a string.
UNSUPPORTED = re.compile(r"(idefics\d|llava_next|smolvlm)(_training)?$")
FLAGS = {None: (), True: ("--thinking",), False: ("--no-thinking",)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ModelSource(save_base_model(tmp_path_factory.mktemp("base")))


@pytest.fixture(autouse=True)
def load_once(source, monkeypatch):
    """Reuse one tokenizer and config in all commands, since loading them would dominate the run time."""
    for name in ("tokenizer", "config", "tokenizer_hash"):
        monkeypatch.setattr(ModelSource, name, getattr(source, name))


def render_reference(source, path, messages, thinking):
    """Render `messages` with plain transformers, with the date fixed to emkit's PINNED_DATE."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: datetime(2024, 7, 26)))
        return source.tokenizer.apply_chat_template(
            messages,
            chat_template=path.read_text(),
            tokenize=False,
            add_generation_prompt=messages[-1] is USER,
            **({} if thinking is None else {"enable_thinking": thinking}),
        )


def assert_round_trip(source, path, thinking):
    options = ("--model", source.name, "--template", path, *FLAGS[thinking], "--dry-run")
    chat = Chat(source.tokenizer, thinking, read_template(path))
    (preview,) = run_tool("sample", *options, "--max-tokens", 256, stdin=[{"question": QUESTION}]).rows
    prompt = preview["prompt"]
    assert prompt == render_reference(source, path, [USER], thinking)

    replies = [PLAIN, WITH_THINKING, INLINE]
    if not chat.codec.markers.allows_thinking:
        assert "thinking to learn" in get_error("sft", *options, stdin=[{"messages": [USER, WITH_THINKING]}])
        # Check that `sft` was right to reject thinking: the template drops it, or the prompt disables it.
        full_text = render_reference(source, path, [USER, WITH_THINKING], thinking)
        assert (
            THOUGHT not in full_text.removeprefix(prompt)
            or not full_text.startswith(prompt)
            or (prompt == render_reference(source, path, [USER], False))
        )
        replies = [PLAIN]
    rows = [{"messages": [USER, reply]} for reply in replies]
    rows.append({"question": QUESTION, "answer": ANSWER, "finish_reason": "stop"})
    for reply, trained in zip([*replies, PLAIN], run_tool("sft", *options, stdin=rows).rows, strict=True):
        (learned,) = trained["learned"]
        assert trained["text"] == f"{prompt}⟦{learned}⟧"
        *ids, last = source.tokenizer.encode(learned, add_special_tokens=False)
        assert last in source.get_end_ids(chat) and source.get_end_ids(chat).isdisjoint(ids)
        thought, answer = chat.codec.decode_answer(ids)
        assert (thought or None, answer) == (None if reply is PLAIN else THOUGHT, ANSWER)
        assert (prompt + learned).rpartition(QUESTION)[2].count("<think>") <= 1

        # If transformers renders the conversation as prompt + reply, the training target must match that reply.
        full_text = render_reference(source, path, [USER, PLAIN if reply is PLAIN else WITH_THINKING], thinking)
        if full_text.startswith(prompt) and (reply is PLAIN or (reply is WITH_THINKING and THOUGHT in full_text)):
            assert full_text.startswith(prompt + learned.partition(ANSWER)[0] + ANSWER)
    return chat


@pytest.mark.parametrize("name", TEMPLATES)
def test_sft_target_decodes_to_original_answer_for_every_template(source, name):
    path = TEMPLATES[name]
    if UNSUPPORTED.match(name):
        for tool, row in [("sample", {"question": QUESTION}), ("sft", {"messages": [USER, PLAIN]})]:
            message = get_error(tool, "--model", source.name, "--template", path, "--dry-run", stdin=[row])
            assert f"{path} drops the text" in message
        return
    settings = FLAGS if re.search(r"\{[%{][^#}]*enable_thinking", path.read_text()) else [None]
    chats = [assert_round_trip(source, path, thinking) for thinking in settings]
    assert len({chat.hash for chat in chats}) == 1

    for chat in chats:
        try:
            without_identity = chat.render_prompt([Message("user", QUESTION)], PromptAdditions("off"), "")
        except UserError as error:
            assert f"{path} always includes the identity sentence" in str(error)
        else:
            assert QUESTION in without_identity.text and not re.search("You are|Your name", without_identity.text)


def test_chat_template_test_set_from_trl_has_more_than_200_templates():
    assert len(TEMPLATES) > 200
