"""The torch-free base class of sampling jobs. It orders rows by condition, then question, then sample index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import NamedTuple

from emkit_sample.questions import Questions, SampledQuestion
from emkit_sample.settings import Sampling
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.identity import is_same_job_id

# A function that yields a job's remaining rows, given the row range per condition and the count already written.
RowSampler = Callable[[range, int], Iterator[Row]]


class Task(NamedTuple):
    """A question, and which of its answers to generate, as a range of `sample` indices."""

    question: SampledQuestion
    samples: range


class Plan[ConditionType](ABC):
    def __init__(self, conditions: list[ConditionType], questions: Questions, sampling: Sampling) -> None:
        self.conditions, self.questions, self.sampling = conditions, questions, sampling

    @property
    @abstractmethod
    def id(self) -> str: ...

    @abstractmethod
    def iter_prompt_rows(self) -> Iterator[Row]:
        """Yield the rows that --dry-run prints: each question under each condition, with the exact prompt."""

    @abstractmethod
    def get_setting_fields(self, condition: ConditionType, question: SampledQuestion) -> Row:
        """Return the settings fields (such as `cell` and `run`) of an output row for `condition` and `question`."""

    def is_same_job(self, run: Row) -> bool:
        """Return whether stored rows with this `run` field belong to this job."""
        return is_same_job_id(run.get("job"), self.id)

    @property
    def job_fields(self) -> Row:
        return {"job": self.id, "conditions": len(self.conditions), "rows": self.questions.answer_count}

    def hash_settings(self, condition_settings: Sequence[object]) -> str:
        # Omit `logprobs` from the hash when unset, so that jobs stored before that option existed keep their ids.
        sampling = {name: value for name, value in asdict(self.sampling).items() if name != "logprobs" or value}
        return hash_json([sampling, condition_settings, self.questions.hash])

    def get_shard_range(self, index: int, count: int) -> range:
        """Split a condition's row indices into `count` contiguous shards, and return the range of shard `index`."""
        row_count = self.questions.answer_count
        if count > row_count:
            raise UserError(f"--shard: {count} shards are more than the {row_count} rows of a condition.")
        return range(row_count * index // count, row_count * (index + 1) // count)

    def iter_remaining_ranges(self, rows: range, completed_count: int) -> Iterator[tuple[int, range]]:
        """Yield (condition index, the part of `rows` left to sample), after the job's first `completed_count` rows."""
        for index in range(len(self.conditions)):
            if remaining_rows := rows[max(completed_count - index * len(rows), 0) :]:
                yield index, remaining_rows

    def iter_tasks(self, rows: range) -> Iterator[Task]:
        start = 0
        for question in self.questions:
            if samples := range(max(rows.start - start, 0), min(rows.stop - start, question.answer_count)):
                yield Task(question, samples)
            start += question.answer_count
