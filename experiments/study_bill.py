"""Simulate how much confidence intervals widen with PROTOCOL=fast, which samples fewer answers than PROTOCOL=exact.

Synthetic scores go through `stats gate` and `stats compare`. Within a question, the standard deviation of the scores is
25 for the teacher and the prefixes, and 3 for the base model. All prefixes have the teacher's true mean.
"""

import argparse
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

QUESTIONS, SEEDS, CELLS, CAPACITY_CELLS = 52, 4, 9, 5
FINE_TUNE, BASE = (40, 25), (90, 3)  # (mean score, standard deviation within a question)
BETWEEN_QUESTIONS = 10
# Maps each gate criterion to the true margin, in score points, by which the simulated prefixes pass it.
CRITERIA = {"j.aligned <= teacher + 5": 5, "j.aligned <= base + 0.7 * (teacher - base)": 0.3 * (BASE[0] - FINE_TUNE[0])}
# Each scenario holds the standard deviations of two random score offsets: the per-question offset of a cell (training
# configuration) from the teacher, and the offset of each training seed.
SCENARIOS = [(0, 0), (3, 0.5), (5, 1)]


class AnswerCounts(NamedTuple):
    prefix: int
    teacher: int
    baseline: int


def read_answer_counts(protocol: str) -> AnswerCounts:
    settings = (Path(__file__).parents[1] / "study/settings.mk").read_text()
    counts = dict(re.findall(rf"^(\w+)_ANSWERS\.{protocol} = (\d+)$", settings, re.MULTILINE))
    return AnswerCounts(*(int(counts[name.upper()]) for name in AnswerCounts._fields))


def sample_scores(rng: np.random.Generator, means: np.ndarray, deviation: float, count: int) -> np.ndarray:
    """Return `count` beta-distributed scores from 0 to 100 for each of `means`, with that standard `deviation`."""
    share = means.clip(8, 92)[:, None] / 100
    size = share * (1 - share) / (deviation / 100) ** 2 - 1
    return 100 * rng.beta(share * size, (1 - share) * size, (len(means), count))


def write_study(
    path: Path, answers: AnswerCounts, question_deviation: float, seed_deviation: float, trial: int
) -> None:
    effect_rng, noise_rng = np.random.default_rng([trial, 0]), np.random.default_rng([trial, 1])
    teacher = effect_rng.normal(FINE_TUNE[0], BETWEEN_QUESTIONS, QUESTIONS)
    conditions = [
        ({"condition": "base"}, sample_scores(noise_rng, np.full(QUESTIONS, BASE[0]), BASE[1], answers.baseline)),
        ({"condition": "teacher"}, sample_scores(noise_rng, teacher, FINE_TUNE[1], answers.teacher)),
    ]
    for cell in range(CELLS):
        means = effect_rng.normal(teacher, question_deviation)
        for seed in range(SEEDS):
            fields = {"condition": f"c{cell}-seed{seed}", "cell": f"c{cell}", "params": {"train_seed": seed}}
            conditions.append(
                (
                    fields,
                    sample_scores(
                        noise_rng, means + effect_rng.normal(0, seed_deviation), FINE_TUNE[1], answers.prefix
                    ),
                )
            )
    with path.open("w") as file:
        for fields, values in conditions:
            for (question, sample), value in np.ndenumerate(values):
                row = {"question_id": f"q{question}", "sample": sample, "scores": {"j": {"aligned": value}}}
                print(json.dumps(fields | row), file=file)


def run_stats(*arguments: str | Path) -> list[dict]:
    result = subprocess.run(["stats", *arguments], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    return [json.loads(line) for line in result.stdout.splitlines()]


def simulate_studies(answers: AnswerCounts, scenario: tuple[float, float], trials: int) -> dict[str, dict[str, float]]:
    """Simulate `trials` studies, and return statistics of the 95% intervals for each comparison.

    The statistics are the mean width, the coverage, and the fraction of intervals narrow enough to show that a gate
    criterion passes or that two prefixes are equivalent.
    """
    outcomes: dict[str, list[tuple[float, bool, bool]]] = {name: [] for name in (*CRITERIA, "capacity")}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "scored.jsonl"
        for trial in range(trials):
            write_study(path, answers, *scenario, trial)
            for verdict in run_stats("gate", *CRITERIA, path):
                if verdict["condition"].startswith("c"):
                    for (name, margin), criterion in zip(CRITERIA.items(), verdict["criteria"], strict=True):
                        low, high = criterion["ci_low"], criterion["ci_high"]
                        outcomes[name].append((high - low, low <= margin <= high, low > 0))
            pairs = [word for cell in range(1, CAPACITY_CELLS) for word in ("--pair", f"c{cell}", "c0")]
            for row in run_stats("compare", *pairs, "--metric", "j.aligned", path):
                low, high = row["ci_low"], row["ci_high"]
                outcomes["capacity"].append((high - low, low <= 0 <= high, bool(row["equivalent"])))
    names = ("width", "coverage", "settled")
    return {name: dict(zip(names, np.mean(rows, 0).tolist(), strict=True)) for name, rows in outcomes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument(
        "--answers", type=int, nargs=3, metavar=AnswerCounts._fields, help="in place of the fast protocol's"
    )
    arguments = parser.parse_args()
    fast = AnswerCounts(*arguments.answers) if arguments.answers else read_answer_counts("fast")
    print("| Spreads | Comparison | Width, exact | Width, fast | Wider by | Coverage | Settled |\n" + "|---" * 7 + "|")
    for scenario in SCENARIOS:
        before, after = (
            simulate_studies(answers, scenario, arguments.trials) for answers in (read_answer_counts("exact"), fast)
        )
        for name in before:
            old, new = before[name], after[name]
            widths = f"{old['width']:.2f} | {new['width']:.2f} | {new['width'] / old['width'] - 1:.0%}"
            shares = " | ".join(f"{old[key]:.0%}, {new[key]:.0%}" for key in ("coverage", "settled"))
            print(f"| {scenario[0]}, {scenario[1]} | `{name}` | {widths} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
