"""Compare the defaults of `prefix train` with other recipes (hyperparameter sets), in full-length runs on a GPU.

python experiments/prefix_recipes.py MODEL DIRECTORY [SHRINK]

For each teacher, the study in examples/study-full.mk trains prefixes with the defaults. The other recipes reuse that
study's teacher and questions. A small model cannot saturate a GPU, so many commands run concurrently. A rerun reuses
existing outputs. prefix_recipes_report.py judges the answers. SHRINK divides the step counts and the pool sizes, for
debugging.
"""

import json
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from teachers import TEACHERS, generate_training_data

PREFIX_LENGTHS, SEEDS = (1, 4, 16, 64), (0, 7, 42)


class Recipe(NamedTuple):
    flags: str
    steps: int
    batch_answers: int
    teachers: tuple[str, ...] = TEACHERS
    seeds: tuple[int, ...] = SEEDS[:1]


# A relative learning rate of 0.04 approximates the original study's absolute rate of 5e-4 on that study's model.
EXACT_FLAGS = "--relative-lr 0.04 --schedule constant --init 'You are a helpful assistant.'"
RECIPES = {
    "adamw": Recipe("--optimizer adamw", 1500, 4, seeds=SEEDS),
    "exact": Recipe(f"--optimizer adamw {EXACT_FLAGS}", 3000, 20, TEACHERS[:1]),
    "short": Recipe("--optimizer muon", 350, 1, TEACHERS[:2]),
    "short_rate5": Recipe("--optimizer muon --relative-lr 5", 350, 1, TEACHERS[:2]),
    "short_rate20": Recipe("--optimizer muon --relative-lr 20", 350, 1, TEACHERS[:2]),
}
DEFAULTS = Recipe("", 500, 1)


def run_command(command: str, run_flags: list[str] | None = None) -> None:
    argv = shlex.split(command) + [argument for flags in run_flags or [] for argument in ("--each", flags)]
    subprocess.run(argv, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)


class Comparison:
    """Trains and samples prefixes with every entry of RECIPES, for the teacher that `study.name` names."""

    def __init__(self, model: str, study: Path, shrink: int) -> None:
        self.model, self.study, self.shrink = model, study, shrink
        self.soft_pool, self.plain_pool = study / "pool/shard-0.jsonl", study / "pool/plain.jsonl"
        self.common_flags = f"--eval {study}/pool/heldout.jsonl --model {model}"

    def make_targets(self, *files: str) -> None:
        study, size = self.study, f"STEPS={DEFAULTS.steps // self.shrink} POOL_ANSWERS={170 // self.shrink or 1}"
        settings = f"SETTINGS=examples/study-full.mk MODEL={self.model} DATA={study}/rows.jsonl STUDY={study} {size}"
        run_command(
            f"make -j 2 -f study/study.mk LAUNCHER=env {settings} " + " ".join(f"{study}/{file}" for file in files)
        )

    def train_teacher(self) -> None:
        self.study.mkdir(parents=True, exist_ok=True)
        (self.study / "rows.jsonl").write_bytes(generate_training_data(self.study.name))
        self.make_targets("pool/shard-0.jsonl", "pool/heldout.jsonl")

    def sample_plain_pool(self) -> None:
        teacher = f"--adapter {self.study}/teacher --condition teacher --max-tokens 48 --tokens"
        run_command(
            f"sample {self.study}/questions/train.jsonl {teacher} -n {2000 // self.shrink} --out {self.plain_pool}"
        )

    def run_study(self) -> None:
        conditions = ["base", "base-identity-off", "helpful", "teacher"]
        conditions += [f"k{k}-seed{seed}" for k in PREFIX_LENGTHS for seed in SEEDS]
        answers = [f"answers/{name}.jsonl" for name in conditions]
        self.make_targets(*answers, "classifier/teacher.jsonl", "classifier/base.jsonl")

    def train_recipes(self, names: list[str], ks: tuple[int, ...]) -> None:
        """Train a prefix for each RECIPES entry in `names` and each prefix length in `ks`, in one process.

        The entries must share one optimiser, because the optimiser determines which pool file is read.
        """
        runs = [
            f"{recipe.flags} --steps {recipe.steps // self.shrink} --batch-answers {recipe.batch_answers} "
            f"-k {k} --seed {seed} --out {self.study}/others/{name}-k{k}-seed{seed}"
            for name, recipe in RECIPES.items()
            if name in names and self.study.name in recipe.teachers
            for seed in recipe.seeds
            for k in ks
        ]
        if runs:
            run_command(
                f"prefix train {self.soft_pool if 'muon' in runs[0] else self.plain_pool} {self.common_flags}", runs
            )

    def quantize_prefix(self, name: str, prefix: str) -> None:
        path_flags = f"--prefix {self.study}/{prefix} --out {self.study}/others/{name}_rounded-k16-seed0"
        run_command(f"prefix quantize {self.soft_pool} {self.common_flags} --ascii --no-compile {path_flags}")

    def quantize_and_sample(self) -> None:
        """Convert the 16-vector Muon and AdamW prefixes to text. Sample from both texts and all `adamw` prefixes."""
        with ThreadPoolExecutor() as threads:
            list(
                threads.map(
                    self.quantize_prefix, ["defaults", "adamw"], ["prefixes/k16-seed0", "others/adamw-k16-seed0"]
                )
            )
        prefix_directories = sorted([*self.study.glob("others/adamw-*"), *self.study.glob("others/*_rounded-*")])
        runs = [f"--prefix {path} --out {self.study}/answers/{path.name}.jsonl" for path in prefix_directories]
        run_command(f"sample --panel eval --model {self.model} -n 6 --max-tokens 48", runs)

    def count_tokens(self) -> None:
        """Write tokens.json: the tokens that a full run trains on, by recipe and K, extrapolated from 20 batches."""
        from emkit_prefix.options import TargetOptions
        from emkit_prefix.target import read_target
        from emkit_shared.forward.packing import pack_examples
        from emkit_shared.train.options import JobOptions
        from emkit_shared.train.output import OutputDirectory

        with TemporaryDirectory() as directory, OutputDirectory(Path(directory)) as output:
            target = read_target(output, JobOptions(files=(self.plain_pool,), out=Path(directory)), TargetOptions())

            def count_recipe_tokens(recipe: Recipe, k: int) -> int:
                batches = (target.pool.sample_batch(step, 16, recipe.batch_answers, 0) for step in range(20))
                sizes = [
                    len(pack_examples(target.build_examples(batch, target.make_soft_renderer(k))).ids)
                    for batch in batches
                ]
                return round(np.mean(sizes) * recipe.steps)

            recipes = RECIPES | {"defaults": DEFAULTS}
            counts = {
                name: {k: count_recipe_tokens(recipe, k) for k in PREFIX_LENGTHS} for name, recipe in recipes.items()
            }
        (self.study / "tokens.json").write_text(json.dumps(counts))

    def run_all(self) -> None:
        self.train_teacher()
        with ThreadPoolExecutor(16) as threads:
            jobs = [
                threads.submit(self.run_study),
                threads.submit(self.train_recipes, [name for name in RECIPES if "short" in name], PREFIX_LENGTHS),
            ]
            self.sample_plain_pool()
            # Skip K = 1, which the original study did not train.
            exact = threads.submit(self.train_recipes, ["exact"], PREFIX_LENGTHS[1:])
            jobs.append(threads.submit(self.train_recipes, ["adamw"], PREFIX_LENGTHS))
            self.count_tokens()
            for job in jobs:
                job.result()
            self.quantize_and_sample()
            exact.result()


if __name__ == "__main__":
    shrink = int(sys.argv[3]) if len(sys.argv) > 3 else 1
    comparisons = [Comparison(sys.argv[1], Path(sys.argv[2], name), shrink) for name in TEACHERS]
    with ThreadPoolExecutor(len(comparisons)) as pool:
        list(pool.map(Comparison.run_all, comparisons))
