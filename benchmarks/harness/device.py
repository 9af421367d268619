"""Times calls on the GPU, and measures its peak FLOP/s and bandwidth. Without a GPU the CPU is used, for debugging."""

import gc
import resource
import time
from collections.abc import Callable
from functools import cache

import torch

from benchmarks.harness.processes import RSS_UNIT_BYTES

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
_CUDA_CONTEXT_BYTES = 0.6e9


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that `function` takes, including the device work that it queues."""
    torch.get_device_module(DEVICE).synchronize()
    start = time.perf_counter()
    function()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


@cache
def measure_flops() -> float:
    """Return the FLOP/s that the device sustains over about 1.5 s of large matrix products."""
    size, repeat_count = (8192, 1000) if HAS_GPU else (512, 10)
    left, right = torch.randn(2, size, size, device=DEVICE, dtype=DTYPE)
    torch.mm(left, right)
    return 2 * size**3 * repeat_count / time_call(lambda: [torch.mm(left, right).shape for _ in range(repeat_count)])


@cache
def measure_bandwidth() -> float:
    """Return the bytes per second, read plus written, of a large copy on the device."""
    source, target = torch.ones(2, 2**29 if HAS_GPU else 2**20, dtype=torch.uint8, device=DEVICE)
    target.copy_(source)
    return 200 * len(source) / time_call(lambda: [target.copy_(source) for _ in range(100)])


def limit_memory(gigabytes: float | None) -> None:
    """Release cached GPU memory, and cap torch's allocations to simulate a GPU of `gigabytes`. None removes the cap."""
    gc.collect()
    if HAS_GPU:
        torch.cuda.empty_cache()
        total_bytes = torch.cuda.get_device_properties(0).total_memory
        fraction = (gigabytes * 2**30 - _CUDA_CONTEXT_BYTES) / total_bytes if gigabytes else 1.0
        torch.cuda.set_per_process_memory_fraction(fraction)


def find_largest_batch(row_count: int, time_batch: Callable[[int], float]) -> tuple[int, float]:
    """Return the largest batch size that fits in memory, and the seconds that `time_batch` reports for that size.

    The sizes tried are `row_count` divided by 1, 2, 3 and so on, rounded up.
    """
    for batch_count in range(1, row_count + 1):
        batch_size = -(-row_count // batch_count)
        try:
            return batch_size, time_batch(batch_size)
        except RuntimeError as error:
            # cuBLAS reports a failed allocation as a plain RuntimeError.
            if not isinstance(error, torch.OutOfMemoryError) and "ALLOC_FAILED" not in str(error):
                raise
        gc.collect()
    raise MemoryError("A batch of one row does not fit in memory.")


def print_result(title: str, result: str) -> None:
    """Print `title` and `result`. On a GPU, add the peak GPU memory since the last call and the peak host memory."""
    memory = ""
    if HAS_GPU:
        host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT_BYTES
        memory = f"  (peak {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB, host {host_bytes / 2**30:.1f} GiB)"
        torch.cuda.reset_peak_memory_stats()
    print(f"{title:58s} {result}{memory}", flush=True)
