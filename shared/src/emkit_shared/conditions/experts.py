"""Applies LoRA to mixture-of-experts (MoE) layers, where one tensor per projection holds all experts' weights.

peft merges the LoRA update into the weights on every forward pass, which copies all experts and loses small updates to
bfloat16 rounding. This module applies the update as a separate low-rank product instead.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.integrations.moe import _grouped_linear

# The names of the MoE parameters that hold all experts' weights, in the order in which peft wraps them.
EXPERT_PROJECTIONS = ("gate_up_proj", "down_proj")
# The LoRA rank is padded to a multiple of this, because grouped matmul needs row strides divisible by 16 bytes.
_RANK_MULTIPLE = 8


class LoraFactors(NamedTuple):
    """An adapter's LoRA matrices. `down` has shape (experts * rank, inputs), and `up` (outputs, rank * experts)."""

    down: Tensor
    up: Tensor
    scale: float


def is_stacked_experts(module: Any) -> bool:
    """Return whether `module` is an MoE block that `run_experts` supports: gated, with stacked expert weights."""
    weights = dict(module.named_parameters(recurse=False))
    return (
        getattr(module, "has_gate", False)
        and not getattr(module, "has_post_expert_norm", False)
        and all(name in weights and weights[name].dtype.itemsize > 1 for name in EXPERT_PROJECTIONS)
    )


def run_experts(
    experts: Any, updates: Mapping[str, LoraFactors], states: Tensor, expert_ids: Tensor, routing_weights: Tensor
) -> Tensor:
    """Return the MoE output for `states`: each token's expert outputs, with LoRA `updates`, weighted and summed."""
    expert_count = len(experts.down_proj)
    sorted_ids, order = expert_ids.flatten().sort()
    group_ends = (sorted_ids[:, None] <= torch.arange(expert_count, device=states.device)).sum(0, dtype=torch.int32)

    def project(name: str, rows: Tensor) -> Tensor:
        output = _grouped_linear(rows, getattr(experts, name), group_ends, is_transposed=experts.is_transposed)
        if experts.has_bias:
            output = output + getattr(experts, f"{name}_bias")[sorted_ids]
        if name not in updates:
            return output
        down, up, scale = updates[name]
        padding = -(len(down) // expert_count) % _RANK_MULTIPLE
        down = F.pad(down.to(rows.dtype).unflatten(0, (expert_count, -1)), (0, 0, 0, padding))
        up = _make_contiguous(F.pad(up.to(rows.dtype).unflatten(1, (-1, expert_count)).permute(2, 0, 1), (0, padding)))
        return output + _grouped_linear(_grouped_linear(rows, down, group_ends) * scale, up, group_ends)

    rows = project("down_proj", experts._apply_gate(project("gate_up_proj", states[order // expert_ids.shape[1]])))
    by_token = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, expert_ids.shape)
    return (by_token * routing_weights[..., None]).sum(1).to(states.dtype)


@torch.library.custom_op("emkit::contiguous", mutates_args=())
def _make_contiguous(tensor: Tensor) -> Tensor:
    """Return a contiguous copy for grouped matmul. torch.compile would optimise away `Tensor.contiguous`."""
    return tensor.clone(memory_format=torch.contiguous_format)


_make_contiguous.register_fake(lambda tensor: tensor.new_empty(tensor.shape))
_make_contiguous.register_autograd(lambda ctx, gradient: gradient)


class UnmergedExperts(ParamWrapper):
    def forward(self, states: Tensor, *routing: Any, **kwargs: Any) -> Tensor:
        layer, updates = self, {}
        while isinstance(layer, ParamWrapper):
            if not layer.disable_adapters:
                down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
                updates[layer.parameter_name] = LoraFactors(down, up, layer.scaling["default"])
            layer = layer.base_layer
        return run_experts(layer, updates, states, *routing, *kwargs.values())


def unmerge_experts(model: nn.Module) -> None:
    """Make peft apply LoRA to the MoE experts of `model` through `run_experts`, instead of merging the weights.

    The adapter can still be disabled and unloaded.
    """
    for module in model.modules():
        if isinstance(module, ParamWrapper) and is_stacked_experts(module.get_base_layer()):
            module.__class__ = UnmergedExperts
