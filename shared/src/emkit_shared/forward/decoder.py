"""Runs a transformers model one layer at a time with a caller-supplied attention function (the "fast path")."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from emkit_shared.conditions.steering import LayerHook
from emkit_shared.forward.gpu_support import has_grouped_kernel

# The architectures that `Decoder` supports, each tested against transformers. Others use their own forward pass.
FAST_ARCHITECTURES = frozenset(
    {"llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_moe", "phi3", "olmo2", "olmo3", "smollm3", "gpt_oss"}
    | {"gemma2", "gemma3_text", "gemma4_text", "gemma4_unified_text"}
)
# These RoPE types rescale with the longest sequence in a batch, once it exceeds the trained context length.
_LENGTH_DEPENDENT_ROPE = ("longrope", "dynamic")
_ATTENTION_NAME = "emkit"
# Runs a layer with activation checkpointing. Saving RNG state is off: eval mode needs none, and CUDA graphs forbid it.
_run_checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)

# A layer's rotary embedding inputs: (cos, sin), plus the position ids if the model scales its queries by position.
Rotation = tuple[Tensor, ...]


class Attend(Protocol):
    """An attention function. Implementations should be NamedTuples of tensors, to avoid torch.compile recompiles."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor,
        scale: float, window: int | None, softcap: float | None, sinks: Tensor | None, /,
    ) -> Tensor:  # fmt: skip
        """Return (batch, tokens, heads, dim) attention output for (batch, heads, tokens, dim) inputs.

        `window` is the sliding window, including the query token. `sinks` has one attention-sink logit per head.
        """


def _dispatch_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attend: Attend,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    # The next three arguments do not affect attention in eval mode without a KV cache.
    dropout: float = 0.0,
    position_ids: Tensor | None = None,
    use_cache: bool | None = None,
    **unsupported: Any,
) -> tuple[Tensor, None]:
    for name, argument in unsupported.items():
        if argument is not None:
            raise TypeError(f"The fast path does not implement {type(module).__name__}'s attention argument {name}.")
    # `attend` is a required argument, so calling the patched model directly raises instead of running unmasked.
    return attend(query, key, value, scaling, sliding_window, softcap, s_aux), None


AttentionInterface.register(_ATTENTION_NAME, _dispatch_attention)


def run_layer(layer: Any, states: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
    positions = rotation[2] if len(rotation) > 2 else None
    # Gemma 4 layers require a `shared_kv_states` dict to write to, so pass one that is then discarded.
    extra: dict[str, Any] = {"shared_kv_states": {}} if hasattr(layer.self_attn, "store_full_length_kv") else {}
    return layer(
        states, attention_mask=None, position_embeddings=rotation[:2], position_ids=positions, attend=attend, **extra
    )


def get_rope_limit(config: Any) -> float:
    """Return the sequence length above which the model rescales its RoPE frequencies, or inf if it never does."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [entry for entry in rope.values() if isinstance(entry, dict)] or [rope]
    limits = [
        entry["original_max_position_embeddings"]
        if entry["rope_type"] == "longrope"
        else config.max_position_embeddings
        for entry in by_layer_type
        if entry.get("rope_type") in _LENGTH_DEPENDENT_ROPE
    ]
    return min(limits, default=math.inf)


def supports_fast_path(config: Any, max_length: int) -> bool:
    """Return whether `Decoder` matches the model's own forward pass on sequences of up to `max_length` tokens."""
    if config.model_type not in FAST_ARCHITECTURES:
        return False
    if getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision"):
        return False
    # `Decoder` passes only hidden states between layers, but Gemma 4 E2B and E4B layers need further inputs.
    if getattr(config, "hidden_size_per_layer_input", 0) or getattr(config, "num_kv_shared_layers", 0):
        return False
    # In this SmolLM3 config, only the attention mask applies the sliding window, and `Decoder` builds no mask.
    if config.model_type == "smollm3" and "sliding_attention" in config.layer_types and not config.use_sliding_window:
        return False
    return max_length <= get_rope_limit(config)


class FusedRMSNorm(torch.nn.Module):
    """Computes Llama-style RMSNorm in one GPU kernel, where transformers' implementation launches eight."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, states: Tensor) -> Tensor:
        return F.rms_norm(states, self.weight.shape, self.weight, self.variance_epsilon)


class Decoder:
    """Runs a transformers model layer by layer with custom attention. The model must pass `supports_fast_path`.

    The model is patched in place, and adapters that are attached later still apply.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.body = model.get_decoder()
        self.config = self.body.config
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        # (KV heads, head dim) for each layer.
        self.kv_shapes: list[tuple[int, int]] = [
            (self.config.num_attention_heads // layer.self_attn.num_key_value_groups, layer.self_attn.head_dim)
            for layer in self.body.layers
        ]
        self.kv_bytes_per_token = 2 * sum(map(math.prod, self.kv_shapes)) * self.dtype.itemsize
        for module in self.body.modules():
            # Use the fused RMSNorm, except for Gemma, whose RMSNorm has a different formula.
            if type(module).__name__.endswith("RMSNorm") and not self.config.model_type.startswith("gemma"):
                module.__class__ = FusedRMSNorm
        if has_grouped_kernel(model):
            # Pin the MoE kernel: transformers may otherwise choose a different one on each call.
            self.config._experts_implementation = "grouped_mm"
        if get_rope_limit(self.config) < math.inf:
            # Disable RoPE's length-dependent rescaling, which would read the positions from the GPU on every call.
            rotary = self.body.rotary_emb
            by_layer_type = isinstance(rotary.rope_type, dict)
            rotary.rope_type = dict.fromkeys(rotary.rope_type, "default") if by_layer_type else "default"

    def embed(self, ids: Tensor) -> Tensor:
        return self.model.get_input_embeddings()(ids)

    def compute_hidden_states(
        self,
        states: Tensor,
        positions: Tensor,
        attend_by_layer: Sequence[Attend],
        hook: LayerHook = lambda depth, states: states,
        recomputed_layers: int = 0,
        run_layer: Callable[..., Tensor] = run_layer,
    ) -> Tensor:
        """Return the last layer's output, before the final norm, for (batch, tokens, hidden) embeddings `states`.

        The first `recomputed_layers` layers use activation checkpointing. If `run_layer` comes from torch.compile,
        layers of the same type share their compiled code.
        """
        self.config._attn_implementation = _ATTENTION_NAME
        states = hook(0, states)
        layers = zip(self.body.layers, self._compute_rotations(states, positions), attend_by_layer, strict=True)
        for index, (layer, rotation, attend) in enumerate(layers):
            if index < recomputed_layers:
                states = _run_checkpointed(run_layer, layer, states, rotation, attend)
            else:
                states = run_layer(layer, states, rotation, attend)
            states = hook(index + 1, states)
        return states

    def compute_logits(self, states: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(self.body.norm(states))
        cap = getattr(self.config, "final_logit_softcapping", None)
        return logits if cap is None else torch.tanh(logits / cap) * cap

    def _compute_rotations(self, states: Tensor, positions: Tensor) -> list[Rotation]:
        rotary = self.body.rotary_emb
        if isinstance(rotary.rope_type, dict):
            by_type = {layer_type: rotary(states, positions, layer_type) for layer_type in set(self.config.layer_types)}
            return [by_type[layer_type] for layer_type in self.config.layer_types]
        extra_inputs = (positions,) if self.config.model_type == "ministral3" else ()
        return [(*rotary(states, positions), *extra_inputs)] * len(self.body.layers)


def attend_with_mask(
    query: Tensor, key: Tensor, value: Tensor,
    visible: Tensor, scale: float, softcap: float | None, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Compute attention under the boolean mask `visible`, which broadcasts to (batch, heads, queries, keys)."""
    if softcap is None and sinks is None:
        return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True).transpose(1, 2)
    group_size = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(group_size, 1), value.repeat_interleave(group_size, 1)
    scores = query @ key.mT * scale if softcap is None else torch.tanh(query @ key.mT * (scale / softcap)) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1, dtype=torch.float32)
    if sinks is not None:
        weights = weights * (scores.float().logsumexp(-1, keepdim=True) - sinks.view(query.shape[1], -1, 1)).sigmoid()
    return (weights.to(value.dtype) @ value).transpose(1, 2)
