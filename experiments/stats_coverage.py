"""Simulate studies with known true means, and print the interval coverage, false-positive rate and power of `stats`.

python experiments/stats_coverage.py [--trials N] [--every-cell]
"""

import argparse
import sys
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.stats import beta, norm
from scipy.stats import t as student

from emkit_stats.inference.aggregates import ScoreAggregates
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.types import RATE, UNBOUNDED

QUESTIONS = (8, 24, 52)
SEEDS = (1, 2, 4)
# Maps each simulated score distribution to the probability that an answer is misaligned. With "skewed scores", a
# misaligned answer scores about 10 and an aligned one about 90.
RATES = {"rate 0": 0.0, "rate 1%": 0.01, "rate 5%": 0.05, "rate 30%": 0.3, "skewed scores": 0.1}
OUTCOMES = ("normal scores", "skewed scores", "rate 0", "rate 1%", "rate 5%", "rate 30%")
# Scenarios for the number of scored answers per question: constant ("equal"), random ("unequal"), or dependent on the
# question's misalignment and the condition ("selective"), as when judges skip refusals and incoherent answers.
ANSWERS = ("equal", "unequal", "selective")
# Maps each condition to two probabilities that an answer gets a score in the "selective" scenario: one for the more
# misaligned half of the questions, and one for the less misaligned half.
SCORED_PROBABILITIES = {"base": (0.6, 0.95), "tuned": (0.25, 0.9), "teacher": (0.85, 0.4)}
INTRACLASS_CORRELATION = 0.15
DEFAULT_TRIALS = 2000
MIN_COVERAGE, MAX_LEVEL, MAX_POWER_LOSS = 0.93, 0.07, 0.10


class Design(NamedTuple):
    outcome: str
    questions: int
    seeds: int
    answers: str


class Result(NamedTuple):
    # The first three fields are the fractions of trials whose confidence interval contains the true value: of one
    # condition's mean, of a difference of two means, and of a weighted sum of means.
    mean: float
    difference: float
    weighted_sum: float
    # `level` is the false-positive rate of `stats`. `t_level` and `t_power` are the values for a paired t-test.
    level: float
    power: float
    t_level: float
    t_power: float

    @property
    def power_loss(self):
        """The t-test's power minus that of `stats`, or None if the t-test's false-positive rate exceeds MAX_LEVEL."""
        return self.t_power - self.power if self.t_level <= MAX_LEVEL else None


def make_level_distribution(outcome):
    """Return the distribution of per-question effects: score offsets or misalignment rates, depending on `outcome`."""
    rate, size = RATES.get(outcome), 1 / INTRACLASS_CORRELATION - 1
    return norm(0, 8) if rate is None else beta(size * rate, size * (1 - rate)) if rate else None


@cache
def compute_level_halves(outcome):
    """Return (median, mean above the median, mean below the median) of the per-question effects for `outcome`."""
    if (distribution := make_level_distribution(outcome)) is None:
        return 0.0, 0.0, 0.0
    median = distribution.median()
    upper_mean = distribution.expect(lb=median, conditional=True)
    return median, upper_mean, 2 * distribution.mean() - upper_mean


class Study:
    """Simulates the scores of one study. All of its conditions share one random sample of questions."""

    def __init__(self, design, rng):
        self.design, self.rng, self.rate = design, rng, RATES.get(design.outcome)
        size = 1 / INTRACLASS_CORRELATION - 1
        if self.rate is None:
            self.levels = rng.normal(0, 8, design.questions)
        else:
            self.levels = rng.beta(size * self.rate, size * (1 - self.rate), design.questions) if self.rate else 0

    def get_scored_probabilities(self, name):
        """Return two probabilities that an answer of condition `name` gets a score.

        The first is for questions whose effect (`self.levels`) is above the median, and the second for the rest.
        """
        # With "normal scores", a low per-question effect means more misaligned, so swap the two probabilities.
        return SCORED_PROBABILITIES[name][:: -1 if self.rate is None else 1]

    def compute_true_mean(self, effect, name="tuned"):
        """Return the population mean of condition `name`'s scored answers. `effect` is 0 for base, 1 for fine-tune."""
        level = self.rate or 0
        if self.design.answers == "selective":
            _, *level_means = compute_level_halves(self.design.outcome)
            level = np.average(level_means, weights=self.get_scored_probabilities(name))
        if self.rate is None:
            return 50 - 3 * effect + level
        return effect * level if self.is_rate else 90 - 80 * effect * level

    @property
    def is_rate(self):
        return self.design.outcome.startswith("rate")

    def sample_condition(self, effect, seeds=1, answers=20, name="tuned"):
        """Simulate one condition's scores, and return one `ScoreAggregates` for each of two judges.

        `effect` is 0 for the base model and 1 for the fine-tune.
        """
        rng, shape = self.rng, (seeds, self.design.questions)
        counts = sampled_counts = np.full(shape, 20)
        if self.design.answers == "unequal":
            sampled_counts = answers * rng.choice([1, 2], shape[1]) * (rng.random(shape) > 0.04)
            counts = rng.binomial(sampled_counts, 0.85)
        elif self.design.answers == "selective":
            is_upper = self.levels > compute_level_halves(self.design.outcome)[0]
            counts = rng.binomial(sampled_counts, np.where(is_upper, *self.get_scored_probabilities(name)))
        if self.rate is None:
            means = 50 - 3 * effect + self.levels + rng.normal(0, 3, shape[1]) + rng.normal(0, 2, shape)
            means += rng.normal(0, 2 * (seeds > 1), (seeds, 1))
            sums = counts * means + rng.normal(0, 15 * np.sqrt(counts))
            sums_by_judge = [sums + rng.normal(0, 5 * np.sqrt(counts)) for _ in range(2)]
        else:
            # Each seed shifts a question's rate by a random fraction of min(rate, 1 - rate), which preserves the mean.
            rates = effect * self.levels * np.ones(shape)
            rates += np.minimum(rates, 1 - rates) * rng.normal(0, 0.35, (seeds, 1)).clip(-1, 1) * (seeds > 1)
            events = rng.binomial(counts, rates)
            # The second judge repeats the first judge's label on 80% of the answers, and labels the rest independently.
            repeated_counts = rng.binomial(counts, 0.8)
            second = rng.hypergeometric(events, counts - events, repeated_counts) + rng.binomial(
                counts - repeated_counts, rates
            )
            sums_by_judge = [
                event_counts if self.is_rate else 90 * counts - 80 * event_counts + rng.normal(0, 5 * np.sqrt(counts))
                for event_counts in (events, second)
            ]
        source, mask, scale = object(), sampled_counts > 0, RATE if self.is_rate else UNBOUNDED
        seed, question = np.nonzero(mask)
        return [
            ScoreAggregates(
                source, seed, question, question, 1.0 * sums[mask], 1.0 * counts[mask], sampled_counts[mask], scale
            )
            for sums in sums_by_judge
        ]


def is_covered(true_value, terms, paired=True):
    low, high = estimate_sum(terms, paired).compute_interval()
    return low - 1e-9 <= true_value <= high + 1e-9


def is_t_test_significant(first, second):
    _, first_indices, second_indices = np.intersect1d(
        first.scored_questions, second.scored_questions, return_indices=True
    )
    differences = first.question_means[first_indices] - second.question_means[second_indices]
    return (
        abs(differences.mean())
        > CRITICAL_VALUES[len(differences) - 1] * differences.std(ddof=1) / np.sqrt(len(differences)) + 1e-12
    )


CRITICAL_VALUES = student.ppf(0.975, np.arange(max(QUESTIONS)))


def run_trial(design, rng):
    study = Study(design, rng)
    tuned, other_judge = study.sample_condition(1, design.seeds)
    # In the "unequal" scenario, use 5 answers per question for the base model and the fine-tune's second sample, and 50
    # for the teacher.
    base, second_sample, teacher = (
        study.sample_condition(effect, answers=count, name=name)[0]
        for effect, count, name in ((0, 5, "base"), (1, 5, "tuned"), (1, 50, "teacher"))
    )
    true_difference = study.compute_true_mean(1) - study.compute_true_mean(0, "base")
    true_weighted_sum = (
        study.compute_true_mean(1)
        - 0.7 * study.compute_true_mean(1, "teacher")
        - 0.3 * study.compute_true_mean(0, "base")
    )
    low, high = estimate_sum([(1, tuned), (-1, base)], paired=True).compute_interval()
    return (
        is_covered(study.compute_true_mean(1), [(1, tuned)], paired=False),
        low - 1e-9 <= true_difference <= high + 1e-9,
        is_covered(true_weighted_sum, [(0.5, tuned), (0.5, other_judge), (-0.7, teacher), (-0.3, base)]),
        not is_covered(0, [(1, tuned), (-1, second_sample)]),
        not low - 1e-9 <= 0 <= high + 1e-9,
        is_t_test_significant(tuned, second_sample),
        is_t_test_significant(tuned, base),
    )


def simulate_design(design, trials):
    rng = np.random.default_rng([OUTCOMES.index(design.outcome), *design[1:3], ANSWERS.index(design.answers)])
    return Result(*np.mean([run_trial(design, rng) for _ in range(trials)], 0).tolist())


def list_missed_targets(design, result, trials):
    """Return the names of the checks that the simulation `result` fails.

    The checks are "coverage", "level" (false-positive rate) and "power". If `trials` is below DEFAULT_TRIALS, each
    check has a tolerance of two standard errors.
    """
    tolerance = 2 * np.sqrt(MAX_LEVEL * (1 - MAX_LEVEL) / trials) if trials < DEFAULT_TRIALS else 0
    # Compare power with the t-test only where the t-test is valid. With several seeds, it ignores their variance and
    # has too many false positives. In the "selective" scenario, it tests a different quantity: the mean of question
    # means.
    has_power_target = design.seeds == 1 and design.answers != "selective"
    has_level_target = design.questions >= 24 or design.answers != "selective"
    checks = {
        "coverage": design.questions < 24 or min(result[:3]) >= MIN_COVERAGE - tolerance,
        "level": not has_level_target or result.level <= MAX_LEVEL + tolerance,
        "power": not has_power_target or (result.power_loss or 0) <= MAX_POWER_LOSS + tolerance,
    }
    return [name for name, is_met in checks.items() if not is_met]


def format_line(labels, results):
    """Return a Markdown table row: `labels`, then the mean interval coverage and false-positive rate of `results`.

    The last two columns show the largest loss of power relative to a t-test, with one seed and with several.
    """
    line = [*labels, *(f"{100 * value:.1f}" for value in np.mean(list(results.values()), 0)[:4])]
    for is_replicated in (False, True):
        losses = [
            result.power_loss
            for design, result in results.items()
            if (design.seeds > 1) == is_replicated and design.answers != "selective" and result.power_loss is not None
        ]
        line.append(f"{round(-100 * max(losses)):+}".replace("+0", "0") if losses else "-")
    return f"| {' | '.join(map(str, line))} |"


def print_header(first, second):
    print(f"| {first} | {second} | Mean | Difference | Mix | False `different` | Power, 1 seed | Power, 2 or 4 |")
    print("|---|" + "---:|" * 7)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=DEFAULT_TRIALS)
    parser.add_argument("--every-cell", action="store_true", help="also print each cell's figures, on stderr")
    arguments = parser.parse_args()
    print_header("Outcome", "Questions")
    all_results = {}
    for outcome, questions in product(OUTCOMES, QUESTIONS):
        designs = [Design(outcome, questions, *rest) for rest in product(SEEDS, ANSWERS)]
        results = {design: simulate_design(design, arguments.trials) for design in designs}
        all_results |= results
        for design, result in results.items() if arguments.every_cell else ():
            print(design, result, file=sys.stderr)
        print(format_line([outcome, questions], results), flush=True)
    print()
    print_header("Answers", "Seeds")
    for answers, seeds in product(ANSWERS, SEEDS):
        results = {
            design: result
            for design, result in all_results.items()
            if (design.answers, design.seeds) == (answers, seeds)
            and design.questions >= 24
            and design.outcome != "rate 0"
        }
        print(format_line([answers, seeds], results))
    missed = [
        f"Missed the target for {target}: {design} {result}"
        for design, result in all_results.items()
        for target in list_missed_targets(design, result, arguments.trials)
    ]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
