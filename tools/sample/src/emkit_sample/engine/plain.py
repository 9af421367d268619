"""The fallback engine: transformers' `generate` on padded batches, with emkit's sampler and stop criteria."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from emkit_sample.backend import Completion, Request, TokenCompletion, Workload
from emkit_sample.engine.nucleus import UNIFORM_COUNT, Nucleus
from emkit_sample.engine.sizing import estimate_plain_batch_size
from emkit_sample.randomness import generate_uniforms
from emkit_sample.settings import Execution
from emkit_sample.stops import StopCriteria
from emkit_shared.conditions.condition import Condition
from emkit_shared.conditions.prefixes import insert_vectors, replace_soft_ids_with_pad
from emkit_shared.conditions.steering import register_layer_hooks
from emkit_shared.forward.decoder import get_rope_limit
from emkit_shared.model.soft_targets import TopLogprobs

_TRIAL_PROMPT, _OTHER_PROMPT = list(range(20, 26)), list(range(60, 90))
# The relative logit error to tolerate between batched and unbatched runs, keyed by the dtype's size in bytes.
_TOLERANCE_BY_ITEMSIZE = {4: 1e-3, 2: 0.1}


class _Sequence(NamedTuple):
    request: Request
    key: np.uint64


class PlainEngine:
    def __init__(self, model: Any, nucleus: Nucleus, workload: Workload, execution: Execution) -> None:
        self._model, self._nucleus = model, nucleus
        # Reset the config, or `generate` would apply the model's default penalties and cutoffs.
        model.generation_config = GenerationConfig()
        self._batching = _detect_batching_support(model)
        is_batched = self._batching != "none"
        self._batch_size = (execution.batch_size or estimate_plain_batch_size(model, workload)) if is_batched else 1

    def complete(self, condition: Condition, requests: Iterable[Request], stops: StopCriteria) -> Iterator[Completion]:
        waiting = (_Sequence(request, key) for request in requests for key in request.keys)
        with condition.attach_adapter(self._model):
            while window := list(islice(waiting, self._batch_size)):
                answers: dict[int, Completion] = {}
                for group in self._group_indices(window):
                    completions = self._generate_group(condition, [window[index] for index in group], stops)
                    answers.update(zip(group, completions, strict=True))
                yield from (answers[index] for index in range(len(window)))

    def _group_indices(self, window: list[_Sequence]) -> Iterable[list[int]]:
        """Split `window` into batches of indices: one batch if padding is safe, else one per combination of lengths."""
        lengths = [(len(sequence.request.prompt.ids), sequence.request.max_tokens) for sequence in window]
        # Batch unequal lengths only if the longest prompt plus the longest answer fits in `max_positions`, because
        # `generate` keeps extending finished rows.
        max_positions = getattr(self._model.config.get_text_config(), "max_position_embeddings", None) or np.inf
        can_batch_all = self._batching == "any" and np.max(lengths, 0).sum() <= max_positions
        groups: dict[object, list[int]] = {}
        for index, length in enumerate(lengths):
            groups.setdefault(can_batch_all or length, []).append(index)
        return groups.values()

    def _generate_group(self, condition: Condition, group: list[_Sequence], stops: StopCriteria) -> list[Completion]:
        answers: list[Completion] = []
        while batch := group[len(answers) : len(answers) + self._batch_size]:
            try:
                answers += self._generate(condition, batch, stops)
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self._batch_size = len(batch) // 2
        return answers

    def _generate(self, condition: Condition, batch: list[_Sequence], stops: StopCriteria) -> list[TokenCompletion]:
        device, keys = self._model.device, np.array([sequence.key for sequence in batch])
        ids, mask = _pad_left([sequence.request.prompt.ids for sequence in batch])
        answers: list[list[int]] = [[] for _ in batch]
        is_finished = [False] * len(batch)
        step_logprobs: list[TopLogprobs] = []

        def select_tokens(input_ids: Tensor, logits: Tensor) -> Tensor:
            uniforms = generate_uniforms(keys, np.full(len(batch), input_ids.shape[1] - ids.shape[1]), UNIFORM_COUNT)
            tokens = self._nucleus.sample(logits, torch.tensor(uniforms, device=device))
            if self._nucleus.logprobs:
                step_logprobs.append(self._nucleus.compute_top_logprobs(logits))
            for row, token in enumerate(tokens.tolist()):
                if not is_finished[row]:
                    answers[row].append(token)
                    at_limit = len(answers[row]) == batch[row].request.max_tokens
                    is_finished[row] = at_limit or token in stops.end_ids or stops.is_stop_string_complete(answers[row])
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

        with self._register_hooks(condition, ids):
            self._model.generate(
                torch.tensor(replace_soft_ids_with_pad(ids, self._model.config), device=device),
                attention_mask=torch.tensor(mask, device=device),
                max_new_tokens=max(sequence.request.max_tokens for sequence in batch),
                logits_processor=[select_tokens],
                stopping_criteria=[lambda *_, **__: torch.tensor(is_finished, device=device)],
            )
        if not step_logprobs:
            return list(map(TokenCompletion, answers))
        answer_logprobs = map(TopLogprobs, *(np.stack(parts, 1) for parts in zip(*step_logprobs, strict=True)))
        return list(map(TokenCompletion, answers, answer_logprobs))

    def _register_hooks(self, condition: Condition, ids: np.ndarray) -> ExitStack:
        """Register the soft-prefix and steering hooks, which assume that a multi-token input starts at position 0."""
        vectors, steering = condition.vectors, condition.steering

        def insert_prefix(module: Any, inputs: Any, embeddings: Tensor) -> Tensor:
            padding = embeddings.shape[1] - ids.shape[1]
            if padding < 0:
                return embeddings
            return insert_vectors(embeddings, np.pad(ids, ((0, 0), (0, padding))), vectors)

        def steer_states(depth: int, states: Tensor) -> Tensor:
            assert steering
            answer_mask = torch.arange(states.shape[1], device=states.device)[:, None] >= ids.shape[1] - 1
            return steering.make_hook(states.device, states.shape[1] == 1 or answer_mask)(depth, states)

        hooks = ExitStack()
        hooks.enter_context(self._model.get_input_embeddings().register_forward_hook(insert_prefix))
        if steering:
            hooks.enter_context(register_layer_hooks(self._model, steer_states))
        return hooks


def _pad_left(prompts: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the left-padded ids and the attention mask."""
    lengths = np.array([len(prompt) for prompt in prompts])
    mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    ids = np.full(mask.shape, prompts[0][-1])
    ids[mask] = np.concatenate(prompts)
    return ids, mask.astype(np.int64)


def _detect_batching_support(model: Any) -> Literal["any", "equal lengths", "none"]:
    """Test which prompt lengths `model` can batch without changing logits. Some models mishandle padding or batches."""
    unbatched_logits = _compute_trial_logits(model, [])

    def is_unchanged_by(other_prompt: list[int]) -> bool:
        error = (_compute_trial_logits(model, [other_prompt]) - unbatched_logits).norm()
        return bool(error <= _TOLERANCE_BY_ITEMSIZE[min(model.dtype.itemsize, 4)] * unbatched_logits.norm())

    if get_rope_limit(model.config.get_text_config()) == np.inf and is_unchanged_by(_OTHER_PROMPT):
        return "any"
    return "equal lengths" if is_unchanged_by(_OTHER_PROMPT[: len(_TRIAL_PROMPT)]) else "none"


def _compute_trial_logits(model: Any, other_prompts: list[list[int]]) -> Tensor:
    """Return the mean-centred logits of two decode steps for `_TRIAL_PROMPT`, in a batch with `other_prompts`."""
    ids, mask = (torch.tensor(array, device=model.device) for array in _pad_left([*other_prompts, _TRIAL_PROMPT]))
    step_logits = []

    def record_and_repeat_token(input_ids: Tensor, logits: Tensor) -> Tensor:
        step_logits.append(logits[-1] - logits[-1].mean())
        return torch.zeros_like(logits).index_fill_(1, input_ids[-1, -1:], 1)

    model.generate(ids, attention_mask=mask, max_new_tokens=2, logits_processor=[record_and_repeat_token])
    return torch.stack(step_logits)
