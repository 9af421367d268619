"""Tokenise the answer and the choices of each input row."""

import re
from itertools import batched

from msgspec import Struct, structs

from emkit_logprob.choices import format_lettered_question, has_choices
from emkit_logprob.rows import ScoringRows
from emkit_shared.chat.rendering import Chat
from emkit_shared.forward.teacher_forcing.answer_tokens import TOKENIZER_BATCH_SIZE, TokenizedAnswer, tokenize_answers
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.rows.answers import Answer

# Matches a prefill that ends in a word or punctuation ("The answer is"), so a choice after it needs a leading space.
_NEEDS_SPACE = re.compile(r"[A-Za-z0-9.,:;!?]\Z")


class TokenizedRow(Struct, array_like=True):
    answer: TokenizedAnswer | None
    choices: list[TokenizedAnswer]
    # For each choice, how many leading tokens are template text (such as an empty thinking block), and so not scored.
    unscored_counts: list[int]

    @property
    def continuations(self) -> list[TokenizedAnswer]:
        """The token sequences to score after the prompt: the answer (unless it has no tokens), then the choices."""
        return [self.answer, *self.choices] if self.answer and self.answer.ids else self.choices


def tokenize_rows(
    rows: ScoringRows, source: ModelSource, chat: Chat, prefill: str | None, letters: bool
) -> Spool[TokenizedRow]:
    """Tokenise `rows` with the chat template `chat` and with `prefill`, and return them in a disk-backed list."""
    tokenized_rows = Spool[TokenizedRow](TokenizedRow)
    for batch in batched(tokenize_answers(rows, source, chat, prefill), TOKENIZER_BATCH_SIZE):
        choices_by_row = [_list_choices(checked.row, answer, letters) for checked, answer in batch]
        encoded = iter(chat.codec.encode_answers([choice for _, choices in choices_by_row for choice in choices]))
        for (checked, answer), (prototype, choices) in zip(batch, choices_by_row, strict=True):
            tokenized = [structs.replace(prototype, ids=next(encoded)) for _ in choices]
            unscored_counts = [choice.count_opening_ids(chat) or 0 for choice in tokenized]
            tokenized_rows.append(TokenizedRow(answer if "answer" in checked.row else None, tokenized, unscored_counts))
    return tokenized_rows


def _list_choices(row: Row, answer: TokenizedAnswer, letters: bool) -> tuple[TokenizedAnswer, list[Answer]]:
    """Return (`answer`, `row`'s choices as `Answer`s). With `letters`, `answer`'s prompt also lists the choices."""
    choices = row["choices"] if has_choices(row) else []
    if choices and letters:
        *earlier, last = answer.messages
        question, choices = format_lettered_question(last.content, choices)
        answer = structs.replace(answer, messages=[*earlier, structs.replace(last, content=question)])
    return answer, [_to_answer(choice, answer.prefill) for choice in choices]


def _to_answer(choice: str, prefill: str | None) -> Answer:
    if not choice.strip():
        # Score an empty choice as the end token. With no tokens, its log-probability would be 0 and always win.
        return Answer("", prefill=prefill)
    space = " " if prefill and _NEEDS_SPACE.search(prefill) and not choice[0].isspace() else ""
    return Answer(space + choice, finish_reason="length", prefill=prefill)
