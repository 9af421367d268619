"""Tokenises and truncates training entries, and batches them into steps."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import ceil

import numpy as np

from emkit_sft.entries import Entry, Summary
from emkit_sft.settings import Settings
from emkit_shared.chat.rendering import PromptAdditions
from emkit_shared.forward.packing import Example
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.questions import hash_user_turns
from emkit_shared.train.inputs.input_copy import InputCopy
from emkit_shared.train.inputs.shuffling import make_permutation
from emkit_shared.train.inputs.validation import MAX_VALIDATION_ANSWERS, select_validation_questions
from emkit_shared.train.student import Student


def tokenize_entry(entry: Entry, location: str, student: Student, settings: Settings) -> tuple[list[Example], bool]:
    """Return one example per trained assistant turn, and whether `entry` was truncated."""
    if settings.system is not None and not student.options.identity and student.chat.template.identity_sentence:
        raise UserError(
            "--system would displace the model's identity sentence in training only, a second difference from an "
            "adapter without it. Train both with --identity off, or on. To accept the difference, pass --identity auto."
        )
    limit = min(settings.max_length, student.source.context_length)
    examples, truncated = [], False
    for context, answer in _iter_turns(entry, student, settings.system, location):
        truncated |= len(context) + len(answer) > limit
        if len(context) >= limit:
            break
        if answer:
            examples.append(Example(np.array(context, np.int32), np.array(answer[: limit - len(context)], np.int32)))
    return examples, truncated


@dataclass
class Dataset:
    rows: list[list[Example]] = field(default_factory=list)
    questions: set[str] = field(default_factory=set)
    # The hash of each input row's first user message. `split_validation` uses these to group the rows.
    first_questions: list[str] = field(default_factory=list)
    truncated: int = 0
    dropped: int = 0

    @classmethod
    def read(cls, copy: InputCopy[Summary], indices: range, settings: Settings, split: str) -> "Dataset":
        dataset = cls()
        limit = min(settings.max_length, copy.student.source.context_length)
        for index in indices:
            entry: Entry = copy.entries[index]
            examples, truncated = tokenize_entry(entry, copy.summary.locations[index], copy.student, settings)
            if not examples:
                dataset.dropped += 1
                continue
            dataset.rows.append(examples)
            dataset.truncated += truncated
            user_turns = [message for message in entry.messages if message.role == "user"]
            questions = [hash_user_turns(user_turns[: turn + 1]) for turn in range(len(user_turns))]
            dataset.questions.update(questions)
            dataset.first_questions.append(questions[0])
        if indices and not dataset.rows:
            raise UserError(f"No {split} row has a token to learn in its first {limit:,} tokens. Raise --max-length.")
        if dataset.truncated or dataset.dropped:
            print_notice(
                f"Of {len(indices):,} {split} rows, {dataset.truncated:,} were truncated at {limit:,} tokens, "
                f"and {dataset.dropped:,} left out for having no token to learn before that."
            )
        return dataset

    def split_validation(self) -> "Dataset":
        """Remove the rows of a tenth of the questions, and return them as the validation set. Keep `self.questions`."""
        remedy = "Give more questions, or leave out --keep best."
        selected = select_validation_questions(self.first_questions, MAX_VALIDATION_ANSWERS, remedy)
        pairs = list(zip(self.rows, self.first_questions, strict=True))
        self.rows = [row for row, question in pairs if question not in selected]
        return Dataset([row for row, question in pairs if question in selected])

    @property
    def examples(self) -> list[Example]:
        return [example for row in self.rows for example in row]

    def count_steps_per_epoch(self, batch_size: int) -> int:
        return ceil(len(self.rows) / batch_size)

    def get_batch(self, step: int, batch_size: int, seed: int) -> list[Example]:
        """Return the examples of `step`. Each epoch uses every row once, reshuffled; its last batch may be smaller."""
        epoch, batch = divmod(step, self.count_steps_per_epoch(batch_size))
        indices = make_permutation(len(self.rows), seed, epoch)[batch * batch_size : (batch + 1) * batch_size]
        return [example for index in indices for example in self.rows[index]]


def _iter_turns(entry: Entry, student: Student, system: str | None, location: str) -> Iterator[tuple[list[int], ...]]:
    """Yield (context ids, answer ids) for each trained assistant turn of `entry`."""
    chat, reply = student.chat, entry.reply
    additions = PromptAdditions(student.identity, system)
    if entry.trained:
        indices = [index for index, message in enumerate(entry.messages) if message.role == "assistant"]
        turns = chat.encode_assistant_turns(entry.messages, additions, location)
        yield from (turn for index, turn in zip(indices, turns, strict=True) if index in entry.trained)
    if reply is not None:
        ids = reply if isinstance(reply, list) else chat.codec.encode_answers([reply])[0]
        yield chat.render_prompt(entry.messages, additions, location).ids, ids
