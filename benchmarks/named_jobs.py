"""Time predefined jobs and their baselines at the sizes of published models. Without a GPU the models are tiny."""

import re
from dataclasses import replace
from typing import NamedTuple

import click

from benchmarks.harness.comparison import Job, compare_job, print_peak_rates
from benchmarks.harness.models import load_model
from benchmarks.jobs.hard_prompts import ComposeJob, QuantizeJob, SearchJob
from benchmarks.jobs.logprob import AnswersJob, ChoicesJob
from benchmarks.jobs.probe import DirectionJob, ShiftJob
from benchmarks.jobs.sample import SampleJob
from benchmarks.jobs.train import TrainJob


class NamedJob(NamedTuple):
    name: str
    job: Job
    # The GPU memory that the job may use. None means all of it.
    gigabytes: int | None = None


SFT = TrainJob(flags="--compile")
PREFIX = TrainJob(prefix_length=16, batch_answers=4, median_tokens=64, flags="--compile")
COMMON_JOBS = [
    NamedJob("sft", replace(SFT, steps=12)),
    NamedJob("prefix", replace(PREFIX, steps=8)),
    NamedJob("sample", SampleJob(warm_up=True)),
]
JOBS_BY_SHAPE = {
    "olmo-3-7b": COMMON_JOBS,
    "qwen3-30b-a3b": COMMON_JOBS,
    "qwen3.5-9b": COMMON_JOBS,
    "qwen2.5-0.5b": [NamedJob("sft", replace(SFT, flags="")), NamedJob("prefix", replace(PREFIX, flags=""))],
    "qwen2.5-7b": [
        NamedJob("sample", SampleJob(baseline_timeout_seconds=60)),
        NamedJob("sample, compiled and warm", SampleJob(flags="--compile", warm_up=True)),
        NamedJob("sample, prefix", SampleJob(condition="prefix")),
        NamedJob("sample, adapter", SampleJob(condition="adapter")),
        NamedJob("sample in 24 GB", SampleJob(), 24),
        NamedJob("sample, ragged", SampleJob(8, 100, 600, 150)),
        NamedJob("sample, 2,000 x 1", SampleJob(2000, 1, 64)),
        NamedJob("sample, 2,000 x 1, 500 shared", SampleJob(2000, 1, 64, system_tokens=500)),
        NamedJob("sample, 64 tokens", SampleJob(max_tokens=64)),
        NamedJob("sample, 64 tokens, 4,000 shared", SampleJob(max_tokens=64, system_tokens=4000)),
        NamedJob("sft", SFT),
        NamedJob("sft in 24 GB", replace(SFT, steps=12), 24),
        NamedJob("sft, long rows", replace(SFT, batch_questions=4, median_tokens=2000, steps=6)),
        NamedJob("prefix, 16 x 1", replace(PREFIX, batch_answers=1)),
        NamedJob("prefix, 16 x 4", replace(PREFIX, steps=12)),
        NamedJob("prefix, 16 x 4, KL", replace(PREFIX, steps=12, uses_kl=True)),
        NamedJob("prefix, 16 x 20", replace(PREFIX, batch_answers=20, steps=5)),
        NamedJob("search, length 20", SearchJob(flags="--compile")),
        NamedJob("search, --exhaustive, 64 candidates", SearchJob(20, 64, 2, "--compile --exhaustive")),
        NamedJob("search, --fluency", SearchJob(flags="--compile --fluency 0.02")),
        NamedJob("search, length 80 in 24 GB", SearchJob(80, flags="--compile"), 24),
        NamedJob("quantize", QuantizeJob("--compile")),
        NamedJob("compose", ComposeJob()),
        NamedJob("logprob, choices", ChoicesJob()),
        NamedJob("logprob, --letters", ChoicesJob(letters=True)),
        NamedJob("logprob, 3,072 questions", ChoicesJob(3072)),
        NamedJob("logprob, answers", AnswersJob()),
        NamedJob("logprob, answers with KL", AnswersJob(flags="--against base")),
        NamedJob("probe, 500 answers", DirectionJob(500)),
        NamedJob("probe, 64 tokens", DirectionJob()),
        NamedJob("probe, 200 tokens", DirectionJob(median_tokens=200)),
        NamedJob("probe, 4,000 answers", DirectionJob(4000)),
        NamedJob("probe, shift", ShiftJob(DirectionJob())),
    ],
    "llama-3.1-8b": [NamedJob("sample, long", SampleJob(52, 10, 2048, 600))],
    "qwen2.5-32b": [
        NamedJob("sample", SampleJob(8, 50, 256, 100)),
        NamedJob("sft", replace(SFT, steps=20)),
        NamedJob("prefix", replace(PREFIX, steps=6)),
    ],
}


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--baseline/--no-baseline", default=True, help="Also time the baseline.")
@click.option("--shrink", default=1, help="Divide the questions and tokens of sampling jobs by this, for debugging.")
def main(patterns: tuple[str, ...], baseline: bool, shrink: int) -> None:
    """Time the jobs whose titles start with one of PATTERNS, such as `olmo` or `qwen2.5-7b (sft|prefix)`.

    Without PATTERNS, time all jobs.
    """
    titles = [f"{shape_name} {job.name}" for shape_name, jobs in JOBS_BY_SHAPE.items() for job in jobs]
    for pattern in patterns:
        if not any(re.match(pattern, title) for title in titles):
            raise click.UsageError("\n  ".join([f"No job begins with {pattern!r}. The jobs are:", *titles]))
    print_peak_rates()
    for shape_name, jobs in JOBS_BY_SHAPE.items():
        selected_jobs = [job for job in jobs if re.match("|".join(patterns), f"{shape_name} {job.name}")]
        if not selected_jobs:
            continue
        with load_model(shape_name) as loaded:
            for name, job, gigabytes in selected_jobs:
                if isinstance(job, SampleJob):
                    question_count, max_tokens = job.question_count // shrink or 1, job.max_tokens // shrink or 1
                    job = replace(job, question_count=question_count, max_tokens=max_tokens)
                compare_job(f"{shape_name} {name}", job, loaded, gigabytes, baseline)


if __name__ == "__main__":
    main()
