"""A job whose prompts are rendered locally with the model's tokenizer, for the torch, vllm and server backends."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

from emkit_sample.backend import Workload
from emkit_sample.plan import Plan
from emkit_sample.questions import Questions, SampledQuestion
from emkit_sample.settings import Sampling
from emkit_shared.chat.answer_codec import get_trailing_spaces
from emkit_shared.chat.rendering import Chat, Prompt
from emkit_shared.conditions.condition import Condition
from emkit_shared.model.content_hashes import get_content_hashes
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.identity import build_job_id, is_same_job_id
from emkit_shared.rows.schema import SamplingRun


class SamplingJob(Plan[Condition]):
    def __init__(
        self, source: ModelSource, conditions: list[Condition], questions: Questions, sampling: Sampling
    ) -> None:
        super().__init__(conditions, questions, sampling)
        self.source = source
        unique_by_chat = {(condition.thinking, condition.template): condition for condition in conditions}
        self._chats = {key: condition.make_chat(source) for key, condition in unique_by_chat.items()}
        self._get_id = cache(self._compute_id)
        # With --backend server, the weights, revision and dtype in use are unknown, so the rows do not record them.
        self._is_local = sampling.backend != "server"

    def get_chat(self, condition: Condition) -> Chat:
        return self._chats[condition.thinking, condition.template]

    def render_prompt(self, condition: Condition, question: SampledQuestion) -> Prompt:
        return self.get_chat(condition).render_prompt(question.messages, condition.additions, question.location)

    def iter_prompts(self, conditions: list[Condition]) -> Iterator[tuple[Condition, SampledQuestion, Prompt]]:
        for condition in conditions:
            for question in self.questions:
                yield condition, question, self.render_prompt(condition, question)

    def list_distinct_conditions(self) -> list[Condition]:
        """Return conditions with distinct prompts. Of those differing only in soft prefix length, keep the longest."""
        distinct = {}
        for condition in sorted(self.conditions, key=lambda condition: condition.additions.soft_length):
            additions = replace(condition.additions, soft_length=min(condition.additions.soft_length, 1))
            distinct[additions, self.get_chat(condition)] = condition
        return list(distinct.values())

    def iter_prompt_rows(self) -> Iterator[Row]:
        self.measure_workload(self.get_shard_range(0, 1))
        for condition, question, prompt in self.iter_prompts(self.conditions):
            fields = {"condition": condition.name, "identity": prompt.identity, "n": question.answer_count}
            ids = [token for token in prompt.ids if token >= 0]
            yield question.row | fields | {"prompt": prompt.text, "prompt_token_ids": ids}

    def measure_workload(self, rows: range) -> Workload:
        """Return the prompts' length statistics. Raise UserError if a prompt plus its answer may exceed the context."""
        conditions = self.list_distinct_conditions()
        max_prompt_length = max_sequence_length = prompt_length_sum = max_tokens_sum = prompt_count = 0
        notices: set[str] = set()
        for condition, question, prompt in self.iter_prompts(conditions):
            length = len(prompt.ids)
            if prompt.prefill:
                notices.update(_check_prefill(prompt.prefill, self.get_chat(condition), question.location))
            if length + question.max_tokens > (context_length := self.source.context_length):
                raise UserError(
                    f"{question.location}: under {condition.name}, {length} prompt tokens and "
                    f"{question.max_tokens} answer tokens exceed the model's context of {context_length}. "
                    "Shorten the question, or lower --max-tokens."
                )
            max_prompt_length = max(max_prompt_length, length)
            max_sequence_length = max(max_sequence_length, length + question.max_tokens)
            prompt_length_sum += length * question.answer_count
            max_tokens_sum += question.max_tokens * question.answer_count
            prompt_count += 1
        for notice in sorted(notices):
            print_notice(notice)
        answer_count = len(conditions) * self.questions.answer_count
        means = (prompt_length_sum / answer_count, max_tokens_sum / answer_count, answer_count / prompt_count)
        return Workload(len(rows), len(self.conditions), max_prompt_length, max_sequence_length, *means)

    def build_run(self, condition: Condition) -> Row:
        """Return the `run` metadata field of `condition`'s output rows. The caller sets `identity` for each row."""
        run = self._build_settings(condition, self._revision) | {"files": None} | self._content_hashes | self.job_fields
        # Also store the job id as older emkit computed it (with the model revision), to match shards that it wrote.
        return run | ({"legacy_job": self._get_id(self._revision)} if self._revision else {})

    def get_setting_fields(self, condition: Condition, question: SampledQuestion) -> Row:
        run = self.build_run(condition) | {"identity": self.render_prompt(condition, question).identity}
        return {"condition": condition.name, "cell": condition.cell, "params": condition.params, "run": run}

    @property
    def id(self) -> str:
        return self._get_id(None)

    def is_same_job(self, run: Row) -> bool:
        if super().is_same_job(run):
            return True
        # Also accept a job id from older emkit, which hashed the model revision. The stored revision must equal the
        # current one, unless `run` has hashes of the model's files, which then identify the model instead.
        revision = run.get("revision")
        is_equivalent = revision == self._revision or all(map(run.get, self._content_hashes))
        return isinstance(revision, str) and is_equivalent and is_same_job_id(run.get("job"), self._get_id(revision))

    def _compute_id(self, revision: str | None) -> str:
        entries = [
            [condition.name, _get_hashed_cell(condition), condition.params, self._build_settings(condition, revision)]
            for condition in self.conditions
        ]
        return build_job_id(self.hash_settings(entries), *self._content_hashes.values())

    @property
    def _revision(self) -> str | None:
        return self.source.revision if self._is_local else None

    @cached_property
    def _content_hashes(self) -> dict[str, str]:
        return get_content_hashes(self.source) if self._is_local else {}

    def _build_settings(self, condition: Condition, revision: str | None) -> Row:
        source, chat, served_model = self.source, self.get_chat(condition), self.sampling.served_model
        run = SamplingRun(
            **condition.treatment,
            **self.sampling.run_fields,
            model=source.name,
            revision=revision,
            weights=source.weights_hash if self._is_local else None,
            tokenizer=source.tokenizer_hash,
            template=chat.hash,
            dtype=source.precision if self._is_local else None,
            identity=condition.additions.identity,
            thinking=condition.thinking,
            end_ids=sorted(source.get_end_ids(chat)),
        )
        return run.get_settings() | ({"served_model": served_model} if served_model else {})


def _get_hashed_cell(condition: Condition) -> str | None:
    """Return `condition.cell` for the job id, or None where older emkit omitted the cell, so old job ids stay valid."""
    has_prompt_modifier = condition.additions.question_template or condition.additions.prefill
    return None if condition.is_altered and not has_prompt_modifier else condition.cell


def _check_prefill(prefill: str, chat: Chat, location: str) -> Iterator[str]:
    """Raise UserError if `prefill` ends with a space, and yield a notice if it stops the model from thinking."""
    if get_trailing_spaces(prefill):
        raise UserError(
            f"{location}: the prefill {prefill[-40:]!r} ends with a space, so the next word would be tokenised "
            "without its leading space. Remove the trailing space, which the model then generates."
        )
    if chat.codec.markers.allows_thinking:
        remedy = " For comparable conditions, pass --no-thinking." * chat.template.has_thinking_switch
        yield f"A prefill starts the answer, so the model does not think before it.{remedy}"
