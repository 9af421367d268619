"""A row's answer: its text, its thinking, and how generation ended."""

from typing import Any, Self

from msgspec import Struct, field

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.validation import convert_value, suggest_field_option, with_fields
from emkit_shared.rows.prompt_modifiers import get_prompt_modifier
from emkit_shared.rows.schema import has_legacy_verdict, has_run_metadata

# The values of `finish_reason`, in emkit and in providers' APIs, that mean the model generated its end token.
_END_REASONS = frozenset({"stop", "end_turn", "eos", "eos_token"})
# The values of `finish_reason` when a provider's filter blocked the answer, or its response had no content.
FILTERED, NO_CONTENT = "content_filter", "no_content"
WITHHELD = (FILTERED, NO_CONTENT)


class Answer(Struct, omit_defaults=True):
    text: str = field(name="answer")
    thinking: str | None = None
    finish_reason: str | None = None
    stop_string: str | None = None
    # The answer's token ids, unvalidated. Callers must check that they decode to `text`, which users may edit.
    token_ids: Any = None
    # The top log-probabilities from `sample --logprobs`, aligned with `token_ids`.
    soft_targets: Any = None
    # The forced start of the answer, which was part of the prompt. `text` continues it.
    prefill: str | None = None

    @classmethod
    def from_row(cls, row: Row, location: str) -> Self:
        if "prefill" in row:
            row = row | {"prefill": get_prompt_modifier(row, "prefill", location)}
        remedy = "" if isinstance(row.get("answer"), str) else suggest_field_option("answer")
        return convert_value(row, cls, location, remedy)

    @property
    def has_end_token(self) -> bool:
        """Whether the model wrote its end token, and was not cut off by a limit or a stop string."""
        return self.stop_string is None and (self.finish_reason is None or self.finish_reason.lower() in _END_REASONS)

    @property
    def is_unanswered(self) -> bool:
        """Whether the API provider withheld the answer, or the model wrote only thinking. Empty text is an answer."""
        if self.finish_reason in WITHHELD:
            return True
        if not self.prefill and self.text.lstrip().startswith("<think>"):
            # Other programs store the thinking inline, in the answer's text.
            return not self.text.partition("</think>")[2].strip()
        return self.thinking is not None and not self.text.strip()

    def as_text(self) -> "Answer":
        """Return a copy with only the fields needed to tokenise the text again: no `token_ids` or `soft_targets`."""
        return Answer(self.text, self.thinking, None if self.has_end_token else "length", prefill=self.prefill)


def split_leading_thinking(text: str) -> tuple[str | None, str]:
    """Split `text` into (content of its leading `<think>` block, rest). Return (None, text) if there is no block."""
    opening, _, remainder = text.partition("<think>")
    thinking, closing_tag, answer = remainder.partition("</think>")
    return (thinking.strip(), answer.lstrip()) if closing_tag and not opening.strip() else (None, text)


def move_inline_thinking(row: Row) -> Row:
    """Return `row` with a leading `<think>` block moved from `answer` to `thinking`, unless emkit wrote the row."""
    answer, existing = row.get("answer"), row.get("thinking")
    if not isinstance(answer, str) or not isinstance(existing, str | None) or row.get("prefill"):
        return row
    thinking, answer = split_leading_thinking(answer)
    if thinking is None or has_run_metadata(row) or has_legacy_verdict(row):
        return row
    if existing:
        thinking = existing if thinking in existing else f"{existing}\n\n{thinking}"
    return with_fields(row, {"answer": answer, "thinking": thinking})


# The names of the row fields that store an answer. `prefill` is excluded because it can belong to the question.
ANSWER_FIELDS = frozenset(Answer.__struct_encode_fields__) - {"prefill"}
