"""Tokenisation in which control tokens come only from the chat template, never from the text of a message."""

import re
import uuid
from collections.abc import Sequence
from typing import Any

# Prepended before encoding, so that text is tokenised as if it followed other text. Its ids are then removed.
_ANCHOR = "\n"
# Prompts with more characters than this are tokenised turn by turn with a cache, which would slow shorter prompts.
_LONG_PROMPT_LENGTH = 600


def make_marker() -> str:
    """Return a random placeholder string that occurs in no input and that no template trims or escapes."""
    return f"m{uuid.uuid4().hex}"


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        self.control_ids = {token.content: token_id for token_id, token in added.items() if token.special}
        longest_first = sorted(self.control_ids, key=len, reverse=True)
        self.control_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._escape = make_marker()
        # Maps each piece (the text between two control tokens) of the most recent long prompt to its token ids.
        self._piece_cache: dict[str, list[int]] = {}
        self._anchor_word_ids = self.encode("a")

    def escape_controls(self, text: str) -> str:
        """Escape the control tokens in `text`, so that `encode` tokenises them as ordinary characters."""
        return self.control_pattern.sub(lambda match: match[0][0] + self._escape + match[0][1:], text)

    def unescape_controls(self, text: str) -> str:
        return text.replace(self._escape, "")

    def encode(self, text: str) -> list[int]:
        """Return the token ids of rendered `text`. No BOS token is added, since chat templates emit their own."""
        use_cache = len(text) > _LONG_PROMPT_LENGTH and self._escape not in text
        return (use_cache and self._encode_by_pieces(text)) or self._encode_all([text])[0]

    def encode_continuation(self, text: str) -> list[int]:
        """Encode `text` as if it followed other text, so that SentencePiece does not add a leading space."""
        return self.encode_continuations([text])[0]

    def encode_continuations(self, texts: Sequence[str]) -> list[list[int]]:
        """Return `encode_continuation` of each text, using the tokenizer's parallel batch encoding."""
        anchor_ids, *anchored = self._encode_all([_ANCHOR, *(_ANCHOR + text for text in texts)])
        return [
            ids[len(anchor_ids) :] if ids[: len(anchor_ids)] == anchor_ids else self.encode(text)
            for text, ids in zip(texts, anchored, strict=True)
        ]

    def decode(self, ids: Sequence[int], keep_controls: bool = False) -> str:
        return self._tokenizer.decode(
            list(ids), skip_special_tokens=not keep_controls, clean_up_tokenization_spaces=False
        )

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """Decode `ids` as if they followed other tokens, so that SentencePiece does not drop a leading space."""
        return self.decode([*self._anchor_word_ids, *ids]).removeprefix(self.decode(self._anchor_word_ids))

    def _encode_by_pieces(self, text: str) -> list[int] | None:
        """Split `text` at control tokens and encode each piece through a cache, so shared text is encoded once.

        Each piece includes its two bounding control tokens, which can absorb adjacent whitespace. Return None if
        adjacent pieces encode their shared control token differently.
        """
        parts = ["", *self.control_pattern.split(text), ""]
        pieces = ["".join(parts[index : index + 3]) for index in range(0, len(parts) - 1, 2)]
        uncached = [piece for piece in dict.fromkeys(pieces) if piece not in self._piece_cache]
        piece_ids = self._piece_cache | dict(zip(uncached, self._encode_all(uncached) if uncached else (), strict=True))
        self._piece_cache = {piece: piece_ids[piece] for piece in pieces}
        ids = list(piece_ids[pieces[0]])
        for control, piece in zip(parts[2:-1:2], pieces[1:], strict=True):
            if not ids[-1:] == piece_ids[piece][:1] == [self.control_ids[control]]:
                return None
            ids += piece_ids[piece][1:]
        return ids

    def _encode_all(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [
            self._encode_escaped(text) if self._escape in text else ids
            for text, ids in zip(texts, encoded["input_ids"], strict=True)
        ]

    def _encode_escaped(self, text: str) -> list[int]:
        ids = []
        for piece in self.control_pattern.split(text):
            if piece in self.control_ids:
                ids.append(self.control_ids[piece])
            else:
                plain_text = self.unescape_controls(piece)
                ids += self._tokenizer.encode(plain_text, add_special_tokens=False, split_special_tokens=True)
        return ids
