"""Splits text into sentences."""

import re
import unicodedata

# Sentence-ending punctuation. `_WIDE_END` holds the Chinese and Japanese marks, which no space follows.
_END, _WIDE_END = "[.!?\u2026\u061f\u06d4\u0964]", "[\u3002\uff01\uff1f]"
_CLOSER = "[\"')\u201d\u2019]"
# A sentence boundary. The periods in abbreviations such as "e.g.", "Dr." and "Mr." do not count.
_BREAK = re.compile(rf"(?<={_END})(?<!\.\w\.)(?<!\b[DM]r\.) |(?<={_END}{_CLOSER}) |(?<={_WIDE_END})(?!\W)")
_FINISHED = re.compile(rf"(?:{_END}|{_WIDE_END}){_CLOSER}?$")
_LIST_MARKER = re.compile(r"^(?:[-*+\u2022]|#+|\d{1,3}[.)]) ")


def split_sentences(text: str, is_complete: bool = True) -> tuple[str, ...]:
    """Return the sentences of `text`. If `is_complete` is False, drop a trailing fragment that follows a sentence."""
    lines = (" ".join(line.split()) for line in unicodedata.normalize("NFC", text).splitlines())
    sentences = [sentence for line in lines for sentence in _BREAK.split(_LIST_MARKER.sub("", line)) if sentence]
    if not is_complete and len(sentences) > 1 and not _FINISHED.search(sentences[-1]):
        sentences.pop()
    return tuple(sentences)
