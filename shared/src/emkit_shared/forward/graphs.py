"""Captures CUDA graphs, which replay thousands of recorded kernel launches in one call."""

from collections.abc import Callable
from functools import cache

import torch


class GraphPool:
    """Captures CUDA graphs that share one memory pool. Replaying any of them may overwrite the others' outputs."""

    def __init__(self) -> None:
        self._memory = torch.cuda.graph_pool_handle()
        # The allocator cannot release its cached blocks during a capture, so release them now.
        torch.cuda.empty_cache()

    def capture[Result](self, function: Callable[[], Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Return (CUDA graph of `function`, its return value). Run `function` once first to compile its kernels."""
        graph = torch.cuda.CUDAGraph()
        # Capture manually: `torch.cuda.graph` also synchronises and empties the allocator's cache, which is slow.
        stream = _get_capture_stream(torch.cuda.current_device())
        with torch.cuda.stream(stream), torch.compiler.set_stance("eager_on_recompile"):
            # Use thread-local mode, because NCCL's watchdog thread calls CUDA during the capture.
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                return graph, function()
            finally:
                graph.capture_end()


@cache
def _get_capture_stream(device: int) -> torch.cuda.Stream:
    stream = torch.cuda.Stream(device)
    # Run a matmul so that cuBLAS allocates its workspace now. If allocated during capture, it would never be freed.
    with torch.cuda.stream(stream):
        square = torch.zeros(16, 16, device=device)
        torch.addmm(square[0], square, square @ square)
    stream.synchronize()
    return stream
