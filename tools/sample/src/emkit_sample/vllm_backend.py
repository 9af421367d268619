"""The in-process vLLM backend. It submits one request per answer, and vLLM's prefix cache reuses shared prompts."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from emkit_sample.backend import Completion, Request, TokenCompletion, Workload
from emkit_sample.job import SamplingJob
from emkit_sample.scale_out import check_adapter_effect, check_job, derive_row_seeds, list_adapters
from emkit_sample.settings import MAX_LOGPROBS, NO_CUTOFFS, NO_PENALTIES, Execution
from emkit_sample.stops import StopCriteria
from emkit_shared.chat.rendering import Prompt
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.conditions.condition import Condition
from emkit_shared.conditions.prefixes import insert_vectors
from emkit_shared.model.soft_targets import TopLogprobs
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.jsonl import Row

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# Two limits, in batches: how many answers may be unfinished in vLLM, and how many submitted but not yet yielded.
_SUBMITTED_BATCHES, _UNWRITTEN_BATCHES = 2, 16


def build_engine_arguments(job: SamplingJob, workload: Workload, execution: Execution) -> Row:
    source = job.source
    arguments = {
        "model": source.name,
        "revision": source.revision,
        "dtype": source.dtype_name,
        "trust_remote_code": source.trust_remote_code,
        "load_format": "safetensors",
        "generation_config": "vllm",
        "max_model_len": workload.max_sequence_length,
        "tensor_parallel_size": execution.tensor_parallel or 1,
        "enable_prompt_embeds": any(condition.additions.soft_length for condition in job.conditions),
        "enforce_eager": execution.compiled is False,
    }
    if execution.batch_size:
        arguments["max_num_seqs"] = execution.batch_size
    if job.sampling.logprobs:
        # Request log-probabilities after temperature and top-p. By default, vLLM returns them before both.
        arguments |= {"logprobs_mode": "processed_logprobs", "max_logprobs": MAX_LOGPROBS}
    if adapters := list_adapters(job):
        if source.device.type == "cuda" and source.dtype_name == "float32":
            raise UserError("On a GPU, vLLM applies adapters only in bfloat16. Change --dtype, or use --backend torch.")
        arguments |= {"enable_lora": True, "max_lora_rank": max(map(_round_up_lora_rank, adapters))}
    return arguments | dict(execution.vllm_option or ())


def _round_up_lora_rank(adapter: Adapter) -> int:
    rank = max([adapter.config["r"], *(adapter.config.get("rank_pattern") or {}).values()])
    if rank > LORA_RANKS[-1]:
        raise UserError(f"{adapter.name} has rank {rank}, above vLLM's limit of {LORA_RANKS[-1]}. Use --backend torch.")
    return next(allowed_rank for allowed_rank in LORA_RANKS if allowed_rank >= rank)


class VllmBackend:
    def __init__(self, job: SamplingJob, workload: Workload, execution: Execution) -> None:
        check_job(job)
        arguments = build_engine_arguments(job, workload, execution)
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        try:
            from vllm import LLM
            from vllm.lora.request import LoRARequest
            from vllm.platforms import current_platform
        except ImportError as error:
            raise UserError(f"vLLM is installed but does not load: {get_first_line(error)}") from error
        if job.source.requested_device not in (None, current_platform.device_type):
            raise UserError("--backend vllm chooses its own devices. Leave out --device, and set CUDA_VISIBLE_DEVICES.")

        self._sampling, self._dtype = job.sampling, getattr(torch, job.source.dtype_name)
        self._loras = {
            adapter.hash: LoRARequest(adapter.hash, lora_id, str(adapter.directory.absolute()))
            for lora_id, adapter in enumerate(list_adapters(job), 1)
        }
        with _translate_vllm_errors():
            self._llm = LLM(**arguments)
            self._check_adapters(job)

    def complete(self, condition: Condition, requests: Iterable[Request], stops: StopCriteria) -> Iterator[Completion]:
        engine = self._llm.llm_engine
        batch = engine.vllm_config.scheduler_config.max_num_seqs
        lora = self._loras[condition.adapter.hash] if condition.adapter else None
        waiting = self._iter_inputs(condition, requests, stops)
        finished: dict[int, TokenCompletion] = {}
        submitted_count = written_count = 0
        while True:
            pending = submitted_count - written_count
            quota = min(_SUBMITTED_BATCHES * batch - pending + len(finished), _UNWRITTEN_BATCHES * batch - pending)
            with _translate_vllm_errors():
                for prompt, parameters in islice(waiting, quota):
                    engine.add_request(str(submitted_count), prompt, parameters, lora_request=lora)
                    submitted_count += 1
                if written_count == submitted_count:
                    return
                finished.update(self._step(stops))
            while written_count in finished:
                yield finished.pop(written_count)
                written_count += 1

    def _step(self, stops: StopCriteria) -> Iterator[tuple[int, TokenCompletion]]:
        engine = self._llm.llm_engine
        for output in engine.step():
            answer = output.outputs[0]
            if output.finished and answer.finish_reason not in ("stop", "length"):
                raise UserError(f"vLLM aborted an answer ({answer.finish_reason}). With --out, a rerun continues.")
            if output.finished:
                yield int(output.request_id), self._to_completion(answer)
            # Stop strings are checked here, because vLLM's `stop` parameter would also apply to the thinking.
            elif stops.is_stop_string_complete(answer.token_ids):
                engine.abort_request([output.request_id])
                yield int(output.request_id), self._to_completion(answer)

    def _to_completion(self, answer: Any) -> TokenCompletion:
        ids = list(answer.token_ids)
        if not self._sampling.logprobs:
            return TokenCompletion(ids)
        logprobs = [{token: entry.logprob for token, entry in position.items()} for position in answer.logprobs]
        return TokenCompletion(ids, TopLogprobs.from_vllm(logprobs, ids, self._sampling.logprobs))

    def _iter_inputs(
        self, condition: Condition, requests: Iterable[Request], stops: StopCriteria
    ) -> Iterator[tuple[Any, Any]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        settings = (
            NO_PENALTIES | NO_CUTOFFS | {"temperature": self._sampling.temperature, "top_p": self._sampling.top_p}
        )
        settings |= {"ignore_eos": True, "stop_token_ids": sorted(stops.end_ids), "detokenize": False}
        settings["logprobs"] = self._sampling.logprobs
        settings["output_kind"] = RequestOutputKind.CUMULATIVE if stops.strings else RequestOutputKind.FINAL_ONLY
        for request in requests:
            (prompt,) = self._llm.renderer.render_cmpl([self._build_prompt(request.prompt, condition)])
            for seed in derive_row_seeds(request):
                yield prompt, SamplingParams(max_tokens=request.max_tokens, seed=seed, **settings)

    def _build_prompt(self, prompt: Prompt, condition: Condition) -> Row:
        if condition.vectors is None:
            return {"prompt_token_ids": prompt.ids}
        # vLLM embeds the real tokens itself, and reads `prompt_embeds` only at the positions of the soft prefix.
        ids, zeros = np.array(prompt.ids), torch.zeros(len(prompt.ids), condition.vectors.shape[1], dtype=self._dtype)
        return {
            "prompt_token_ids": ids.clip(min=0).tolist(),
            "prompt_is_token_ids": (ids >= 0).tolist(),
            "prompt_embeds": insert_vectors(zeros, ids, condition.vectors),
        }

    def _check_adapters(self, job: SamplingJob) -> None:
        """Load and test every adapter up front, so that a broken one fails before any row is written."""
        from vllm import SamplingParams

        ids = job.render_prompt(job.conditions[0], next(iter(job.questions))).ids
        prompt = {"prompt_token_ids": [token for token in ids if token >= 0]}

        def get_top_logprobs(lora: Any) -> dict[int, float]:
            parameters = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
            # Set `cache_salt`, so that the job's real requests cannot reuse this test prompt's prefix cache entries.
            salted_prompt = prompt | {"cache_salt": "check"}
            (output,) = self._llm.generate([salted_prompt], parameters, lora_request=lora, use_tqdm=False)
            return {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}

        base_logprobs = get_top_logprobs(None) if self._loras else None
        for adapter in list_adapters(job):
            check_adapter_effect(adapter, get_top_logprobs(self._loras[adapter.hash]), base_logprobs)


@contextmanager
def _translate_vllm_errors() -> Iterator[None]:
    from vllm.exceptions import VLLMError

    try:
        yield
    except (VLLMError, ValueError, RuntimeError) as error:
        # Show the whole message: the first line of a validation error gives only the number of errors.
        raise UserError(f"vLLM failed: {' '.join(str(error).split())[:500]}") from error
