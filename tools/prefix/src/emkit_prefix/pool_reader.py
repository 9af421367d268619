"""Converts rows of teacher answers into entries of the input copy, which is saved in --out for reruns.

An entry holds the answer's token ids and any soft targets (the teacher's top token probabilities). If the row has no
token ids, the entry holds the text. Text is tokenised on use, because a run may use only part of a large pool.
"""

from collections.abc import Callable
from typing import Self

from msgspec import Struct, field, structs

from emkit_shared.chat.rendering import Chat
from emkit_shared.model.soft_targets import SoftTargets
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.validation import get_original_fields
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.formats.datasets import with_answer
from emkit_shared.rows.identity import CompletenessTracker
from emkit_shared.rows.messages import Message, get_loss_mask
from emkit_shared.rows.prompt_modifiers import get_prompt_modifier
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import PROMPT_MODIFIERS, Run, has_run_metadata
from emkit_shared.train.inputs.input_copy import InputRows
from emkit_shared.train.student import Student

# Answers with more bytes are tokenised immediately. Shorter ones stay text, and their byte count bounds their tokens.
_MAX_TEXT_BYTES = 2000
# An upper bound on the tokens that the end token and the thinking tags add to an answer.
_MARKER_TOKENS = 24
_PROMPT_FIELDS = ("question", "question_id", "system", "messages", *PROMPT_MODIFIERS)

# A stored answer: token ids, plain text (a complete answer without thinking or prefill), or a full `Answer`.
Entry = list[int] | str | Answer


class TeacherPrompt(Struct, frozen=True, array_like=True):
    """The adapter and prompt settings that an answer was sampled with, from the row's `run`."""

    adapter: str | None
    identity: str | None
    system: str | None
    question_template: str | None = None
    # The sampling run's --prefill text, if it was moved into the answer so that the prefix learns to generate it.
    learned_prefill: str | None = None

    @classmethod
    def from_row(cls, row: Row, run: Run, location: str) -> Self:
        template = run.question_template or get_prompt_modifier(get_original_fields(row), "question_template", location)
        return cls(run.adapter, run.identity, run.system, template, None if row.get("prefill") else run.prefill)

    @property
    def key(self) -> tuple[str | None, ...]:
        """The values to hash. Omits the template and prefill if both are unset, to keep older hashes valid."""
        return structs.astuple(self)[: None if self.question_template or self.learned_prefill else 3]


class PoolPrompt(Struct):
    """One distinct prompt of the pool, in the form that is saved in the --out directory for reruns."""

    messages: list[Message]
    id: str | None
    heldout: bool
    teacher_prompt: TeacherPrompt = field(name="sampled")
    index: int = field(name="number")
    # The file and line of this prompt's first row.
    location: str = field(name="place")
    # An upper bound on the token count of this prompt's answers.
    max_answer_tokens: int = field(name="longest")


class Summary(Struct, rename={"is_filtered": "is_selection"}):
    prompts: list[PoolPrompt]
    runs: list[list[int]]  # (prompt index, count) for each sequence of consecutive answers to the same prompt.
    layout: str  # A hash of `prompts` and `runs`, used in the job id.
    empty: int  # The number of answers that were dropped because they have no tokens.
    # Whether some `sample --logprobs` rows are missing. If so, token probabilities are ignored: they undo filtering.
    is_filtered: bool = False
    soft: int = 0  # The number of answers, excluding --eval, with usable teacher token probabilities.
    unusable: int = 0  # The number of answers, excluding --eval, with teacher token probabilities but no token ids.


def write_entries(student: Student, rows: InputRows, write: Callable[[Entry], None]) -> Summary:
    prompts: dict[str, PoolPrompt] = {}
    runs: list[list[int]] = []
    empty_count = soft_count = unusable_count = 0
    previous_fields = None
    completeness = CompletenessTracker()
    soft_target_jobs: set[str | None] = set()
    for is_heldout, (location, raw_row, run, condition_key) in rows:
        row = with_answer(raw_row, location)
        if row is not raw_row and not get_loss_mask(raw_row["messages"], location)[-1]:
            raise UserError(f"{location}: the last message has 'weight' 0, so it has no answer to learn. Remove it.")
        answer = Answer.from_row(row, location)
        answer = student.chat.codec.prepare_training_answer(answer, location, has_run_metadata(row))
        entry, length = _make_entry(answer, student.chat)
        if not is_heldout:
            completeness.add(condition_key.condition, run)
        if answer.soft_targets is not None and not is_heldout:
            soft_target_jobs.add(run.job)
            if answer.token_ids:
                SoftTargets.from_field(answer.soft_targets, length, student.source.config.vocab_size, location)
                entry = Answer("", token_ids=answer.token_ids, soft_targets=answer.soft_targets)
                soft_count += 1
            else:
                unusable_count += 1
        if not length:
            empty_count += 1
            continue
        prompt_fields = (is_heldout, run, *map(row.get, _PROMPT_FIELDS))
        if prompt_fields != previous_fields:
            question = Question.from_row(row, location)
            teacher_prompt = TeacherPrompt.from_row(row, run, location)
            identity = {"messages": question.messages, "id": question.id, "heldout": is_heldout}
            key = hash_json(identity | {"sampled": teacher_prompt.key})
            new = PoolPrompt(question.messages, question.id, is_heldout, teacher_prompt, len(prompts), location, 0)
            prompt = prompts.setdefault(key, new)
            previous_fields = prompt_fields
            if not runs or runs[-1][0] != prompt.index:
                runs.append([prompt.index, 0])
        runs[-1][1] += 1
        prompt.max_answer_tokens = max(prompt.max_answer_tokens, length)
        write(entry)
    layout = hash_json([list(prompts), runs])
    is_filtered = completeness.has_incomplete_job(soft_target_jobs)
    return Summary(list(prompts.values()), runs, layout, empty_count, is_filtered, soft_count, unusable_count)


def _make_entry(answer: Answer, chat: Chat) -> tuple[Entry, int]:
    """Return the entry for `answer`, and an upper bound on its token count."""
    if answer.token_ids is not None:
        return answer.token_ids, len(answer.token_ids)
    byte_count = len(answer.text.encode()) + len((answer.thinking or "").encode())
    if not 0 < byte_count <= _MAX_TEXT_BYTES:
        (ids,) = chat.codec.encode_answers([answer])
        return ids, len(ids)
    is_plain_text = answer.has_end_token and answer.thinking is None and not answer.prefill
    max_tokens = byte_count + len(chat.codec.markers.opening.encode()) + _MARKER_TOKENS
    return answer.text if is_plain_text else answer.as_text(), max_tokens
