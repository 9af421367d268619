"""Plot held-out loss against time for `prefix search`, with successive halving and with exhaustive candidate scoring.

python experiments/search_race.py runs/demo/pool.jsonl runs/search-race CANDIDATES [SEED...]

Time is the CPU time of the search steps, without evaluations. A rerun reuses finished runs, and loss-against-time.png
shows all runs in the directory.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from emkit_prefix.hard.options import DEFAULT_INIT, ScoringSettings, SearchSettings
from emkit_prefix.hard.search import TokenSearch, fit_text
from emkit_prefix.hard.trainer import HardPrefixTrainer, Request
from emkit_prefix.options import TargetOptions
from emkit_shared.train.options import JobOptions
from emkit_shared.train.output import OutputDirectory

LENGTH, ANSWERS, HELDOUT_ANSWERS = 20, 4, 40
EXHAUSTIVE_STEPS = 10
EVALUATIONS = 5
COLOURS = {"exhaustive": "#D55E00", "raced": "#0072B2"}


def compute_curve(pool: Path, seed: int, exhaustive: bool, seconds: float = np.inf) -> list[dict]:
    """Run one search, and return its held-out loss and elapsed time at evenly spaced steps.

    If `exhaustive` is true, fully score every candidate, for `EXHAUSTIVE_STEPS` steps. Otherwise prune the candidates
    by successive halving, and stop after `seconds` of CPU time.
    """
    with tempfile.TemporaryDirectory() as directory, OutputDirectory(Path(directory)) as output:
        options = JobOptions(files=(pool,), out=Path(directory), seed=seed, identity="off")
        scoring = ScoringSettings(CANDIDATES, ANSWERS, 1, exhaustive)
        trainer = HardPrefixTrainer(
            Request(options, TargetOptions(heldout_answers=HELDOUT_ANSWERS), scoring), None, output
        )
        task = trainer.load_task(LENGTH, EXHAUSTIVE_STEPS)
        search = TokenSearch(task, SearchSettings(), fit_text(trainer.tokenizer, DEFAULT_INIT, LENGTH))
        trajectory = [(0.0, search.initial_tokens)]
        while len(trajectory) <= EXHAUSTIVE_STEPS if exhaustive else trajectory[-1][0] < seconds:
            (elapsed_seconds, tokens), start_time = trajectory[-1], time.process_time()
            tokens = search.optimize_prompt(tokens, len(trajectory) - 1).tokens
            trajectory.append((elapsed_seconds + time.process_time() - start_time, tokens))
        # Evaluate evenly spaced steps, up to the last one that finished within the time limit `seconds`.
        steps = sorted({*np.linspace(0, len(trajectory) - 1 - (not exhaustive), EVALUATIONS + 1).round().astype(int)})
        return [
            {"step": int(step), "seconds": trajectory[step][0]} | task.evaluate(trajectory[step][1]) for step in steps
        ]


def load_or_compute_curve(path: Path, *arguments: Any) -> list[dict]:
    if not path.exists():
        path.write_text(json.dumps(compute_curve(*arguments)))
    return json.loads(path.read_text())


def print_table(directory: Path) -> None:
    print(f"seed  {'exhaustive':27}  {'raced':27}  share of the time that racing needs")
    for path in sorted(directory.glob("*-raced.json")):
        seed = path.stem.split("-")[0]
        raced, exhaustive_result = (
            json.loads(path.read_text()),
            json.loads((directory / f"{seed}-exhaustive.json").read_text())[-1],
        )
        seconds_to_match = next(
            (row["seconds"] for row in raced if row["heldout_loss"] <= exhaustive_result["heldout_loss"]), None
        )
        share = "never" if seconds_to_match is None else f"{seconds_to_match / exhaustive_result['seconds']:.0%}"
        descriptions = (
            "{heldout_loss:.3f} after {step:2} steps, {seconds:3.0f} s".format(**row)
            for row in (exhaustive_result, raced[-1])
        )
        print(f"{seed:>4}", *descriptions, share, sep="  ")


def plot_curves(directory: Path) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for path in sorted(directory.glob("*.json")):
        scoring, rows = path.stem.split("-")[1], json.loads(path.read_text())
        seconds, losses = ([row[name] for row in rows] for name in ("seconds", "heldout_loss"))
        label = None if scoring in axes.get_legend_handles_labels()[1] else scoring
        axes.plot(seconds, losses, "o-", color=COLOURS[scoring], markersize=3, linewidth=1, label=label)
    axes.set(xlabel="CPU seconds of search", ylabel="Held-out loss (nats a token)")
    axes.set_title(f"L {LENGTH}, {CANDIDATES} candidates, {ANSWERS} answers a step; a line for each seed", fontsize=10)
    axes.set_xlim(0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(directory / "loss-against-time.png", dpi=120)


if __name__ == "__main__":
    POOL, DIRECTORY, CANDIDATES = Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    for SEED in map(int, sys.argv[4:]):
        reference = load_or_compute_curve(DIRECTORY / f"{SEED}-exhaustive.json", POOL, SEED, True)
        load_or_compute_curve(DIRECTORY / f"{SEED}-raced.json", POOL, SEED, False, reference[-1]["seconds"] / 3)
    print_table(DIRECTORY)
    plot_curves(DIRECTORY)
