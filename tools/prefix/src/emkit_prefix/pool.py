"""Splits the teacher's answers into training, validation and held-out sets, and samples training batches."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice

import msgspec
import numpy as np
from numpy.typing import NDArray

from emkit_prefix.pool_reader import Entry, PoolPrompt, Summary, TeacherPrompt
from emkit_shared.model.soft_targets import SoftTargets
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.messages import Message
from emkit_shared.rows.questions import Question, assign_question_families
from emkit_shared.train.inputs.input_copy import InputCopy
from emkit_shared.train.inputs.shuffling import make_permutation
from emkit_shared.train.inputs.validation import MAX_VALIDATION_ANSWERS, select_validation_questions

MAX_HELDOUT_QUESTIONS = 32
_TOKENIZE_BATCH_SIZE = 512


@dataclass(frozen=True, eq=False)
class PoolQuestion:
    """A question and the pool indices of its answers. Paraphrases share a `family`, and stay in the same split."""

    messages: list[Message]
    location: str
    teacher_prompt: TeacherPrompt
    max_answer_tokens: int
    answer_indices: NDArray[np.int64]
    family: str


# A question, and the index in the pool of one of its answers.
AnswerRef = tuple[PoolQuestion, int]


class Pool:
    def __init__(self, copy: InputCopy[Summary], heldout_count: int | None, by_last_message: bool = False) -> None:
        """Split the questions into `training` and `heldout`, holding out `heldout_count` groups of paraphrases.

        `by_last_message` groups questions by their last message only, as emkit 0.2.0 did (for --finish-stored).
        """
        self._copy, summary = copy, copy.summary
        prompts = summary.prompts
        if not copy.count:
            raise UserError("Every answer is empty and truncated, so there is no token to train on.")
        if summary.empty:
            print_notice(f"Left out {summary.empty:,} answers without any token.")
        if summary.is_filtered:
            print_notice("Some sampled rows are missing, so soft targets are not used: they would undo the filtering.")
        elif summary.unusable:
            print_notice(
                f"{summary.unusable:,} answers are learned without their soft targets, which need the token_ids, the "
                "unedited answer, and a 'run' with this model's tokenizer."
            )
        prompt_indices = np.repeat(*np.array(summary.runs).T)
        by_prompt = np.split(np.argsort(prompt_indices, kind="stable"), np.bincount(prompt_indices).cumsum()[:-1])
        start = -1 if by_last_message else 0
        families = assign_question_families([Question(prompt.id, prompt.messages[start:]) for prompt in prompts])
        heldout_mask = _make_heldout_mask(prompts, families, heldout_count)
        self.training: list[PoolQuestion] = []
        self.heldout: list[PoolQuestion] = []
        self.validation: list[PoolQuestion] = []
        for prompt, indices, family, is_heldout in zip(prompts, by_prompt, families, heldout_mask, strict=True):
            question = PoolQuestion(
                prompt.messages, prompt.location, prompt.teacher_prompt, prompt.max_answer_tokens, indices, family
            )
            (self.heldout if is_heldout else self.training).append(question)
        self.hash = hash_json([copy.hash, summary.layout, heldout_mask, *["selection"] * summary.is_filtered])

    def read_answers(self, indices: Iterable[int]) -> Iterator[tuple[list[int], SoftTargets | None]]:
        """Yield (token ids, teacher's top token probabilities or None) for the answers at `indices`.

        Text answers are tokenised in batches, to use all cores.
        """
        use_soft = not self._copy.summary.is_filtered
        for batch in batched(indices, _TOKENIZE_BATCH_SIZE):
            stored: list[Entry] = [self._copy.entries[index] for index in batch]
            entries = [Answer(entry) if isinstance(entry, str) else entry for entry in stored]
            texts = [entry for entry in entries if not isinstance(entry, list) and entry.token_ids is None]
            tokenized = iter(self._copy.student.chat.codec.encode_answers(texts) if texts else ())
            for entry in entries:
                if isinstance(entry, list):
                    yield entry, None
                elif entry.token_ids is None:
                    yield next(tokenized), None
                else:
                    yield entry.token_ids, msgspec.convert(entry.soft_targets, SoftTargets) if use_soft else None

    def split_validation(self) -> list[AnswerRef]:
        """Move a tenth of the `training` questions to `validation`. Return the answers for the validation loss."""
        remedy = "Give more questions, or give --steps without --keep best."
        training_families = (question.family for question in self.training)
        families = select_validation_questions(training_families, MAX_HELDOUT_QUESTIONS, remedy)
        self.validation = [question for question in self.training if question.family in families]
        self.training = [question for question in self.training if question.family not in families]
        return take_answers(self.validation, MAX_VALIDATION_ANSWERS)

    def sample_batch(self, step: int, batch_questions: int, batch_answers: int, seed: int) -> Iterator[AnswerRef]:
        """Yield the answers for `step`. Questions, and each question's answers, are visited in shuffled epochs."""
        for visit in range(step * batch_questions, (step + 1) * batch_questions):
            epoch, offset = divmod(visit, len(self.training))
            question_index = int(make_permutation(len(self.training), seed, 0, epoch)[offset])
            question = self.training[question_index]
            count = min(batch_answers, len(question.answer_indices))
            for position in range(epoch * count, (epoch + 1) * count):
                answer_epoch, offset = divmod(position, len(question.answer_indices))
                order = make_permutation(len(question.answer_indices), seed, 1 + question_index, answer_epoch)
                yield question, int(question.answer_indices[order[offset]])

    def compute_usage(self, steps: int, batch_questions: int, batch_answers: int, seed: int) -> Row:
        """Return the pool's question and answer counts, and how often a run of `steps` steps samples the answers."""
        epochs, remainder = divmod(steps * batch_questions, len(self.training))
        visits = np.full(len(self.training), epochs)
        visits[make_permutation(len(self.training), seed, 0, epochs)[:remainder]] += 1
        sizes = np.array([len(question.answer_indices) for question in self.training])
        sample_counts = visits * np.minimum(sizes, batch_answers)
        soft_count = 0 if self._copy.summary.is_filtered else self._copy.summary.soft
        optional_counts = {"with_soft_targets": soft_count, "validation_questions": len(self.validation)}
        return {name: count for name, count in optional_counts.items() if count} | {
            "questions": len(self.training),
            "heldout_questions": len(self.heldout),
            "answers": int(sizes.sum()),
            "drawn": int(sample_counts.sum()),
            "distinct": int(np.minimum(sample_counts, sizes).sum()),
            "most_uses": int(np.ceil(sample_counts / sizes).max()),
        }


def take_answers(questions: Sequence[PoolQuestion], max_count: int) -> list[AnswerRef]:
    """Return up to `max_count` answers, taken round-robin from `questions` and sorted by their index in the pool."""
    ranks = range(max((len(question.answer_indices) for question in questions), default=0))
    pairs = ((question, rank) for rank in ranks for question in questions if rank < len(question.answer_indices))
    refs = [(question, int(question.answer_indices[rank])) for question, rank in islice(pairs, max_count)]
    return sorted(refs, key=lambda ref: ref[1])


def _make_heldout_mask(prompts: Sequence[PoolPrompt], families: Sequence[str], count: int | None) -> list[bool]:
    """Return a held-out flag per prompt: True for --eval prompts, and for the first `count` paraphrase groups."""
    eval_families = {family for family, prompt in zip(families, prompts, strict=True) if prompt.heldout}
    for family, prompt in zip(families, prompts, strict=True):
        if family in eval_families and not prompt.heldout:
            raise UserError(f"{prompt.location}: --eval has this question too, or its question_id. Hold out others.")
    candidates = sorted(set(families) - eval_families)
    if count is None:
        count = 0 if eval_families else min(max(len(candidates) // 10, 1), MAX_HELDOUT_QUESTIONS)
    if count >= len(candidates):
        raise UserError(
            f"The input has {len(candidates)} distinct questions, too few to hold out {count} and train on the rest. "
            "Give more, or lower --heldout-questions."
        )
    heldout_families = eval_families | set(candidates[:count])
    return [family in heldout_families for family in families]
