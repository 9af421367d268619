"""Renders prompts with a Jinja chat template, and detects how the template treats system messages."""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from emkit_shared.chat.encoder import make_marker
from emkit_shared.chat.template_files import Template
from emkit_shared.pipe.errors import UserError, get_first_line

# Replaces the current date in prompts, for reproducibility. It is the default date of Llama 3.1's template.
PINNED_DATE = datetime(2024, 7, 26)
SEPARATOR = "\n\n"

# A message in the format of `apply_chat_template`.
Turn = dict[str, str]

_SYSTEM, PROBE_QUESTION = make_marker(), make_marker()
PROBE_TURNS = [{"role": "user", "content": PROBE_QUESTION}]
_SYSTEM_TURN = {"role": "system", "content": _SYSTEM}
# A prompt with more words than this before the question, besides the identity sentence, has metadata such as a date.
_MAX_MARKER_WORDS = 8


class ChatTemplate:
    def __init__(self, tokenizer: Any, thinking: bool | None = None, override: Template | None = None) -> None:
        template = override if override and override.source else get_default_template(tokenizer)
        if template is None:
            raise UserError(
                f"{tokenizer.name_or_path} has no chat template. "
                "Give one with --template FILE, or use the model's instruction-tuned version."
            )
        self._tokenizer, self.thinking = tokenizer, thinking
        self.source, self.name = template.source, template.name
        self._pinned_source = _pin_date(self.source)
        self.has_thinking_switch = "enable_thinking" in re.sub(r"(?s)\{#.*?#\}", "", self.source)
        if thinking is not None and not self.has_thinking_switch:
            raise UserError(f"{self.name} has no switch for thinking (enable_thinking). Omit --[no-]thinking.")
        self.probe_prompt = self.render(PROBE_TURNS)
        if PROBE_QUESTION not in self.probe_prompt:
            raise UserError(f"{self.name} drops the text of user messages. Pass another --template.")

    def render_prompt(self, system: str | None, turns: Sequence[Turn]) -> str:
        """Return the prompt text for `turns`. If `system` is None, the identity sentence is also omitted."""
        if system is None and self.identity_sentence:
            return self._render_without_identity(self.identity_sentence, turns)
        if system == self.identity_sentence or system is None:
            return self.render(turns)
        if self._probe_with_system:
            return self.render([{"role": "system", "content": system}, *turns])
        return self.render([{**turns[0], "content": system + SEPARATOR + turns[0]["content"]}, *turns[1:]])

    def render(self, messages: Sequence[Turn], generation_prompt: bool = True, **variables: bool) -> str:
        options = {"chat_template": self._pinned_source, "tokenize": False, "add_generation_prompt": generation_prompt}
        switch = {} if self.thinking is None else {"enable_thinking": self.thinking}
        try:
            return self._tokenizer.apply_chat_template(list(messages), **options, **switch | variables)
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise UserError(f"{self.name} cannot render this conversation: {get_first_line(error)}") from error

    @cached_property
    def identity_sentence(self) -> str | None:
        """The template's default system prompt, such as "You are Qwen...", or None if it has none."""
        before, marker, after = self._probe_with_system.partition(_SYSTEM)
        if not marker or not self.probe_prompt.startswith(before):
            return None
        # Compare suffixes to find where the sentence ends: OLMo 3 Think adds extra text after explicit system messages.
        suffix = get_common_prefix(self.probe_prompt[::-1], after[::-1])
        return self.probe_prompt[len(before) : len(self.probe_prompt) - len(suffix)].strip() or None

    @cached_property
    def has_fixed_identity(self) -> bool:
        """Whether the template inserts an identity sentence even when there is a system message."""
        return re.search(r"\b(You are|Your name is)\b", self._probe_with_system) is not None

    @property
    def has_plain_system_turn(self) -> bool:
        """Whether the template has no identity sentence, or a system message replaces it with no other text added."""
        is_replaced = self.probe_prompt.endswith(self._after_system)
        return not self.identity_sentence or (is_replaced and not self._has_system_metadata)

    @cached_property
    def _has_system_metadata(self) -> bool:
        """Whether the system turn has text besides the identity sentence, such as SmolLM3's date and reasoning mode."""
        preamble = self.probe_prompt.partition(PROBE_QUESTION)[0].replace(self.identity_sentence or "", "")
        return len(preamble.split()) > _MAX_MARKER_WORDS

    @cached_property
    def _probe_with_system(self) -> str:
        """A test prompt rendered with a system message, or "" if the template rejects or drops system messages."""
        try:
            rendered = self.render([_SYSTEM_TURN, *PROBE_TURNS])
        except UserError:
            return ""
        return rendered if _SYSTEM in rendered else ""

    @property
    def _after_system(self) -> str:
        return self._probe_with_system.partition(_SYSTEM)[2]

    def _render_without_identity(self, sentence: str, turns: Sequence[Turn]) -> str:
        if self._has_system_metadata:
            return self.render(turns).replace(sentence, "", 1)
        opening, _, rest = self.render([_SYSTEM_TURN, *turns]).partition(_SYSTEM)
        closing = self._system_turn_closing
        if closing is None or not rest.startswith(closing):
            raise UserError(f"{self.name} requires a system turn. Pass --identity auto or --system.")
        rest, bos = rest[len(closing) :], self._tokenizer.bos_token or ""
        # Restore the BOS token that was removed with the system turn, unless `rest` already starts with one.
        return bos + rest if opening.startswith(bos) and not rest.startswith(bos) else rest

    @cached_property
    def _system_turn_closing(self) -> str | None:
        """The delimiter that closes a system turn, or None if it cannot be detected."""
        try:
            suffix = self.render([_SYSTEM_TURN], False).partition(_SYSTEM)[2]
        except UserError:
            return None
        endings = (suffix, suffix.removesuffix(self._tokenizer.eos_token or ""))
        return next((ending for ending in endings if self._after_system.startswith(ending)), None)


def get_default_template(tokenizer: Any) -> Template | None:
    if not tokenizer.chat_template:
        return None
    return Template(tokenizer.get_chat_template(), f"The chat template of {tokenizer.name_or_path}")


def get_common_prefix(first: str, second: str) -> str:
    return "".join(char for char, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _pin_date(source: str) -> str:
    """Return template `source` with `strftime_now` redefined to always format PINNED_DATE.

    The replacement is a Jinja macro, because a Python function passed to the template would become a string.
    """
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[A-Za-z]", source)))
    filters = "".join(f"|replace({code!r}, {PINNED_DATE.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
