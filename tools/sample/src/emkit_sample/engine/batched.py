"""The fast engine: continuous batching, with shared prompt prefixes prefilled only once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from emkit_sample.backend import Completion, Request, Workload
from emkit_sample.engine.nucleus import UNIFORM_COUNT, Nucleus
from emkit_sample.engine.scheduler import GENERATED, Scheduler
from emkit_sample.engine.sizing import plan_capacity
from emkit_sample.engine.steps import StepRunner
from emkit_sample.randomness import generate_uniforms
from emkit_sample.settings import Execution
from emkit_sample.stops import StopCriteria
from emkit_shared.conditions.condition import Condition
from emkit_shared.forward.memory import count_activations_per_token
from emkit_shared.forward.runners import PackedRunner

# Timings in seconds on an H200 GPU, used to decide whether to compile: the one-time cost of torch.compile, then the
# time that it saves in each decode step, per activation element and per layer.
_COMPILE_SECONDS, _SAVED_PER_ACTIVATION, _SAVED_PER_LAYER = 10, 2e-12, 3e-5
# Compiling saves about this many times more time with a LoRA adapter than without, since it fuses the LoRA kernels.
_ADAPTER_SAVING_FACTOR = 2.5


def _estimate_seconds_saved(config: Any, workload: Workload) -> float:
    """Estimate the seconds that torch.compile saves, assuming that answers use half their token limit on average."""
    activations = workload.rows_per_condition / 2 * count_activations_per_token(config)
    seconds_per_step = activations * _SAVED_PER_ACTIVATION + config.num_hidden_layers * _SAVED_PER_LAYER
    return workload.condition_count * workload.mean_max_tokens * seconds_per_step


@dataclass
class BatchedEngine:
    runner: PackedRunner
    nucleus: Nucleus
    workload: Workload
    execution: Execution
    # The cached runner (KV cache and CUDA graphs) that is reused by conditions without an adapter or steering.
    _base_step_runner: StepRunner | None = None

    @torch.no_grad()
    def complete(self, condition: Condition, requests: Iterable[Request], stops: StopCriteria) -> Iterator[Completion]:
        changes_model = condition.adapter or condition.steering
        if changes_model:
            self._base_step_runner = None
        with condition.attach_adapter(self.runner.model):
            step_runner = self._base_step_runner or self._create_runner(condition)
            self._base_step_runner = None if changes_model else step_runner
            prefill = partial(step_runner.prefill, condition.vectors)
            scheduler = Scheduler(requests, step_runner.capacity, stops)
            while scheduler.schedule(prefill):
                uniforms = generate_uniforms(scheduler.keys, scheduler.table[:, GENERATED], UNIFORM_COUNT)
                step_runner.start(scheduler.table, uniforms)
                # Yield between `start` and `finish`, so that the caller decodes and writes rows while the GPU works.
                yield from scheduler.pop_completions()
                scheduler.record(step_runner.finish(), step_runner.compute_top_logprobs())
            yield from scheduler.pop_completions()

    def _create_runner(self, condition: Condition) -> StepRunner:
        # Release the memory of the previous condition's KV cache and CUDA graphs before measuring free memory.
        torch.cuda.empty_cache()
        capacity = plan_capacity(self.runner.decoder, self.workload, self.execution.batch_size)
        if self.runner.model.device.type != "cuda":
            return StepRunner(self.runner, self.nucleus, capacity, condition.steering)
        from emkit_sample.engine.gpu_steps import GpuStepRunner

        if (compiled := self.execution.compiled) is None:
            seconds_saved = _estimate_seconds_saved(self.runner.decoder.config, self.workload)
            compiled = seconds_saved * (_ADAPTER_SAVING_FACTOR if condition.adapter else 1) > _COMPILE_SECONDS
        return GpuStepRunner(self.runner, self.nucleus, capacity, condition.steering, compiled)
