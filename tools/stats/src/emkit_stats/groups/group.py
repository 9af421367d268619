"""`Group`: the rows that are summarised together, from one condition or from all seeds of one training setup."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.numbers import is_missing
from emkit_shared.rows.questions import hash_question
from emkit_shared.rows.schema import IDENTITIES, TRAINED_FIELDS
from emkit_stats.groups.replicates import Replicate
from emkit_stats.inference.aggregates import ScoreAggregates
from emkit_stats.inference.types import UNBOUNDED, Floats, Integers, Mask, Scale
from emkit_stats.query.metrics import Metric, Scores, get_scores
from emkit_stats.table.formatting import format_value
from emkit_stats.table.settings import Settings, find_conflicts, merge_settings
from emkit_stats.table.store import Column, Table, combine_codes, downcast_codes, factorize_codes


@dataclass(frozen=True)
class GroupingOptions:
    cluster: str | None = None
    by: Sequence[str] = ()
    separate_seeds: bool = False
    allow_mixed: bool = False


@dataclass(eq=False)
class Group:
    table: Table
    name: str
    replicates: list[Replicate]
    cluster_column: Column
    sample_counts: Integers  # for each row of the table, the number of answers sampled for its question
    grouping: GroupingOptions
    labels: Row = field(default_factory=dict)  # maps each --by field to its value in this group
    identity_options: set[str] = field(default_factory=lambda: set(IDENTITIES))
    mixed: Settings = field(default_factory=dict)  # the settings that differ within the group; see --allow-mixed
    _reclustered: dict[str, "Group"] = field(default_factory=dict, init=False)  # `with_clusters` results, by field

    @cached_property
    def rows(self) -> Integers:
        return np.concatenate([replicate.rows for replicate in self.replicates])

    @cached_property
    def sampled_rows(self) -> Integers:
        """The indices of the group's rows, followed by those of rows that `--where` dropped by answer or score."""
        excluded = [replicate.excluded_rows for replicate in self.replicates if len(replicate.excluded_rows)]
        return np.concatenate([self.rows, *excluded]) if excluded else self.rows

    @cached_property
    def replicate_indices(self) -> Integers:
        """For each row, the index of its replicate in `replicates`."""
        sizes = [len(replicate.rows) for replicate in self.replicates]
        return np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)

    @cached_property
    def settings(self) -> Settings:
        return merge_settings(replicate.settings for replicate in self.replicates)

    @cached_property
    def question_indices(self) -> Integers:
        """For each row, the index of its question among the group's distinct questions."""
        return factorize_codes(self.table.get_column("question_id").codes[self.rows])[1]

    @property
    def question_count(self) -> int:
        return int(self.question_indices.max()) + 1

    def _hash_questions(self) -> dict[int, set[str]]:
        """Map each question's integer code to the hashes of its texts. One question id may have several texts."""
        prompts, rows = self.table.prompts, self.sampled_rows
        codes, indices = factorize_codes(prompts.codes[rows])
        questions = np.empty(len(codes), np.int64)
        questions[indices] = self.table.get_column("question_id").codes[rows]
        texts = {question: set[str]() for question in questions.tolist()}
        for code, question in zip(codes.tolist(), questions.tolist(), strict=True):
            if text := prompts.values[code]["question"]:
                texts[question].add(hash_question(format_value(text)))
        return texts

    @cached_property
    def truncated_count(self) -> int | None:
        """The number of answers that reached the token limit, or None if no row has a `finish_reason`."""
        column = self.table.truncated
        counts = dict(zip(column.values, np.bincount(column.codes[self.rows]).tolist(), strict=False))
        return None if counts.get(None) == len(self.rows) else counts.get(True, 0)

    @cached_property
    def _layout(self) -> tuple[Integers, ScoreAggregates]:
        """(bin index of each of `sampled_rows`, zero-filled aggregates). A bin is a (seed, question, cluster)."""
        rows = self.sampled_rows
        excluded_counts = [len(replicate.excluded_rows) for replicate in self.replicates]
        excluded_seeds = np.repeat(np.arange(len(self.replicates), dtype=np.int32), excluded_counts)
        seeds = np.concatenate([self.replicate_indices, excluded_seeds])
        question_codes = self.table.get_column("question_id").codes
        keys = [question_codes[rows], self.cluster_column.codes[rows], self.sample_counts[rows]]
        codes, indices = factorize_codes(combine_codes(seeds, *(factorize_codes(key)[1] for key in keys)))
        examples = np.empty(len(codes), np.int64)
        examples[indices] = np.arange(len(indices))
        bin_seeds, questions, clusters, sample_counts = (key[examples].astype(np.int64) for key in (seeds, *keys))
        zeros, texts = np.zeros(len(codes)), self._hash_questions()
        bins = ScoreAggregates(self._source, bin_seeds, questions, clusters, zeros, zeros, sample_counts, texts=texts)
        return downcast_codes(indices), bins

    @property
    def empty_aggregates(self) -> ScoreAggregates:
        return self._layout[1]

    def get_scores(self, metric: Metric) -> Scores:
        """Return the scores of `metric` for this group's rows. The result is not cached, to save memory."""
        return get_scores(self.table, self.rows, metric)

    def aggregate(self, values: Floats, scale: Scale = UNBOUNDED, is_judged: Mask | None = None) -> ScoreAggregates:
        """Return the sum and count of the non-NaN `values` per bin, which is one (seed, question, cluster).

        `values` has one entry per row of `rows` or of `sampled_rows`. `scale` is their range. `is_judged` is a mask
        over `sampled_rows`: bins without a judged row are omitted.
        """
        indices, bins = self._layout
        is_counted = ~np.isnan(values)
        sums, counts = (
            np.bincount(indices[: len(values)][is_counted], weights, len(bins.sums)).astype(float)
            for weights in (values[is_counted], None)
        )
        bins = replace(bins, sums=sums, counts=counts, scale=scale)
        if is_judged is None or is_judged.all():
            return bins
        return bins.select(np.bincount(indices[is_judged], minlength=len(sums)) > 0)

    @cached_property
    def _source(self) -> tuple[int, ...]:
        return tuple(map(id, self.replicates))

    def has_same_replicates(self, other: "Group") -> bool:
        return self._source == other._source

    def has_common_replicate(self, other: "Group") -> bool:
        return not set(self._source).isdisjoint(other._source)

    @property
    def conditions(self) -> list[str]:
        return list(dict.fromkeys(replicate.condition for replicate in self.replicates))

    @property
    def incomplete_reason(self) -> str | None:
        """A description of the missing rows if the group's sampling job is incomplete, else None."""
        return next(filter(None, map(self.table.incomplete_reasons.get, self.conditions)), None)

    def with_clusters(self, path: str) -> "Group":
        """Return a copy of this group in which rows are clustered by the field `path`."""
        if path not in self._reclustered:
            self._reclustered[path] = replace(self, cluster_column=self.table.get_column(path))
        return self._reclustered[path]

    @property
    def title(self) -> str:
        """The group's name, followed by its value of each `--by` field, as in `k16, panel direct`."""
        values = (f"{path} {format_value(value)}" for path, value in self.labels.items() if value is not None)
        return ", ".join([self.name, *values])

    def get_value(self, path: str) -> Any:
        """Return the value of the field `path`, which must be constant within the group, or None if it is missing."""
        value = self.name if path == "condition" else self.table.get_column(path).get(self.replicates[0].rows[0])
        return None if is_missing(value) else value

    def get_heading(self) -> Row:
        return {"condition": self.name, **self.labels}

    def get_provenance(self) -> Row:
        origin = self.replicates[0].origin
        varying = {"params.train_seed", *find_conflicts(self.settings)}
        params = {name: value for name, value in origin["params"].items() if f"params.{name}" not in varying}
        return {"cell": origin["cell"], "params": params or None, "conditions": self.conditions}

    def count_seen_questions(self, judge: str | None = None) -> int:
        """Count the questions seen in training by the group's adapter or prefix, or by classifier `judge` if given."""
        if judge is not None and judge not in self.table.verdicts:
            return 0
        seen = self.table.get_column("seen_in_training" if judge is None else f"verdicts.{judge}.seen_in_training")
        flags = np.array([str(value).lower() == "true" for value in seen.values])
        return len(np.unique(self.question_indices[flags[seen.codes[self.rows]]])) if flags.any() else 0

    def describe_overlaps(self) -> list[str]:
        trained = [name for name in TRAINED_FIELDS if any(self.settings.get(f"run.{name}", ()))]
        counts = {f"the {' or '.join(trained) or 'prefix'}": self.count_seen_questions()}
        counts |= {f"the judge {judge}": self.count_seen_questions(judge) for judge in self.table.verdicts}
        total = self.question_count
        return [f"{count} of its {total} questions trained {subject}" for subject, count in counts.items() if count]
