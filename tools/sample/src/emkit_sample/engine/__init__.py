"""The torch backend: a continuous-batching engine, and a fallback engine for unsupported architectures."""

from typing import Any

from emkit_sample.backend import Backend, Workload
from emkit_sample.engine.batched import BatchedEngine
from emkit_sample.engine.nucleus import Nucleus
from emkit_sample.engine.plain import PlainEngine
from emkit_sample.settings import Execution, Sampling
from emkit_shared.forward.decoder import supports_fast_path
from emkit_shared.forward.gpu_support import can_run_triton
from emkit_shared.forward.runners import PackedRunner
from emkit_shared.pipe.terminal import print_notice


def open_engine(model: Any, sampling: Sampling, workload: Workload, execution: Execution) -> Backend:
    config = model.config.get_text_config()
    nucleus_class = Nucleus
    if can_run_triton(model, attention=False):
        from emkit_sample.engine.nucleus_kernel import KernelNucleus

        nucleus_class = KernelNucleus
    nucleus = nucleus_class(sampling.temperature, sampling.top_p, sampling.logprobs)
    is_supported = supports_fast_path(config, workload.max_sequence_length)
    if is_supported and (model.device.type == "cpu" or can_run_triton(model)):
        return BatchedEngine(PackedRunner(model, compiled=False), nucleus, workload, execution)
    print_notice(f"The fast engine does not support this {config.model_type} job, so it uses transformers' generate.")
    return PlainEngine(model, nucleus, workload, execution)
