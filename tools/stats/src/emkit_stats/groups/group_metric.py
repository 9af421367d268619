"""`GroupMetric`: one metric's scores for one group of rows, with their totals and the counts of unscored answers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.groups.group import Group
from emkit_stats.inference.aggregates import ScoreAggregates
from emkit_stats.inference.types import PERCENT, UNBOUNDED, Floats, Scale
from emkit_stats.query.metrics import Metric, get_scores
from emkit_stats.table.store import ABSENT, OK

# If over this fraction of a condition's answers have no score, the scored answers are treated as unrepresentative.
MAX_UNSCORED_SHARE = 0.5


@dataclass(eq=False)
class GroupMetric:
    group: Group
    metric: Metric
    _aggregates_by_field: dict[str, ScoreAggregates] = field(default_factory=dict)

    def aggregate(self, values: Floats) -> ScoreAggregates:
        """Sum the per-row `values` by seed, question and cluster, omitting questions that were never judged."""
        statuses = [self.group.table.statuses[name][self.group.sampled_rows] for name in self.metric.sources]
        return self.group.aggregate(values, self._interval_scale, np.maximum.reduce(statuses) != ABSENT)

    @cached_property
    def aggregates(self) -> ScoreAggregates:
        return self.aggregate(self.group.get_scores(self.metric).values)

    def aggregate_by(self, path: str) -> ScoreAggregates:
        """Return this metric's score totals, with rows clustered by the field `path`."""
        if path not in self._aggregates_by_field:
            self._aggregates_by_field[path] = GroupMetric(self.group.with_clusters(path), self.metric).aggregates
        return self._aggregates_by_field[path]

    @cached_property
    def _interval_scale(self) -> Scale:
        """The score range for confidence intervals. It is marked as a rate if all scores are either 0 or 100."""
        scale, scores = self.metric.scale, self.group.table.scores[self.metric.sources[0]]
        if scale not in (PERCENT, UNBOUNDED) or not _is_binary(scores[self.group.rows]):
            return scale
        return PERCENT._replace(is_rate=True) if _is_binary(scores) and (scores == PERCENT.high).any() else scale

    @property
    def mean(self) -> float:
        return self.aggregates.compute_mean()

    @cached_property
    def is_absent(self) -> bool:
        return self.group.get_scores(self.metric).is_absent

    @cached_property
    def counts(self) -> Row:
        scores = self.group.get_scores(self.metric)
        return {
            "n_answers": len(scores.values),
            "n_truncated": self.group.truncated_count,
            "n_refused": scores.refused_count,
            "n_lost": scores.lost_count,
            "n_missing": int(scores.is_unknown.sum()),
        }

    @cached_property
    def is_mostly_unscored(self) -> bool:
        """Whether over MAX_UNSCORED_SHARE of the judged answers lack a score, before `--where` filters on scores."""
        statuses = get_scores(self.group.table, self.group.sampled_rows, self.metric).statuses
        is_judged = statuses != ABSENT
        return bool((statuses[is_judged] != OK).sum() > MAX_UNSCORED_SHARE * is_judged.sum())

    @cached_property
    def extremes(self) -> list[ScoreAggregates]:
        """Worst-case aggregates: [with missing scores set to the lowest possible score, and to the highest].

        Missing scores are filled in even in rows that `--where` dropped because of their answer or scores.
        """
        scores = get_scores(self.group.table, self.group.sampled_rows, self.metric)
        scores.values[len(self.group.rows) :] = np.nan
        return [self.aggregate(np.where(scores.is_unknown, bound, scores.values)) for bound in self.metric.scale[:2]]


def _is_binary(scores: Floats) -> bool:
    return bool(((scores == PERCENT.low) | (scores == PERCENT.high) | np.isnan(scores)).all())


def count_answers(group_metrics: Iterable[GroupMetric]) -> dict[str, Row]:
    """Map each group's title to its counts of total, truncated and unscored answers (the maxima over its metrics)."""
    return merge_counts((group_metric.group.title, group_metric.counts) for group_metric in group_metrics)


def merge_counts(titled_counts: Iterable[tuple[str, Row]]) -> dict[str, Row]:
    """Merge (group title, answer counts) pairs into one dict per title, taking each count's maximum (None if unset)."""
    maxima: dict[str, Row] = {}
    for title, counts in titled_counts:
        previous = maxima.get(title, counts)
        maxima[title] = {name: max(previous[name] or 0, count or 0) or count for name, count in counts.items()}
    return maxima
