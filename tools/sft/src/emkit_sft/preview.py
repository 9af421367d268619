"""`sft --dry-run`: renders each row from the exact token ids that training would use."""

from collections.abc import Iterator
from itertools import groupby

from emkit_sft.dataset import tokenize_entry
from emkit_sft.entries import build_entry
from emkit_sft.settings import Settings
from emkit_sft.warm_start import resolve_warm_start
from emkit_shared.chat.rendering import Chat
from emkit_shared.forward.packing import Example
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.train.inputs.input_copy import read_input
from emkit_shared.train.options import JobOptions

OPEN, CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"

# (token id, whether the loss covers the token) pairs.
MarkedTokens = list[tuple[int, bool]]


def preview_rows(options: JobOptions, settings: Settings, adapter: str | None) -> Iterator[Row]:
    options, settings, initial = resolve_warm_start(adapter, options, settings)
    student, rows = read_input(options, initial.provenance.model if initial else None)
    for is_heldout, (location, row, *_) in rows:
        examples, truncated = tokenize_entry(build_entry(row, location, student), location, student, settings)
        sequences = _join_examples(examples)
        yield {
            "row": location,
            "split": "eval" if is_heldout else "train",
            "status": "dropped" if not examples else "cut" if truncated else "whole",
            "tokens": sum(map(len, sequences)),
            "learned_tokens": sum(len(example.answer) for example in examples),
            "learned": [student.chat.encoder.decode(list(example.answer), keep_controls=True) for example in examples],
            "text": "\n\n".join(_format_sequence(sequence, student.chat) for sequence in sequences),
        }


def _join_examples(examples: list[Example]) -> list[MarkedTokens]:
    """Merge per-turn `examples` into token sequences. Start a new one if a context does not extend the previous one."""
    sequences: list[MarkedTokens] = []
    for example in examples:
        context = list(map(int, example.context))
        if not sequences or [token for token, _ in sequences[-1]] != context[: len(sequences[-1])]:
            sequences.append([])
        sequences[-1] += [(token, False) for token in context[len(sequences[-1]) :]]
        sequences[-1] += [(int(token), True) for token in example.answer]
    return sequences


def _format_sequence(sequence: MarkedTokens, chat: Chat) -> str:
    text = ""
    for is_trained, group in groupby(sequence, lambda pair: pair[1]):
        piece = chat.encoder.decode([token for token, _ in group], keep_controls=True)
        text += f"{OPEN}{piece}{CLOSE}" if is_trained else piece
    return text
