"""Validation of a row's `token_ids` against its text and the model's vocabulary."""

from array import array
from collections.abc import Iterable, Iterator

from emkit_shared.chat.rendering import Chat
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.identity import CheckedRow
from emkit_shared.rows.prompt_modifiers import get_prompt_modifier


class _TokenTextCache(dict[int, str]):
    """Caches the text of each token id, including any leading space. An id is decoded on first access."""

    def __init__(self, source: ModelSource, chat: Chat) -> None:
        self._chat, self._vocab_size, self._anchor_ids = chat, source.config.vocab_size, chat.encode_text("a")

    def __missing__(self, token: int) -> str:
        if token >= self._vocab_size:
            raise OverflowError
        text = self._chat.encoder.decode([*self._anchor_ids, token], keep_controls=self._chat.codec.keep_controls)
        return self.setdefault(token, text.removeprefix("a"))


def drop_stale_token_ids(rows: Iterable[CheckedRow], source: ModelSource, chat: Chat) -> Iterator[CheckedRow]:
    """Yield `rows`, deleting `token_ids` that come from another tokenizer or do not decode to the row's text."""
    token_texts, end_ids, first_mismatch = _TokenTextCache(source, chat), source.get_end_ids(chat), None
    for checked in rows:
        row, ids = checked.row, checked.row.get("token_ids")
        if ids is not None and checked.run.tokenizer != source.tokenizer_hash:
            del row["token_ids"]
        elif ids is not None:
            try:
                array("I").fromlist(ids)  # Raises unless `ids` is a list of non-negative integers.
                has_end_token = bool(ids) and ids[-1] in end_ids
                answer_ids = ids[:-1] if has_end_token else ids
                joined = "".join(map(token_texts.__getitem__, answer_ids))
            except (TypeError, OverflowError) as error:
                raise UserError(f"{checked.location}: 'token_ids' must be a list of this model's token ids.") from error
            # Check that the ids match the row's text. Try joining cached token texts first, as a full decode is slower.
            prefilled = bool(get_prompt_modifier(row, "prefill", checked.location))
            if not (
                _matches_row(row, has_end_token, *chat.codec.split_thinking(joined, prefilled))
                or _matches_row(row, has_end_token, *chat.codec.decode_answer(answer_ids, prefilled))
            ):
                del row["token_ids"]
                first_mismatch = first_mismatch or checked.location
        yield checked
    if first_mismatch:
        print_notice(f"Retokenising rows whose token_ids do not decode to their text. The first is {first_mismatch}.")


def _matches_row(row: Row, has_end_token: bool, thinking: str | None, text: str) -> bool:
    if stop := row.get("stop_string"):
        text = text.partition(str(stop))[0]
    elif row.get("finish_reason") == ("length" if has_end_token else "stop"):
        return False
    return (row.get("thinking"), row.get("answer")) == (thinking, text)
