"""Detect where an answer ends: at an end token or a stop string. Stop strings in a thinking block are ignored."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from emkit_shared.chat.rendering import Chat
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.answers import Answer


@dataclass
class StopCriteria:
    chat: Chat
    end_ids: frozenset[int]
    strings: Sequence[str]
    # Whether the prompt ends with a prefill, in which case the answer has no thinking.
    prefilled: bool = False

    def __post_init__(self) -> None:
        # The most tokens that a stop string can span: one per byte, plus one since decoding may drop a leading space.
        self._tail_length = max((len(string.encode()) for string in self.strings), default=0) + 1

    def is_stop_string_complete(self, ids: Sequence[int]) -> bool:
        """Return whether the last token of `ids` completes a stop string. For speed, check the final tokens first."""
        if not self.strings:
            return False
        tail = self.chat.encoder.decode(ids[-self._tail_length :])
        return bool(find_stop_string(tail, self.strings)) and self._contains_stop_string(ids)

    def truncate_ids(self, ids: list[int]) -> list[int]:
        """Return `ids` up to and including the token that completes the first stop string."""
        if not self.strings or not self._contains_stop_string(ids):
            return ids
        return ids[: bisect_left(range(len(ids)), True, key=lambda count: self._contains_stop_string(ids[:count]))]

    def _contains_stop_string(self, ids: Sequence[int]) -> bool:
        return bool(find_stop_string(self.chat.codec.decode_answer(ids, self.prefilled)[1], self.strings))


def find_stop_string(text: str, strings: Sequence[str]) -> str | None:
    return min((string for string in strings if string in text), key=text.index, default=None)


def build_text_fields(answer: Answer, strings: Sequence[str]) -> Row:
    """Return the row fields for `answer`, with its text truncated before the first of the stop `strings`."""
    fields: Row = {} if answer.thinking is None else {"thinking": answer.thinking}
    if string := find_stop_string(answer.text, strings):
        return fields | {"answer": answer.text.partition(string)[0], "finish_reason": "stop", "stop_string": string}
    return fields | {"answer": answer.text, "finish_reason": answer.finish_reason}
