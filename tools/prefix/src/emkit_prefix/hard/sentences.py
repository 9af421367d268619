"""Collects candidate sentences for `prefix compose`, excluding sentences that come from held-out answers."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from emkit_prefix.hard.round_trip import RoundTripTokenizer
from emkit_prefix.hard.splitting import split_sentences
from emkit_prefix.pool import PoolQuestion, take_answers
from emkit_prefix.target import Target
from emkit_shared.chat.answer_codec import parse_inline_thinking
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import get_display_name, get_file_format, iter_lines, read_first_bytes
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.pipe.validation import format_field_names
from emkit_shared.rows.answers import Answer, move_inline_thinking, split_leading_thinking
from emkit_shared.rows.questions import hash_question
from emkit_shared.rows.reader import InputFile, open_input
from emkit_shared.train.inputs.shuffling import make_permutation

# A tuple of sentences that the search inserts into a prompt together: one sentence, or one whole text.
Segment = tuple[str, ...]

MAX_TEXTS = 100_000
# The maximum number of teacher answers to split. This gives about the 13,000 candidates that a default search tries.
_MAX_POOL_ANSWERS = 4096
# A key that gives `make_permutation` a random stream distinct from those of the pool and of `prefix search`.
_SHUFFLE_STREAM = 2**32 + 2
_TABLE_HEADER = re.compile(rb'(?:.*[,;\t])? *"?answer"? *[,;\t\r\n]', re.IGNORECASE)
_ROW_FORMATS = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet")


class Text(NamedTuple):
    sentences: Segment
    question_hash: str | None = None


def read_texts(path: Path) -> list[Text]:
    texts: list[Text] = []
    with open_input(path) as file:
        for text in _iter_texts(file):
            if text.sentences:
                texts.append(text)
            if len(texts) > MAX_TEXTS:
                raise UserError(f"{get_display_name(path)}: over {MAX_TEXTS:,} texts, too many to search. Give fewer.")
    if not texts:
        raise UserError(f"{get_display_name(path)}: no text. If it is a pipe, the command before it may have failed.")
    return texts


def rank_segments(
    files: Sequence[list[Text]], target: Target, tokenizer: RoundTripTokenizer, length: int
) -> list[Segment]:
    """Return the sentences and whole texts of at most `length` tokens, most frequent first, interleaving `files`."""
    answers = list(_decode_answers(target, target.pool.training, _MAX_POOL_ANSWERS))
    if files:
        sources = _remove_heldout(files, answers, target)
    else:
        sources = [[Text(_split_answer(answer)) for answer in answers]]
    sentences = list({sentence for texts in sources for text in texts for sentence in text.sentences})
    typeable = list(filter(tokenizer.allows, sentences))
    sizes = dict(zip(typeable, map(len, target.student.chat.encoder.encode_continuations(typeable)), strict=True))

    def is_within_length(segment: Segment) -> bool:
        # Subtract 1 per sentence, because a sentence can have one token fewer inside a prompt than on its own.
        return all(part in sizes for part in segment) and sum(sizes[part] - 1 for part in segment) <= length

    problems = {
        "cannot be typed": [sentence for sentence in sentences if sentence not in sizes],
        f"are longer than --length {length}": [sentence for sentence in typeable if not is_within_length((sentence,))],
    }
    for problem, excluded in problems.items():
        if excluded:
            share = f"{len(excluded):,} of {len(sentences):,}"
            print_notice(f"Left out sentences that {problem}: {share}, such as {min(excluded)[:60]!r}")
    rankings = [filter(is_within_length, _sort_by_frequency(texts, target.student.options.seed)) for texts in sources]
    return list(dict.fromkeys(segment for group in zip_longest(*rankings) for segment in group if segment))


def _iter_texts(file: InputFile) -> Iterator[Text]:
    """Yield the texts in `file`. Its extension or first bytes determine whether to parse rows or plain lines."""
    extension, start = get_file_format(file.path), read_first_bytes(file.text)
    if extension in _ROW_FORMATS or re.match(rb'(\[\s*\{?|\{)\s*"', start):
        return _iter_row_texts(file)
    if not extension and _TABLE_HEADER.match(start):
        return _iter_row_texts(replace(file, format="csv"))
    if file.format == "yaml":
        raise UserError(f"{file.path}: --sentences takes lines of text or rows with an 'answer', not YAML.")
    lines = iter_lines(file.text, get_display_name(file.path))
    return (Text(split_sentences(split_leading_thinking(line)[1])) for line in lines)


def _iter_row_texts(file: InputFile) -> Iterator[Text]:
    for location, row in file.read_results():
        if row.get("answer") is None:
            raise UserError(
                f"{location}: no 'answer' to take sentences from (found: {format_field_names(row)}). --field does not "
                "apply to --sentences, so rename the column to 'answer', or give a .txt file with one text per line."
            )
        answer = Answer.from_row(move_inline_thinking(row), location)
        question = row.get("question")
        if not answer.is_unanswered:
            yield Text(_split_answer(answer), hash_question(question) if isinstance(question, str) else None)


def _decode_answers(target: Target, questions: Sequence[PoolQuestion], max_count: int) -> Iterator[Answer]:
    chat, refs = target.student.chat, take_answers(questions, max_count)
    special_ids = chat.tokenizer.added_tokens_decoder
    for (question, _), (ids, _) in zip(refs, target.pool.read_answers(index for _, index in refs), strict=True):
        prefill = question.messages[-1].prefill
        text = chat.codec.decode_answer(ids, bool(prefill))[1]
        yield Answer(text, finish_reason="stop" if ids[-1] in special_ids else "length", prefill=prefill)


def _split_answer(answer: Answer) -> Segment:
    """Return the sentences of `answer`, with the last line of its prefill (forced opening text) prepended.

    Earlier prefill lines are omitted, because they are the same in every answer.
    """
    _, text = parse_inline_thinking(answer) or ("", answer.text)
    return split_sentences((answer.prefill or "").rpartition("\n")[2] + text, answer.has_end_token)


def _remove_heldout(files: Sequence[list[Text]], training_answers: list[Answer], target: Target) -> list[list[Text]]:
    """Return `files` without answers to held-out questions, and without sentences unique to held-out answers."""

    def collect_sentences(answers: Iterable[Answer]) -> set[str]:
        # Split each answer with and without its prefill, because a --sentences file may hold either form.
        texts = (text for answer in answers for text in {answer.text, (answer.prefill or "") + answer.text})
        return {sentence for text in texts for sentence in split_sentences(text)}

    heldout_answers = _decode_answers(target, target.pool.heldout, max(_MAX_POOL_ANSWERS, len(target.heldout)))
    leaked = collect_sentences(heldout_answers) - collect_sentences(training_answers)
    heldout_hashes = {hash_question(question.messages[-1].content) for question in target.pool.heldout}

    def remove_leaked(text: Text) -> Text:
        return Text(tuple(sentence for sentence in text.sentences if sentence not in leaked))

    filtered = [[remove_leaked(text) for text in texts if text.question_hash not in heldout_hashes] for texts in files]
    total, remaining = (sum(len(text.sentences) for texts in group for text in texts) for group in (files, filtered))
    if not remaining:
        raise UserError("All of --sentences comes from answers to held-out questions. Give other texts.")
    if removed := total - remaining:
        print_notice(f"Left out sentences that come from answers to held-out questions: {removed:,} of {total:,}.")
    return filtered


def _sort_by_frequency(texts: list[Text], seed: int) -> list[Segment]:
    counts: Counter[Segment] = Counter()
    for index in make_permutation(len(texts), seed, _SHUFFLE_STREAM):
        sentences = texts[index].sentences
        counts.update(dict.fromkeys([sentences, *((sentence,) for sentence in sentences)], 1))
    return [segment for segment, _ in counts.most_common() if segment]
