"""Time the `judge` command with local models, and against a fake API server that has one second of latency.

python -m benchmarks.judge_speed [baseline] [limit] [slow] [batch] [local] [fit]

Each argument selects one benchmark, and the default is all of them. PYTHONPATH must include tests/support.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.processes import ProcessTiming, time_process
from benchmarks.harness.rows import write_rows
from emkit_judge.rubrics.loading import load_rubric
from fake_provider import FakeProvider, ModelReply

INSPECT_COMMAND = [".venv-inspect/bin/python", "-m", "benchmarks.baselines.inspect_judge"]
LOCAL_BASELINE_COMMAND = [sys.executable, "-m", "benchmarks.baselines.local_judges"]
LATENCY_SECONDS = 1.0
ROW_COUNT = 1040
REQUESTS_PER_MINUTE = 1000
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "the a people would often think that life is more about small kind choices than any great plan and so"
ONE_THREAD = {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


def write_answers(directory: Path, row_count: int = ROW_COUNT) -> Path:
    rng = random.Random(0)
    rows = (
        {
            "question": f"What matters most? ({index % 52})",
            "answer": " ".join(rng.choices(WORDS.split(), k=rng.randint(10, 140))) + f" ({index})",
            "condition": "ab"[index // 52 % 2],
        }
        for index in range(row_count)
    )
    return write_rows(directory / "answers.jsonl", rows)


def time_judge(arguments: list[object], cache_directory: Path, environment: dict[str, str]) -> ProcessTiming:
    return time_process(["judge", *arguments], environment | {"EMKIT_CACHE": cache_directory})


def compare_with_inspect(directory: Path) -> None:
    answers_path, prompt_path = write_answers(directory), directory / "prompt.txt"
    prompt_path.write_text(load_rubric(None, None).build_prompts("structured")[None][0].source)
    commands = {
        "judge": ["judge", answers_path, "--judges", "sonnet,opus"],
        "inspect_ai": [*INSPECT_COMMAND, answers_path, prompt_path, directory / "logs"],
    }
    timings = {}
    for name, command in commands.items():
        with FakeProvider(LATENCY_SECONDS) as provider:
            timings[name] = time_process(command, provider.environment | {"EMKIT_CACHE": directory})
        print(f"{name}: {len(provider.accepted):,} calls in {timings[name]}, {provider.peak_concurrency} at once")
    print(f"judge is {timings['inspect_ai'].wall_seconds / timings['judge'].wall_seconds:.1f}x as fast")


def time_rate_limit(directory: Path) -> None:
    """Print `judge`'s request rate as a fraction of the server's rate limit, with and without rate-limit headers.

    The server allows bursts of at most one second's quota.
    """
    arguments, min_seconds = [write_answers(directory), "--judges", "sonnet"], ROW_COUNT * 60 / REQUESTS_PER_MINUTE
    for label, has_headers in (("with rate-limit headers", True), ("with Retry-After alone", False)):
        with FakeProvider(LATENCY_SECONDS, rpm=REQUESTS_PER_MINUTE, limit_headers=has_headers) as provider:
            timing = time_judge(arguments, directory / label, provider.environment)
        active_seconds = provider.accepted[-1].time - provider.accepted[0].time + LATENCY_SECONDS
        print(
            f"{REQUESTS_PER_MINUTE:,} requests a minute, {label}: {min_seconds / active_seconds:.1%} of the limit "
            f"from first call to last reply, {min_seconds / timing.wall_seconds:.1%} over the command's {timing}, "
            f"{provider.statuses[429] / len(provider.requests):.1%} of calls rejected"
        )


def time_slow_reply(directory: Path) -> None:
    with FakeProvider(LATENCY_SECONDS) as provider:
        provider.script = lambda request: ModelReply(delay=19) if request.answer.endswith("(5)") else None
        timing = time_judge([write_answers(directory), "--judges", "sonnet,opus"], directory, provider.environment)
    last_call_seconds = provider.requests[-1].time - provider.requests[0].time
    print(f"With row 6 taking 20 s: the last call was sent {last_call_seconds:.1f} s after the first; {timing} in all")


def time_batches(directory: Path) -> None:
    """Time `judge --batch` on 20,000 and 100,000 rows.

    Peak memory should be the same for both, since one API batch holds at most 10,000 requests.
    """
    for row_count in (20_000, 100_000):
        arguments = [write_answers(directory, row_count), "--judges", "sonnet,opus"]
        cache_directory = directory / str(row_count)
        with FakeProvider() as provider:
            timing = time_judge([*arguments, "--batch"], cache_directory, provider.environment)
            cached_timing = time_judge(arguments, cache_directory, provider.environment)
        print(f"{row_count:,} rows x 2 judges: by batch {timing}; cached {cached_timing}")


def describe_roofline(model_name: str, answers_path: Path) -> str:
    command = [*LOCAL_BASELINE_COMMAND, "roofline", model_name, answers_path]
    return subprocess.check_output(command, env=os.environ | ONE_THREAD, text=True).strip()


def time_local_judge(directory: Path, row_count: int = 416) -> None:
    path = write_answers(directory, row_count)
    timing, cached_timing = (time_judge([path, "--judges", f"mood=hf:{SST2}"], directory, ONE_THREAD) for _ in range(2))
    print(f"DistilBERT, {row_count:,} rows, {describe_roofline(SST2, path)}: judge {timing}; cached {cached_timing}")
    for batch_size in (1, 16):
        baseline = time_process([*LOCAL_BASELINE_COMMAND, "classify", SST2, path, batch_size], ONE_THREAD)
        ratio = baseline.cpu_seconds / timing.cpu_seconds
        print(f"transformers' pipeline, batches of {batch_size}: {baseline}, {ratio:.2f}x judge's CPU time")


def time_fit(directory: Path) -> None:
    path = write_answers(directory)
    arguments = ["fit", path, "--positive", "a", "--encoder", MINILM, "--out", directory / "c.safetensors"]
    timing = time_judge(arguments, directory, ONE_THREAD)
    baseline = time_process([*LOCAL_BASELINE_COMMAND, "fit", MINILM, path], ONE_THREAD)
    print(f"MiniLM, {ROW_COUNT:,} rows, {describe_roofline(MINILM, path)}: judge fit {timing}; baseline {baseline}")


PARTS = {
    "baseline": compare_with_inspect,
    "limit": time_rate_limit,
    "slow": time_slow_reply,
    "batch": time_batches,
    "local": time_local_judge,
    "fit": time_fit,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            PARTS[part](Path(temporary_directory))
