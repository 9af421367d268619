"""Converts a LoRA adapter from Tinker, a hosted fine-tuning service, to peft's format.

Tinker uses peft's file names, but its own module names, and its config does not say which modules it adapted.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

_Weights = dict[str, Tensor]
_HEAD = ".model.unembed_tokens."
_EXPERT_PROJECTIONS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_EXPERT_KEY = re.compile(r"(.*\.experts)\.(w[123])\.(lora_[AB]\.weight)")
# This key suffix identifies Tinker's Qwen3.5 adapters, which adapt q, k and v separately instead of in_proj_qkv.
_QUERY_PART = ".in_proj_q.lora_A.weight"
# Tinker names gpt-oss's attention module `attn`, where transformers has `self_attn`.
_ATTENTION = re.compile(r"(\.model\.layers\.\d+)\.attn\.")


def is_tinker_adapter(config: dict[str, Any], keys: Collection[str]) -> bool:
    """Return whether the adapter uses Tinker's key names, or targets `all-linear` but lacks attention or MLP keys."""
    if any(_HEAD in key or key.endswith(_QUERY_PART) or _EXPERT_KEY.fullmatch(key) for key in keys):
        return True
    has_all_blocks = all(any(block in key for key in keys) for block in (".self_attn.", ".mlp."))
    is_llama_layout = any(".model.layers." in key for key in keys)
    return config.get("target_modules") == "all-linear" and is_llama_layout and not has_all_blocks


def convert_tinker_adapter(config: dict[str, Any], weights: _Weights) -> tuple[dict[str, Any], _Weights]:
    """Return (config, weights) in peft's format. Raise KeyError or RuntimeError for missing or misshapen weights."""
    renamed = {_ATTENTION.sub(r"\1.self_attn.", key.replace(_HEAD, ".lm_head.")): weights[key] for key in weights}
    converted = _fuse_qkv(_split_experts(renamed))
    targets = {key.partition(".lora_")[0].rpartition(".")[2] for key in converted}
    config = config | {"target_modules": sorted(targets)}
    if "in_proj_qkv" in targets:
        config["rank_pattern"] = {"in_proj_qkv": 3 * config["r"]}
        config["alpha_pattern"] = {"in_proj_qkv": 3 * config["lora_alpha"]}
    return config, converted


def _split_experts(weights: _Weights) -> _Weights:
    """Split each (experts, ...) LoRA tensor into one key per expert. If that axis has size 1, all experts share it."""
    matches = {key: match for key in weights if (match := _EXPERT_KEY.fullmatch(key))}
    expert_count = max((len(weights[key]) for key in matches), default=0)
    converted = {key: weight for key, weight in weights.items() if key not in matches}
    for key, match in matches.items():
        module, projection, factor = match.groups()
        for index, weight in enumerate(weights[key].expand(expert_count, -1, -1)):
            converted[f"{module}.{index}.{_EXPERT_PROJECTIONS[projection]}.{factor}"] = weight.clone()
    return converted


def _fuse_qkv(weights: _Weights) -> _Weights:
    """Merge the separate rank-r LoRA matrices of q, k and v into one equivalent rank-3r LoRA on `in_proj_qkv`."""
    converted = dict(weights)
    for module in [key.removesuffix(_QUERY_PART) for key in weights if key.endswith(_QUERY_PART)]:
        down, up = ([converted.pop(f"{module}.in_proj_{part}.lora_{name}.weight") for part in "qkv"] for name in "AB")
        converted[f"{module}.in_proj_qkv.lora_A.weight"] = torch.cat(down)
        converted[f"{module}.in_proj_qkv.lora_B.weight"] = torch.block_diag(*up)
    return converted
