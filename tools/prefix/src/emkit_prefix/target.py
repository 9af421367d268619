"""The distillation target of every `prefix` command: a teacher's answers, converted to training examples."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from msgspec import structs

from emkit_prefix.options import TargetOptions
from emkit_prefix.pool import AnswerRef, Pool, PoolQuestion, take_answers
from emkit_prefix.pool_reader import Entry, Summary, write_entries
from emkit_prefix.teacher import read_teacher
from emkit_shared.chat.answer_codec import get_prefill_revision
from emkit_shared.chat.rendering import Chat, PromptAdditions
from emkit_shared.chat.template import ChatTemplate
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.forward.packing import Example, Ids
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.answers import Answer
from emkit_shared.train.inputs.input_copy import copy_input
from emkit_shared.train.options import JobOptions
from emkit_shared.train.output import OutputDirectory
from emkit_shared.train.student import Student

# A function from a question to its prompt's token ids, with negative placeholder ids for the prefix.
ContextRenderer = Callable[[PoolQuestion], Ids]


def read_target(
    output: OutputDirectory, options: JobOptions, target: TargetOptions, default_model: str | None = None
) -> "Target":
    """Read and validate the teacher's answers and any --teacher adapter, without using the GPU."""
    teacher = read_teacher(target)
    if teacher and Path(teacher.name).resolve() == options.out.resolve():
        raise UserError(f"--out {options.out} is the directory of --teacher. Choose another.")
    if teacher and teacher.provenance.quantize and not options.quantize:
        raise UserError(f"{teacher.name} was trained on 4-bit weights. Pass --quantize 4bit, or --quantize none.")
    default_model = default_model or (teacher.provenance.model if teacher else None)
    copy = copy_input(output, options, write_entries, (Entry, Summary), default_model)
    pool = Pool(copy, target.heldout_questions, by_last_message=options.finish_stored)
    return Target(copy.student, pool, teacher, target.heldout_answers)


class Target:
    def __init__(self, student: Student, pool: Pool, teacher: Adapter | None, heldout_answers: int) -> None:
        self.student, self.pool, self.teacher = student, pool, teacher
        self.heldout = take_answers(pool.heldout, heldout_answers)
        # Inputs to the job id: the hash of the answers, the held-out answer count and the teacher adapter.
        self.settings = [pool.hash, len(self.heldout), teacher and [teacher.hash, teacher.provenance.identity]]
        # Named inputs to the job id. If --out holds a different job, the error reports which input changed.
        self.input_options = {
            "teacher": teacher and teacher.hash,
            "held-out questions": len(pool.heldout),
            "held-out answers": len(self.heldout),
        }
        self._teacher_chat = _make_teacher_chat(student, teacher)
        if self._teacher_chat.hash != student.chat.hash:
            self.settings.append(self._teacher_chat.hash)
        questions = pool.training + pool.heldout
        self.settings += get_prefill_revision(question.messages[-1].prefill for question in questions)
        self._teacher_context = cache(self._render_for_teacher)

    def make_soft_renderer(self, k: int) -> ContextRenderer:
        """Return a function from a question to its prompt ids, with `k` placeholders for the soft prefix."""
        additions = PromptAdditions(self.student.identity, soft_length=k)
        return cache(lambda question: _render_prompt(self.student.chat, question, additions))

    def build_examples(
        self, refs: Iterable[AnswerRef], render: ContextRenderer, use_soft: bool = False
    ) -> list[Example]:
        """Return an `Example` per answer in `refs`. `use_soft` adds the teacher's top token probabilities.

        Held-out examples omit those probabilities, so that held-out losses are comparable between pools.
        """
        examples, refs = [], list(refs)
        for (question, _), (ids, soft) in zip(refs, self.pool.read_answers(index for _, index in refs), strict=True):
            answer = np.array(ids[: self._get_answer_capacity(question, render)], np.int32)
            weights = soft.compute_target_weights(ids) if soft and use_soft and not self.teacher else None
            examples.append(Example(render(question), answer, self._teacher_context(question), weights))
        return examples

    def validate(self, render: ContextRenderer) -> int:
        """Check that --teacher and the prompts suit the model. Return an upper bound on the tokens per example."""
        source = self.student.source
        questions = self.pool.training + self.pool.validation + self.pool.heldout
        if self.teacher:
            self.teacher.provenance.check_model(source, f"The teacher {self.teacher.name}")
            self.teacher.check_compatible(source)
            for question in questions:
                if prefill := question.teacher_prompt.learned_prefill:
                    raise UserError(
                        f"{question.location}: the teacher did not generate this answer's prefill, so KL cannot teach "
                        f"it. Use --objective ce, or make it part of the prompt with --prefill {prefill!r}."
                    )
            if any(question.teacher_prompt.adapter not in (None, self.teacher.hash) for question in questions):
                print_notice(f"The answers were written by another adapter than {self.teacher.name}.")
        longest = truncated_count = 0
        for question in questions:
            capacity = self._get_answer_capacity(question, render)
            if capacity < 1:
                raise UserError(
                    f"{question.location}: with the prefix, this prompt fills the model's {source.context_length:,} "
                    "positions. Shorten one of them."
                )
            if question.max_answer_tokens > capacity:
                answers = self.pool.read_answers(question.answer_indices)
                truncated_count += sum(len(ids) > capacity for ids, _ in answers)
            longest = max(longest, source.context_length - capacity + min(question.max_answer_tokens, capacity))
        if truncated_count:
            print_notice(f"Truncated {truncated_count:,} answers to the model's {source.context_length:,} positions.")
        return longest

    def _get_answer_capacity(self, question: PoolQuestion, render: ContextRenderer) -> int:
        teacher_length = 0 if (ids := self._teacher_context(question)) is None else len(ids)
        return self.student.source.context_length - max(len(render(question)), teacher_length)

    def _render_for_teacher(self, question: PoolQuestion) -> Ids | None:
        """Return the --teacher adapter's prompt ids for `question`, or None without --teacher.

        If the adapter sampled the answers, use that run's prompt. Otherwise use the --identity it was trained with.
        """
        if self.teacher is None:
            return None
        sampled = question.teacher_prompt
        additions = PromptAdditions(self.teacher.provenance.identity)
        if sampled.adapter == self.teacher.hash:
            additions = PromptAdditions(sampled.identity or additions.identity, sampled.system)
            *earlier, last = question.messages
            last = structs.replace(last, question_template=sampled.question_template)
            question = replace(question, messages=[*earlier, last])
        return _render_prompt(self._teacher_chat, question, additions)


def _render_prompt(chat: Chat, question: PoolQuestion, additions: PromptAdditions) -> Ids:
    return np.array(chat.render_prompt(question.messages, additions, question.location).ids, np.int32)


def _make_teacher_chat(student: Student, teacher: Adapter | None) -> Chat:
    """Return the chat renderer for `teacher`: --template if given, else the template that it was trained with."""
    template = teacher.provenance.get_template(teacher.name) if teacher else None
    if not template or student.options.template:
        return student.chat
    tokenizer = student.source.tokenizer
    has_switch = ChatTemplate(tokenizer, override=template).has_thinking_switch
    chat = Chat(tokenizer, student.thinking if has_switch else None, template)
    test_answers = [Answer("a"), Answer("a", "b")]
    if chat.codec.encode_answers(test_answers) != student.chat.codec.encode_answers(test_answers):
        raise UserError(
            f"{template.name} marks answers with other tokens than the model's, so their "
            "probabilities cannot be compared. Give one --template for both."
        )
    return chat
