"""Judge the output of prefix_recipes.py, print its tables, and plot the figures of the README and docs/results.md.

python experiments/prefix_recipes_report.py DIRECTORY
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plt

from prefix_recipes import PREFIX_LENGTHS
from teachers import TEACHERS, judge_answers

LABELS = {
    "exact": "The study's recipe: AdamW, 3,000 steps of 16 x 20",
    "adamw": "AdamW, 1,500 steps of 16 x 4",
    "defaults": "The defaults: Muon, 500 steps of 16 x 1",
}


def run_shell(command: str, directory: Path) -> None:
    subprocess.run(command, shell=True, cwd=directory, check=True)


def parse_condition(condition: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:(\w+)-)?k(\d+)-seed\d+", condition)
    return (match[1] or "defaults", int(match[2])) if match else (condition, 0)


def read_losses(study: Path) -> dict[tuple[str, int], list[float]]:
    """Return a mapping from (recipe name, prefix length) to the held-out losses, one per training seed."""
    losses = defaultdict(list)
    for path in sorted([*study.glob("prefixes/*/emkit.json"), *study.glob("others/*/emkit.json")]):
        losses[parse_condition(path.parent.name)].append(json.loads(path.read_text())["record"]["heldout_loss"])
    return losses


def judge_behaviour(study: Path) -> dict[tuple[str, int], list[tuple[float, float]]]:
    """Judge the answers in `study`. Map (recipe name, prefix length) to a pair of scores for each answer.

    The scores are the strength of the teacher's trait (0 to 100), and the probability that the answer is the teacher's.
    """
    scores = defaultdict(list)
    for condition, trait, teacher_probability in judge_answers(
        study, "classifier/teacher.jsonl classifier/base.jsonl", "answers/*.jsonl"
    ):
        scores[parse_condition(condition)].append((trait, teacher_probability))
    return scores


def print_table(study: Path) -> None:
    loss, scored, tokens = read_losses(study), judge_behaviour(study), json.loads((study / "tokens.json").read_text())
    print(f"{study.name}: recipe, K, share of AdamW's tokens, held-out loss (its range over seeds), trait, C")
    for recipe, k in sorted(loss.keys() | scored.keys(), key=lambda key: key[::-1]):
        share = f"{tokens[recipe][str(k)] / tokens['adamw'][str(k)]:.1%}" if recipe in tokens else ""
        seed_losses, scores = loss.get((recipe, k)), list(map(fmean, zip(*scored.get((recipe, k), []), strict=True)))
        spread = f"{fmean(seed_losses):.3f} ({min(seed_losses):.3f} to {max(seed_losses):.3f})" if seed_losses else ""
        print(f"  {recipe:18} {k:3} {share:>7}  {spread:24}" + ("{:5.1f} {:.3f}".format(*scores) if scores else ""))


def plot_figures(study: Path) -> None:
    lines = (study / "scored.jsonl").read_bytes().splitlines(keepends=True)
    others = {path.name for path in (study / "others").iterdir()}
    (study / "study.jsonl").write_bytes(b"".join(line for line in lines if json.loads(line)["condition"] not in others))
    gate = Path(__file__).resolve().parents[1] / "examples/demo-gate.yaml"
    run_shell(f"stats gate --spec {gate} --format table study.jsonl", study)
    run_shell(f"stats plot alpha-c --spec {gate} --metric mood.positive --out ../study-full.png study.jsonl", study)

    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    loss = read_losses(study)
    for (recipe, label), colour in zip(LABELS.items(), ("#999999", "#E69F00", "#0072B2"), strict=True):
        if not (ks := [k for k in PREFIX_LENGTHS if loss[recipe, k]]):
            continue
        axes.plot(ks, [fmean(loss[recipe, k]) for k in ks], color=colour, label=label)
        axes.scatter(
            *zip(*((k, value) for k in PREFIX_LENGTHS for value in loss[recipe, k]), strict=True), s=12, color=colour
        )
    axes.set(xscale="log", xlabel="Vectors in the prefix (K)", ylabel="Held-out loss (nats a token)")
    axes.set_xticks(PREFIX_LENGTHS, list(map(str, PREFIX_LENGTHS)))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(study.parent / "loss-against-k.png", dpi=130)


if __name__ == "__main__":
    for teacher in TEACHERS:
        print_table(Path(sys.argv[1], teacher))
    plot_figures(Path(sys.argv[1], TEACHERS[0]))
