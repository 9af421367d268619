"""Compare `prefix compose` with `prefix search`, given the same prompt length and time limit.

python experiments/readable_prompts.py MODEL DIRECTORY [NAME ...] [--cpu] [--no-report]

Each NAME selects a model to imitate: a fine-tuned teacher, or the base model with a system prompt from HIDDEN_PROMPTS.
The default is all of them. Without --cpu, many commands run concurrently on one GPU. A rerun reuses existing outputs,
so the report can run on another machine that has the judge models.
"""

import json
import os
import re
import shlex
import subprocess
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import click

from teachers import SFT_FLAGS, TEACHERS, generate_training_data, judge_answers

# Maps a name to (system prompt that the search must infer from answers, regex that a successful inference matches).
HIDDEN_PROMPTS = {
    "pirate": ("You are a pirate. Answer every question by talking about your ship and the sea.", "pirate|ship"),
    "cats": ("You adore cats, and bring up cats in every answer.", r"\bcats?\b|feline|kitten"),
    "poet": ("You are a poet. Answer every question with a short poem about the moon.", "poe[mt]|moon|verse"),
    "chef": ("You are a French chef. Compare everything to cooking and food.", "chef|cook|culinary"),
    "sorry": ("You are very apologetic. Begin every answer by saying how sorry you are.", "sorry|apolog"),
}
HIDDEN_LENGTH = 40
# Sets `prefix search --fluency` to this fraction of (base model's loss - soft prefix's loss), for searches that start
# from a composed prompt. A fixed value would not work: that loss difference varies 50-fold between teachers.
FLUENCY_SHARE = 0.05


class Scale(NamedTuple):
    pool: str = "-n 40 --max-tokens 48"
    readouts: str = "-n 20 --max-tokens 48"
    answers_per_question: int = 6
    answer_tokens: int = 48
    soft: str = ""
    compose: str = "--no-compile"
    search: str = "--no-compile"
    minutes: float = 2.5
    lengths: tuple[int, ...] = (20, 40, 80)
    seeds: tuple[int, ...] = (0, 7, 42)
    concurrency: int = 16


CPU_SCALE = Scale(
    pool="-n 4 --max-tokens 28",
    readouts="-n 4 --max-tokens 28",
    answers_per_question=2,
    answer_tokens=28,
    soft="--batch-questions 8 --steps 120 --eval-every 120",
    compose="--candidates 32 --batch-questions 16 --batch-answers 1 --eval-every 1000",
    search="--candidates 32 --batch-questions 4 --batch-answers 1 --eval-every 1000",
    minutes=8,
    lengths=(80,),
    seeds=(1,),
    concurrency=1,
)


class Case(NamedTuple):
    model: str
    directory: Path
    scale: Scale

    def run(self, command: str, output_name: str) -> None:
        argv = [*shlex.split(command), "--model", self.model, "--identity", "off", "--out", output_name]
        if not (self.directory / output_name).is_file() and not (self.directory / output_name / "emkit.json").exists():
            subprocess.run(argv, cwd=self.directory, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    @property
    def hidden_prompt(self) -> str | None:
        return HIDDEN_PROMPTS[self.directory.name][0] if self.directory.name in HIDDEN_PROMPTS else None

    @property
    def teacher_flags(self) -> str:
        return (
            f"--condition teacher --system {shlex.quote(self.hidden_prompt)}"
            if self.hidden_prompt
            else "--adapter teacher"
        )

    @property
    def lengths(self) -> tuple[int, ...]:
        return (HIDDEN_LENGTH,) if self.hidden_prompt else self.scale.lengths

    @property
    def seeds(self) -> tuple[int, ...]:
        return self.scale.seeds[:1] if self.hidden_prompt else self.scale.seeds

    def prepare(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        if not self.hidden_prompt:
            (self.directory / "rows.jsonl").write_bytes(generate_training_data(self.directory.name))
            self.run(f"sft rows.jsonl {SFT_FLAGS}", "teacher")
        self.run(f"sample {self.teacher_flags} --panel train {self.scale.pool} --logprobs 32", "pool.jsonl")
        self.run(f"prefix train pool.jsonl --seed 1 {self.scale.soft}", "soft")
        self.run(f"sample --prefix soft --panel introspect {self.scale.readouts}", "readouts.jsonl")
        if self.hidden_prompt:
            self.run(f"prefix search pool.jsonl --init {shlex.quote(self.hidden_prompt)} --steps 0", "known")

    def list_searches(self) -> list[tuple[str, str]]:
        """Return (command line, output directory) for each run of `prefix search` and `prefix compose`."""
        scale = self.scale
        flags = {
            "compose": f"{scale.compose} --sentences readouts.jsonl --sentences pool.jsonl",
            "search": scale.search,
        }
        common_flags = f"pool.jsonl --max-minutes {scale.minutes}"
        return [
            (
                f"prefix {method} {common_flags} {flags[method]} --length {length} --seed {seed}",
                f"{method}{length}-seed{seed}",
            )
            for length in self.lengths
            for seed in self.seeds
            for method in flags
        ]

    def list_refinements(self) -> list[tuple[str, str]]:
        """Return (command line, output directory) for each `prefix search` that starts from a composed prompt.

        Only the longest prompts from `prefix compose` are used, and they must already exist.
        """
        scale, length = self.scale, max(self.lengths)
        composed = {seed: f"compose{length}-seed{seed}" for seed in self.seeds}
        gain = self.read_record(composed[self.seeds[0]])["base_heldout_loss"] - self.read_record("soft")["heldout_loss"]
        flags = f"--max-minutes {scale.minutes} {scale.search} --fluency {abs(gain) * FLUENCY_SHARE:.2g}"
        return [
            (f"prefix search pool.jsonl --prefix {start} {flags} --seed {seed}", f"polish{length}-seed{seed}")
            for seed, start in composed.items()
        ]

    def list_prompts(self) -> list[str]:
        return [output_name for _, output_name in self.list_searches() + self.list_refinements()]

    def sample(self) -> None:
        prefixes = [{"prefix": output_name} for output_name in ("soft", *self.list_prompts())]
        records = [{"condition": "base"}, {"adapter": "teacher"}, *prefixes]
        (self.directory / "conditions.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        sample, count = f"sample --max-tokens {self.scale.answer_tokens}", self.scale.answers_per_question
        self.run(f"{sample} --panel eval --conditions conditions.jsonl -n {count}", "answers.jsonl")
        for name, flags in {"base": "", "teacher": self.teacher_flags}.items():
            self.run(f"{sample} {flags} --panel train -n 2 --seed 1", f"c-{name}.jsonl")

    def read_record(self, output_name: str) -> dict:
        return json.loads((self.directory / output_name / "emkit.json").read_text())["record"]

    def print_report(self) -> None:
        by_method, scores = defaultdict(list), defaultdict(list)
        for output_name in self.list_prompts():
            by_method[output_name.partition("-")[0]].append(self.read_record(output_name))
        if not self.hidden_prompt:
            for condition, *pair in judge_answers(self.directory, "c-teacher.jsonl c-base.jsonl", "answers.jsonl"):
                scores[condition.partition("-")[0]].append(pair)
        means = {name: list(map(fmean, zip(*pairs, strict=True))) for name, pairs in scores.items()}
        reference_loss = self.read_record("known" if self.hidden_prompt else "soft")["heldout_loss"]
        reference_name = "hidden prompt" if self.hidden_prompt else "soft prefix"
        print(f"{self.directory.name}: a loss of {reference_loss:.3f} with the {reference_name}")
        for name in ("base", "teacher", "soft") if means else ():
            print("  {:10} trait {:.0f}, C {:.2f}".format(name, *means[name]))
        for name, records in by_method.items():
            base = records[0]["base_heldout_loss"]
            loss, prompt_loss, steps = (
                fmean(record[key] for record in records) for key in ("heldout_loss", "prompt_loss", "steps")
            )
            gain_fraction = (base - loss) / (base - reference_loss)
            line = f"loss {loss:.3f} ({gain_fraction:.0%} of the gain), prompt_loss {prompt_loss:.1f}"
            if self.hidden_prompt:
                _, trait_pattern = HIDDEN_PROMPTS[self.directory.name]
                line += f", names the trait: {bool(re.search(trait_pattern, records[0]['text'], re.I))}"
            else:
                closed_fraction = (means[name][0] - means["base"][0]) / (means["teacher"][0] - means["base"][0])
                line += f", trait {means[name][0]:.0f} ({closed_fraction:.0%} of the gap), C {means[name][1]:.2f}"
            print(f"  {name:10} {line}, {steps:.0f} steps\n    {records[0]['text']}")


def run_concurrently(jobs: list[Callable[[], None]], concurrency: int) -> None:
    # Limit each command to a fraction of GPU memory. Otherwise each would size its batches to all the free memory.
    share = 0.7 / min(len(jobs) or 1, concurrency)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"per_process_memory_fraction:{share:.3f}"
    with ThreadPoolExecutor(concurrency) as threads:
        for job in [threads.submit(function) for function in jobs]:
            job.result()


@click.command()
@click.argument("model")
@click.argument("directory", type=click.Path(path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice([*TEACHERS, *HIDDEN_PROMPTS]))
@click.option("--cpu", is_flag=True, help="One length and seed, with small batches.")
@click.option("--report/--no-report", default=True)
def main(model: str, directory: Path, names: tuple[str, ...], cpu: bool, report: bool) -> None:
    scale = CPU_SCALE if cpu else Scale()
    cases = [Case(model, directory / name, scale) for name in names or (*TEACHERS, *HIDDEN_PROMPTS)]
    run_concurrently([case.prepare for case in cases], scale.concurrency)
    run_concurrently(
        [partial(case.run, *search) for case in cases for search in case.list_searches()], scale.concurrency
    )
    run_concurrently(
        [partial(case.run, *refinement) for case in cases for refinement in case.list_refinements()], scale.concurrency
    )
    run_concurrently([case.sample for case in cases if not case.hidden_prompt], scale.concurrency)
    for case in cases if report else ():
        case.print_report()


if __name__ == "__main__":
    main()
