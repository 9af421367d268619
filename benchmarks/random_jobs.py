"""Time jobs with random settings against their baselines and the hardware limit. Without a GPU the models are tiny."""

from random import Random
from statistics import median

import click

from benchmarks.harness.comparison import Job, compare_job, print_peak_rates
from benchmarks.harness.device import HAS_GPU
from benchmarks.harness.models import SHAPES, load_model
from benchmarks.jobs.probe import DirectionJob
from benchmarks.jobs.sample import SampleJob
from benchmarks.jobs.train import TrainJob

GPU_GIGABYTES = (24, 48)


def generate_jobs(rng: Random) -> list[Job]:
    def sample_size(low: int, high: int) -> int:
        """Return a log-uniform random integer from `low` to `high`. Without a GPU, return a small integer instead."""
        return round(low * (high / low) ** rng.random()) if HAS_GPU else min(low, 8)

    answer_count, max_tokens = sample_size(1, 100), sample_size(32, 512)
    system_tokens = rng.choice([0, sample_size(30, 2000)])
    median_tokens = rng.choice([None, max_tokens // sample_size(2, 6)])
    condition = rng.choice(["base", "adapter", "prefix"])
    sizes = sample_size(100, 2000) // answer_count, answer_count, max_tokens, median_tokens, system_tokens
    return [
        SampleJob(*sizes, condition, question_tokens=sample_size(10, 200)),
        TrainJob(None, sample_size(4, 32), 1, sample_size(30, 500), steps=10),
        TrainJob(sample_size(1, 64), sample_size(4, 16), sample_size(1, 8), sample_size(20, 200), steps=10),
        DirectionJob(2 * sample_size(100, 1000), sample_size(30, 300), sample_size(20, 500)),
    ]


@click.command()
@click.argument("seed", type=int)
@click.option("--models", "model_count", type=click.IntRange(1, len(SHAPES)), default=3, help="The number of models.")
def main(seed: int, model_count: int) -> None:
    """Time `sample`, `sft`, `prefix train` and `probe direction` on random models and input sizes, drawn from SEED."""
    print_peak_rates()
    rng, speedups = Random(seed), []
    for shape_name in rng.sample(sorted(SHAPES), model_count):
        with load_model(shape_name) as loaded:
            weight_gigabytes = sum(weight.nbytes for weight in loaded.model.parameters()) / 2**30
            for job in generate_jobs(rng):
                gigabytes = rng.choice([None, *(size for size in GPU_GIGABYTES if size > weight_gigabytes + 6)])
                title = f"{shape_name} in {gigabytes} GB: {job}" if gigabytes else f"{shape_name}: {job}"
                speedups.append(compare_job(title, job, loaded, gigabytes))
    print(f"Speedup over the baselines: a median of {median(speedups):.2f}x, and at worst {min(speedups):.2f}x")


if __name__ == "__main__":
    main()
