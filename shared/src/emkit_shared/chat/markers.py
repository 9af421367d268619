"""Detects the delimiters that a chat template puts around an answer and its thinking, by rendering test messages."""

from collections.abc import Container
from typing import NamedTuple

from emkit_shared.chat.encoder import make_marker
from emkit_shared.chat.template import PROBE_QUESTION, PROBE_TURNS, ChatTemplate, Turn
from emkit_shared.pipe.errors import UserError

_THOUGHT, _ANSWER = make_marker(), make_marker()
_ANSWER_TURN = {"role": "assistant", "content": _ANSWER}


class ReasoningTags(NamedTuple):
    """The delimiters of a thinking block. `opening` is empty if the prompt already opens the block."""

    opening: str
    closing: str


# Fallback thinking tags, used if a template drops thinking when rendering, which prevents detecting its tags.
THINK_TAGS = ReasoningTags("<think>\n", "\n</think>\n\n")
GEMMA_TAGS = ReasoningTags("<|channel>thought\n", "\n<channel|>")


class Markers(NamedTuple):
    reasoning: ReasoningTags | None
    allows_thinking: bool
    # The text between the prompt and an answer that has no thinking: a space, an empty thinking block, or a header.
    opening: str
    # The text that follows the final answer. It is empty for GLM, where the next turn's header ends an answer.
    closing: str
    next_turn: str

    @property
    def header(self) -> str:
        """The header before an answer, such as gpt-oss's final-channel header, or "" if the template has none."""
        is_block = self.reasoning and self.reasoning.closing.strip() in self.opening
        return "" if is_block else self.opening.strip()

    @property
    def needs_answer_rewrite(self) -> bool:
        """Whether this template needs text (`opening`) before an answer, or uses thinking tags other than <think>."""
        has_custom_tags = self.reasoning and self.reasoning.opening.strip() != THINK_TAGS.opening.strip()
        return bool(self.opening or (self.allows_thinking and has_custom_tags))


def find_markers(template: ChatTemplate, added_tokens: Container[str]) -> Markers:
    reasoning = _find_reasoning_tags(template, added_tokens)
    if template.thinking and not reasoning:
        raise UserError(f"{template.name} has no detectable thinking tags. Omit --thinking.")
    opening = _render_answer_opening(template, {})
    if reasoning and not reasoning.opening.strip() and reasoning.closing.strip() not in opening:
        # The prompt ends with an open thinking block, so an answer without thinking must start by closing it.
        opening = reasoning.closing
    closing = template.render([*PROBE_TURNS, _ANSWER_TURN], False).partition(_ANSWER)[2]
    next_turn = "" if closing else template.render([*PROBE_TURNS, _ANSWER_TURN, *PROBE_TURNS]).partition(_ANSWER)[2]
    allows_thinking = bool(reasoning and _allows_thinking(template, reasoning))
    return Markers(reasoning, allows_thinking, opening, closing, next_turn.partition(PROBE_QUESTION)[0])


def _find_reasoning_tags(template: ChatTemplate, added_tokens: Container[str]) -> ReasoningTags | None:
    rendered = _render_answer_opening(template, {"reasoning_content": _THOUGHT, "thinking": _THOUGHT})
    opening, marker, closing = rendered.partition(_THOUGHT)
    if marker:
        return ReasoningTags(opening, closing)
    for tags in (THINK_TAGS, GEMMA_TAGS):
        if template.probe_prompt.rstrip().endswith(tags.opening.strip()):
            return ReasoningTags("", tags.closing)
        if tags.closing.strip() in template.source:
            return tags
    return THINK_TAGS if THINK_TAGS.closing.strip() in added_tokens else None


def _allows_thinking(template: ChatTemplate, reasoning: ReasoningTags) -> bool:
    if template.thinking is False or template.probe_prompt.rstrip().endswith(reasoning.closing.strip()):
        return False
    if template.thinking is None and template.has_thinking_switch:
        # Detect whether thinking is on by default (in Gemma 4 it is off) by comparing with both explicit settings.
        on, off = (template.render(PROBE_TURNS, enable_thinking=flag) for flag in (True, False))
        return template.probe_prompt == on or template.probe_prompt != off
    return True


def _render_answer_opening(template: ChatTemplate, answer_fields: Turn) -> str:
    """Return the template text between a test prompt and its answer, or "" if the answer alters the prompt's text."""
    before, marker, _ = template.render([*PROBE_TURNS, _ANSWER_TURN | answer_fields], False).partition(_ANSWER)
    return before.removeprefix(template.probe_prompt) if marker and before.startswith(template.probe_prompt) else ""
