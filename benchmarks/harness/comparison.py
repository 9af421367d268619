"""Times a benchmark job with emkit's command and with a baseline. Both times exclude imports and weight loading."""

from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple, Protocol

from benchmarks.harness.device import HAS_GPU, limit_memory, measure_bandwidth, measure_flops, print_result
from benchmarks.harness.models import LoadedModel


class Timing(NamedTuple):
    seconds: float
    # A lower bound on `seconds`: the job's compute time or memory transfer time at peak rates, whichever is longer.
    roofline_seconds: float | None = None
    token_count: float | None = None
    note: str = ""


class Job(Protocol):
    def time_command(self, loaded: LoadedModel) -> Timing: ...

    def time_baseline(self, loaded: LoadedModel) -> Timing | None:
        """Time the baseline, or return None if the job has none. May read the files that `time_command` wrote."""
        ...


def print_peak_rates() -> None:
    if not HAS_GPU:
        print("There is no GPU, so the models are tiny and the times are meaningless.")
    print_result("Roofline", f"{measure_flops() / 1e12:.3g} TFLOP/s and {measure_bandwidth() / 1e12:.2f} TB/s")


def compare_job(
    title: str, job: Job, loaded: LoadedModel, gigabytes: float | None, with_baseline: bool = True
) -> float | None:
    """Time `job` with GPU memory limited to `gigabytes`, print the times, and return the speedup over the baseline."""

    def run_quietly[Result](method: Callable[[LoadedModel], Result]) -> Result:
        limit_memory(gigabytes)
        with (loaded.work_directory / "log").open("a") as log, redirect_stdout(log), redirect_stderr(log):
            return method(loaded)

    timing = run_quietly(job.time_command)
    result = f"{timing.seconds:.3f} s"
    if timing.token_count and timing.roofline_seconds:
        result += f", {timing.token_count / timing.seconds:,.0f} tok/s"
        result += f", {timing.roofline_seconds / timing.seconds:.0%} of the roofline"
    print_result(title, f"{result}; {timing.note}".removesuffix("; "))
    baseline = run_quietly(job.time_baseline) if with_baseline else None
    if baseline is None:
        return None
    speedup = baseline.seconds / timing.seconds
    print_result("  baseline", f"{baseline.seconds:.3f} s, {speedup:.2f}x as long; {baseline.note}")
    return speedup
