"""The `Chat` class, which every tool uses to encode conversations as token ids and to decode answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from emkit_shared.chat.answer_codec import AnswerCodec, get_trailing_spaces
from emkit_shared.chat.encoder import Encoder, make_marker
from emkit_shared.chat.markers import GEMMA_TAGS
from emkit_shared.chat.template import SEPARATOR, ChatTemplate, Turn
from emkit_shared.chat.template_files import Template
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.messages import Message
from emkit_shared.rows.prompt_modifiers import fill_question, resolve_override

_PREFIX_MARKER = make_marker()


def make_soft_token_ids(count: int) -> list[int]:
    """Return placeholder token ids for a soft prefix of `count` vectors. Vector k has the id -1 - k."""
    return list(range(-1, -1 - count, -1))


@dataclass(frozen=True)
class PromptAdditions:
    """The changes that a condition makes to a prompt: system-turn content, a question template and a prefill."""

    identity: str = "auto"
    system: str | None = None
    hard_prefix: str | None = None
    # The number of vectors in the soft prefix.
    soft_length: int = 0
    question_template: str | None = None
    prefill: str | None = None

    def apply_modifiers(self, messages: Sequence[Message], location: str) -> tuple[list[Message], str | None]:
        """Return (`messages` with the question template applied, prefill). The row or `self` may set either value."""
        *earlier, last = messages
        template = resolve_override("question_template", last.question_template, self.question_template, location)
        question = Message(last.role, fill_question(template, last.content, location), last.thinking)
        return [*earlier, question], resolve_override("prefill", last.prefill, self.prefill, location)


@dataclass(frozen=True)
class Prompt:
    text: str
    # The prompt's token ids. Each vector of a soft prefix has a negative placeholder id.
    ids: list[int]
    # "on" if the prompt contains the template's identity sentence (its default system prompt), else "off".
    identity: str
    # The forced start of the answer. It is in `text` and `ids`, but its trailing spaces are tokenised with the answer.
    prefill: str | None = None


class Chat:
    def __init__(self, tokenizer: Any, thinking: bool | None = None, template: Template | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, thinking, template)
        self.encoder = Encoder(tokenizer)
        self.codec = AnswerCodec(tokenizer, self.template, self.encoder)
        self.end_id = self.codec.end_id

    @cached_property
    def hash(self) -> str:
        """The template's hash, stored as `run.template`. It gets a salt if older releases rendered it differently."""
        markers, source = self.codec.markers, self.template.source
        is_revised = markers.header or markers.reasoning == GEMMA_TAGS or not self.template.has_plain_system_turn
        return hash_json([source, "revised"] if is_revised else source)

    @cached_property
    def training_hash(self) -> str:
        """The template's hash for training and scoring job ids. A salt marks templates whose answer tokens changed."""
        markers = self.codec.markers
        return hash_json([self.hash, "revised"]) if markers.needs_answer_rewrite or markers.next_turn else self.hash

    def render_prompt(self, messages: Sequence[Message], additions: PromptAdditions, location: str) -> Prompt:
        """Render `messages`, which end with a user turn, as a prompt for generation.

        The system turn has, in order: identity sentence, the row's system text, the condition's system text, prefix.
        """
        has_fixed_identity, name = self.template.has_fixed_identity, self.template.name
        if additions.identity == "off" and has_fixed_identity:
            raise UserError(f"{name} always includes the identity sentence. Use --identity auto, not off.")
        if additions.identity == "on" and not (self.template.identity_sentence or has_fixed_identity):
            raise UserError(f"{name} has no identity sentence for --identity on. Use auto or off.")
        messages, prefill = additions.apply_modifiers(messages, location)
        turns = [self._make_turn(message) for message in messages]
        parts = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        added_texts = (additions.system, additions.hard_prefix)
        parts += [self.encoder.escape_controls(text) for text in added_texts if text is not None]
        if additions.soft_length:
            parts.append(_PREFIX_MARKER)
        needs_identity = additions.identity == "on" or (additions.identity == "auto" and not parts)
        if sentence := needs_identity and self.template.identity_sentence:
            parts.insert(0, sentence)
        try:
            text = self.template.render_prompt(SEPARATOR.join(filter(None, parts)) if parts else None, turns)
        except UserError as error:
            raise UserError(f"{location}: {error}") from error
        if additions.soft_length and text.count(_PREFIX_MARKER) != 1:
            raise UserError(f"{location}: cannot insert a soft prefix: the template drops or repeats the system text.")
        head, _, tail = text.partition(_PREFIX_MARKER)
        ids = self.encoder.encode(head) + make_soft_token_ids(additions.soft_length)
        if tail:
            ids += self.encoder.encode_continuation(tail)
        if prefill:
            stripped = prefill.removesuffix(get_trailing_spaces(prefill))
            text += self.codec.render_prefill(stripped, location)
            ids += self.codec.encode_prefill(stripped, location)
        display_text = self.encoder.unescape_controls(text).replace(_PREFIX_MARKER, "[soft prefix]")
        return Prompt(display_text, ids, "on" if sentence or has_fixed_identity else "off", prefill)

    def _make_turn(self, message: Message) -> Turn:
        turn = {"role": message.role, "content": self.encoder.escape_controls(message.content)}
        if message.thinking is None or not self.codec.markers.reasoning:
            return turn
        # Set both keys, since templates differ in which one they read. The template may still omit the thinking.
        return turn | dict.fromkeys(("thinking", "reasoning_content"), self.encoder.escape_controls(message.thinking))

    def encode_text(self, text: str) -> list[int]:
        """Encode `text` as if it followed other text. Control tokens in `text` are encoded as ordinary characters."""
        return self.encoder.encode_continuation(self.encoder.escape_controls(text))

    def encode_assistant_turns(
        self, messages: Sequence[Message], additions: PromptAdditions, location: str
    ) -> Iterator[tuple[list[int], list[int]]]:
        """Yield (prompt ids, answer ids) for each assistant message. The prompt is rendered as for sampling."""
        for index, message in enumerate(messages):
            if message.role != "assistant":
                continue
            if all(earlier.role != "user" for earlier in messages[:index]):
                raise UserError(f"{location}: an assistant message comes before any user message.")
            prompt = self.render_prompt(messages[:index], additions, location)
            answer = Answer(message.content, message.thinking, prefill=prompt.prefill)
            yield prompt.ids, self.codec.encode_answers([answer])[0]
