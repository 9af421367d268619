"""A job for a chat endpoint, which receives messages and applies its own chat template."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from emkit_sample.plan import Plan
from emkit_sample.questions import Questions, SampledQuestion
from emkit_sample.server.client import parse_server_url
from emkit_sample.settings import Sampling, check_temperature
from emkit_shared.chat.rendering import PromptAdditions
from emkit_shared.chat.template import SEPARATOR
from emkit_shared.model.options import ModelOptions
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.conditions import ConditionRecord, LocatedRecord
from emkit_shared.rows.identity import build_job_id
from emkit_shared.rows.schema import SamplingRun

_PREFILL_REMEDY = "An endpoint may answer it as a finished turn. Use --backend server"
# Maps each condition field that --backend chat cannot apply to the advice that the error message gives.
_UNSUPPORTED_FIELDS = {
    "adapter": "Give the endpoint's name for the fine-tuned model as --model",
    "prefix": "Use --backend server, or give a hard prefix's text as --system",
    "text": "Write 'system'",
    "steer": "Use --backend torch",
    "identity": "The endpoint writes its own system turn, so leave it out",
    "prefill": _PREFILL_REMEDY,
}


@dataclass(frozen=True)
class HostedCondition:
    name: str
    model: str
    record: ConditionRecord

    def build_messages(self, question: SampledQuestion) -> list[Row]:
        """Return the chat messages for `question`, with its system text and this condition's joined in one message."""
        additions = PromptAdditions(question_template=self.record.question_template)
        turns, prefill = additions.apply_modifiers(question.messages, question.location)
        if prefill:
            raise UserError(f"{question.location}: --backend chat cannot apply 'prefill'. {_PREFILL_REMEDY}.")
        if any(turn.thinking for turn in turns):
            raise UserError(f"{question.location}: --backend chat cannot send an earlier turn's thinking. Remove it.")
        parts = [turns.pop(0).content] if turns[0].role == "system" else []
        parts += [] if self.record.system is None else [self.record.system]
        system = [{"role": "system", "content": SEPARATOR.join(filter(None, parts))}] if parts else []
        return system + [{"role": turn.role, "content": turn.content} for turn in turns]

    @property
    def row_fields(self) -> Row:
        fields = {"condition": self.name, "cell": self.record.cell, "params": self.record.params}
        return {name: value for name, value in fields.items() if value is not None}


class ChatJob(Plan[HostedCondition]):
    def __init__(
        self, questions: Questions, records: list[LocatedRecord], options: ModelOptions, sampling: Sampling, url: str
    ) -> None:
        check_temperature(sampling)
        super().__init__([], questions, sampling)
        self.thinking = options.thinking
        # Hash the base URL into the job id, since model names can repeat across servers. Exclude URL credentials.
        self._server_hash = hash_json(str(parse_server_url(url)[1])) if url else None
        for location, record in records:
            condition = _build_condition(record, location, options.model)
            if any(condition.name == existing.name for existing in self.conditions):
                raise UserError(f"{location}: a second condition named {condition.name!r}. Set a unique 'condition'.")
            self.conditions.append(condition)
        # Build every prompt now, so that invalid input fails before any paid request.
        for _ in self.iter_prompt_rows():
            pass

    def iter_prompt_rows(self) -> Iterator[Row]:
        for condition in self.conditions:
            for question in self.questions:
                fields = {"condition": condition.name, "n": question.answer_count}
                yield question.row | fields | {"prompt_messages": condition.build_messages(question)}

    def build_run(self, condition: HostedCondition) -> Row:
        return self._build_settings(condition) | {"files": None, "server": self._server_hash} | self.job_fields

    def get_setting_fields(self, condition: HostedCondition, question: SampledQuestion) -> Row:
        return condition.row_fields | {"run": self.build_run(condition)}

    @cached_property
    def id(self) -> str:
        settings = [(condition.row_fields, self._build_settings(condition)) for condition in self.conditions]
        return build_job_id(self.hash_settings(settings), self._server_hash)

    def _build_settings(self, condition: HostedCondition) -> Row:
        return SamplingRun(
            **self.sampling.run_fields,
            system=condition.record.system,
            question_template=condition.record.question_template,
            model=condition.model,
            revision=None,
            dtype=None,
            thinking=self.thinking,
            end_ids=[],
        ).get_settings()


def _build_condition(record: ConditionRecord, location: str, default_model: str | None) -> HostedCondition:
    for name, remedy in _UNSUPPORTED_FIELDS.items():
        if getattr(record, name) is not None:
            raise UserError(f"{location}: --backend chat cannot apply {name!r}. {remedy}.")
    if not (model := record.model or default_model):
        raise UserError("--backend chat needs the endpoint's name for the model, as --model or in each record.")
    return HostedCondition(record.condition or "+".join([model, *record.prompt_changes]), model, record)
