"""Sums and counts of a metric's scores by seed and question, and the weighted mean that is computed from them."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from emkit_stats.inference.types import UNBOUNDED, Floats, Integers, Mask, Scale

# Two conditions are compared question by question only if each shares at least this fraction of its questions.
MIN_SHARED_SHARE = 0.5


@dataclass(eq=False)
class ScoreAggregates:
    """Sums and counts of scores per bin. A bin is one sampled (seed, question, cluster), and may have no scores."""

    source: Hashable  # identifies the training runs; aggregates with equal `source` have the same seeds
    seeds: Integers
    # `questions` and `clusters` hold table-wide integer codes, so a code means the same in every condition.
    questions: Integers
    clusters: Integers
    sums: Floats  # the sum of each bin's scores
    counts: Floats  # the number of scores in each bin
    sample_counts: Integers  # the number of answers, scored or not, sampled for each bin's question and seed
    scale: Scale = UNBOUNDED
    # Maps each question code to the hashes of that question's texts, or to an empty set if the rows have no text.
    texts: Mapping[int, set[str]] = field(default_factory=dict)

    @cached_property
    def question_ids(self) -> Integers:
        return np.unique(self.questions)

    @cached_property
    def scored_questions(self) -> Integers:
        return self.question_ids if self.counts.all() else np.unique(self.questions[self.counts > 0])

    @cached_property
    def scored_seeds(self) -> Integers:
        return np.flatnonzero(np.bincount(self.seeds, self.counts))

    @property
    def has_scores(self) -> bool:
        return bool(self.counts.any())

    def select(self, mask: Mask) -> "ScoreAggregates":
        arrays = ("seeds", "questions", "clusters", "sums", "counts", "sample_counts")
        return self if mask.all() else replace(self, **{name: getattr(self, name)[mask] for name in arrays})

    def select_questions(self, questions: Integers) -> "ScoreAggregates":
        return self if np.array_equal(questions, self.question_ids) else self.select(np.isin(self.questions, questions))

    @cached_property
    def question_indices(self) -> Integers:
        """For each bin, the index of its question in `question_ids`."""
        return self.question_ids.searchsorted(self.questions)

    @cached_property
    def _seed_counts(self) -> Integers:
        """For each bin, the number of seeds with answers to that bin's question."""
        if not self.seeds.any():
            return np.ones(len(self.seeds), np.int64)
        pairs = np.unique(self.seeds * len(self.question_ids) + self.question_indices)
        return np.bincount(pairs % len(self.question_ids))[self.question_indices]

    @cached_property
    def question_shares(self) -> Floats:
        """Each bin's fraction of its question's weight. Seeds get equal fractions, as do the bins within a seed."""
        pairs = self.seeds * len(self.question_ids) + self.question_indices
        _, pair_indices, bin_counts = np.unique(pairs, return_inverse=True, return_counts=True)
        return 1 / (bin_counts[pair_indices] * self._seed_counts)

    @cached_property
    def weights(self) -> Floats:
        """The weight of one answer in each bin. The maximum is 1, so that equal weights cause no rounding error."""
        divisors = self.sample_counts * self._seed_counts
        return divisors.min() / divisors

    def compute_mean(self) -> float:
        if not self.has_scores:
            return math.nan
        return float((self.weights * self.sums).sum() / (self.weights * self.counts).sum())

    @cached_property
    def question_means(self) -> Floats:
        """The weighted mean score of each question in `scored_questions`."""
        if not self.has_scores:
            return np.zeros(0)
        sums, counts = (np.bincount(self.question_indices, self.weights * total) for total in (self.sums, self.counts))
        return sums[counts > 0] / counts[counts > 0]


# The (coefficient, aggregates) pairs of a weighted sum of means.
Terms = Sequence[tuple[float, ScoreAggregates]]


def find_shared_questions(aggregates: Sequence[ScoreAggregates]) -> Integers:
    """Return the codes of the questions that occur, with the same text, in all `aggregates`.

    Questions without scores are included: missing scores depend on the answers, so dropping them would bias the means.
    """
    shared = aggregates[0].question_ids
    for bins in aggregates[1:]:
        if not np.array_equal(shared, bins.question_ids):
            shared = np.intersect1d(shared, bins.question_ids, True)
    if all(bins.texts == aggregates[0].texts for bins in aggregates[1:]):
        return shared
    texts = ([hashes for bins in aggregates if (hashes := bins.texts.get(question))] for question in shared.tolist())
    return shared[np.array([not hash_sets or bool(set.intersection(*hash_sets)) for hash_sets in texts], bool)]


def select_shared_questions(terms: Terms) -> Terms:
    shared = find_shared_questions([bins for _, bins in terms])
    return [(weight, bins.select_questions(shared)) for weight, bins in terms]


def compute_point_estimate(terms: Terms, paired: bool) -> float:
    """Return sum(coefficient * mean score) over `terms`. If `paired`, use only the questions that all terms share."""
    return sum(weight * bins.compute_mean() for weight, bins in (select_shared_questions(terms) if paired else terms))
