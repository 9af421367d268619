"""Computes the logits of answer tokens. `PackedRunner` packs examples as a prefix tree; `PaddedRunner` pads them."""

from collections.abc import Sequence
from contextlib import nullcontext
from math import inf
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor

from emkit_shared.conditions.prefixes import insert_vectors, replace_soft_ids_with_pad
from emkit_shared.conditions.steering import LayerHook, register_layer_hooks
from emkit_shared.forward.attention import GatheredAttention, to_device
from emkit_shared.forward.decoder import Attend, Decoder, Rotation, get_rope_limit, run_layer, supports_fast_path
from emkit_shared.forward.gpu_support import can_capture_layers, can_capture_training, can_run_triton
from emkit_shared.forward.graphed_layers import GraphedLayers
from emkit_shared.forward.kernel_attention import KernelAttention, get_block_size
from emkit_shared.forward.memory import MemoryBudget, count_activations_per_token, get_mlp_width
from emkit_shared.forward.packing import Example, Indices, Pack, PaddedBatch, pack_examples, split_examples

# Use torch.compile if a job's token count times `count_activations_per_token` exceeds the relevant threshold.
_TRAINING_COMPILE_THRESHOLD, _INFERENCE_COMPILE_THRESHOLD = 2e11, 1e12


def should_compile(config: Any, tokens: float, with_gradient: bool) -> bool:
    threshold = _TRAINING_COMPILE_THRESHOLD if with_gradient else _INFERENCE_COMPILE_THRESHOLD
    return tokens * count_activations_per_token(config) > threshold


def embed_ids(model: Any, ids: Indices, vectors: Tensor | None) -> Tensor:
    """Return (..., hidden) embeddings of `ids`, in which negative ids select rows of the soft prefix `vectors`."""
    states = insert_vectors(model.get_input_embeddings()(to_device(ids.clip(min=0), model.device)), ids, vectors)
    # Make `requires_grad` match that of later layers' inputs, so that torch.compile does not recompile for layer 0.
    return states if states.requires_grad else states.requires_grad_(torch.is_grad_enabled())


class PackedRunner:
    def __init__(self, model: Any, compiled: bool, reserved_bytes: int = 0) -> None:
        self.model, self.decoder = model, Decoder(model)
        # The attention block size of each layer, in tokens. Each is a power of two, so it divides the largest one.
        self._block_sizes = [get_block_size(dim, model.dtype) for _, dim in self.decoder.kv_shapes]
        self._block_size = max(self._block_sizes) if can_run_triton(model) else None
        self.compiled = compiled and self._block_size is not None and can_capture_layers(model)
        self.budget = MemoryBudget(model, self.compiled, reserved_bytes)
        if self.compiled:
            # Raise the limit from 8: each layer type is compiled separately for training, evaluation and the teacher.
            torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
            # Recompute adapter inputs in the backward pass. That is cheap, and saves a third of activation memory.
            torch._functorch.config.ban_recompute_materialized_backward = False
            self._compiled_layer = torch.compile(run_layer, fullgraph=True)

    def enable_graphs(self) -> None:
        """Let `compute_answer_states` replay CUDA graphs during training, where that is faster."""
        if self._block_size and can_capture_training(self.model):
            config = self.decoder.config
            parameters = config.hidden_size * (3 * get_mlp_width(config) + 4 * config.hidden_size)
            adapted = any(weight.requires_grad for weight in self.model.parameters())
            self.budget.graphs = GraphedLayers(self._run_layers, parameters, adapted, self._block_size)

    def split(self, examples: Sequence[Example]) -> list[list[int]]:
        """Return the example indices of each micro-batch. Micro-batches are larger when gradients are disabled."""
        return split_examples(examples, self._get_capacity())

    def pack(self, examples: Sequence[Example]) -> Pack:
        # Pad to at least two attention blocks, because torch.compile would recompile for a block count of 1.
        block = self._block_size
        return pack_examples(examples, block, 2 * block) if block else pack_examples(examples)

    def build_layer_attention(self, packed: Pack) -> list[Attend]:
        device = self.decoder.device
        if not self._block_size:
            return [GatheredAttention(packed, device)] * len(self._block_sizes)
        by_block = {block: KernelAttention.from_pack(packed, block, device) for block in set(self._block_sizes)}
        return [by_block[block] for block in self._block_sizes]

    def compute_hidden_states(
        self, packed: Pack, vectors: Tensor | None, hook: LayerHook = lambda depth, states: states
    ) -> Tensor:
        """Return the last layer's output for each token of `packed`. `hook` receives (1, tokens, hidden) states."""
        return self._run_layers(*self._build_inputs(packed, vectors), hook).squeeze(0)

    def compute_normed_states(self, packed: Pack, vectors: Tensor | None, hook: LayerHook) -> Tensor:
        return self.decoder.body.norm(self.compute_hidden_states(packed, vectors, hook))

    def compute_answer_states(self, examples: Sequence[Example], vectors: Tensor | None) -> Tensor:
        """Return the hidden state that predicts each answer token of one micro-batch, for `compute_logits`."""
        packed = self.pack(examples)
        if (graphs := self.budget.graphs) and torch.is_grad_enabled():
            padded = packed.pad(graphs.choose_padded_size(len(packed.ids), self._get_capacity()))
            with nullcontext() if graphs.has_run else self.budget.measure_activations(len(padded.ids)):
                states = graphs(*self._build_inputs(padded, vectors)).squeeze(0)
        else:
            states = self.compute_hidden_states(packed, vectors)
        return states.index_select(0, to_device(packed.sources, self.decoder.device))

    def compute_logits(self, states: Tensor) -> Tensor:
        return self.decoder.compute_logits(states)

    def _get_capacity(self) -> int:
        block = self._block_size or 1
        return max(self.budget.get_max_tokens(torch.is_grad_enabled()) // block, 1) * block

    def _build_inputs(self, packed: Pack, vectors: Tensor | None) -> tuple[Tensor, Tensor, list[Attend]]:
        positions = to_device(packed.positions, self.decoder.device)
        return embed_ids(self.model, packed.ids, vectors)[None], positions[None], self.build_layer_attention(packed)

    def _run_layers(
        self, states: Tensor, positions: Tensor, attends: Sequence[Attend],
        hook: LayerHook = lambda depth, states: states,
    ) -> Tensor:  # fmt: skip
        recomputed = self.budget.count_recomputed_layers(states.shape[1]) if torch.is_grad_enabled() else 0
        # Check `can_capture_layers` again, because an adapter may have been attached since the runner was created.
        run = self._run_compiled_layer if self.compiled and can_capture_layers(self.model) else run_layer
        return self.decoder.compute_hidden_states(states, positions, attends, hook, recomputed, run)

    def _run_compiled_layer(self, layer: Any, states: Tensor, rotation: Rotation, attend: KernelAttention) -> Tensor:
        for tensor in (states, *rotation):
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        for table in attend:
            torch._dynamo.maybe_mark_dynamic(table, 0)
        return self._compiled_layer(layer, states, rotation, attend)


class PaddedRunner:
    """Runs the model's own forward pass on padded batches. `compute_answer_states` returns logits directly."""

    compiled = False

    def __init__(self, model: Any, reserved_bytes: int = 0) -> None:
        self.model = model
        self.budget = MemoryBudget(model, False, reserved_bytes)

    def enable_graphs(self) -> None:
        """Do nothing: a model's own forward pass may synchronise with the GPU, which graph capture forbids."""

    def split(self, examples: Sequence[Example]) -> list[list[int]]:
        capacity = self.budget.get_max_tokens(torch.is_grad_enabled(), with_logits=True)
        # Run examples one at a time if RoPE scales with length: outputs would depend on the batch's longest example.
        unbatched = get_rope_limit(self.model.config.get_text_config()) < inf
        groups: list[list[int]] = []
        for index in sorted(range(len(examples)), key=lambda index: examples[index].length):
            if not groups or unbatched or (len(groups[-1]) + 1) * examples[index].length > capacity:
                groups.append([])
            groups[-1].append(index)
        return groups

    def pack(self, examples: Sequence[Example]) -> PaddedBatch:
        return PaddedBatch.from_examples(examples)

    def compute_normed_states(self, batch: PaddedBatch, vectors: Tensor | None, hook: LayerHook) -> Tensor:
        with register_layer_hooks(self.model, hook):
            return self._run_module(self.model.base_model, batch, vectors).last_hidden_state

    def compute_answer_states(self, examples: Sequence[Example], vectors: Tensor | None) -> Tensor:
        batch = self.pack(examples)
        logits = self._run_module(self.model, batch, vectors).logits
        return logits.flatten(0, 1).index_select(0, to_device(batch.sources, self.model.device))

    def _run_module(self, module: Any, batch: PaddedBatch, vectors: Tensor | None) -> Any:
        def insert_prefix(table: Any, inputs: Any, embeddings: Tensor) -> Tensor:
            return insert_vectors(embeddings, batch.ids, vectors)

        # Pass `input_ids` instead of `inputs_embeds`, because some models use the ids for further lookups.
        ids = to_device(replace_soft_ids_with_pad(batch.ids, self.model.config), self.model.device)
        mask = to_device(batch.attention_mask, self.model.device)
        with self.model.get_input_embeddings().register_forward_hook(insert_prefix):
            return module(input_ids=ids, attention_mask=mask, use_cache=False)

    def compute_logits(self, states: Tensor) -> Tensor:
        return states


Runner = PackedRunner | PaddedRunner


def make_runner(model: Any, max_length: int, compiled: bool = False, reserved_bytes: int = 0) -> Runner:
    """Return a runner for examples of up to `max_length` tokens, leaving `reserved_bytes` free for the optimiser."""
    if supports_fast_path(model.config.get_text_config(), max_length):
        return PackedRunner(model, compiled, reserved_bytes)
    return PaddedRunner(model, reserved_bytes)
