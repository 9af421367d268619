"""Selects the modules to adapt: those named by --target-modules and --layers, or those that --adapter covers."""

import re
from typing import Any

from safetensors import safe_open
from torch import nn
from transformers.pytorch_utils import Conv1D

from emkit_sft.settings import Settings
from emkit_shared.conditions.adapter_names import PEFT_PREFIX, KeyMapping
from emkit_shared.conditions.adapters import WEIGHTS_FILE, Adapter
from emkit_shared.conditions.experts import is_stacked_experts
from emkit_shared.pipe.errors import UserError

_LAYER_INDEX = re.compile(r"\.(\d+)\.")
_FACTORS = ("lora_A.weight", "lora_B.weight")
_UNSUPPORTED_FIELDS = ("use_dora", "lora_bias", "rank_pattern", "alpha_pattern", "modules_to_save")


def find_block_modules(model: Any) -> dict[str, nn.Module]:
    blocks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    block_modules = {module for block in blocks for module in block.modules()}
    return {name: module for name, module in model.named_modules() if module in block_modules}


def select_modules(meta_model: Any, settings: Settings, initial: Adapter | None) -> list[str]:
    blocks, targets = find_block_modules(meta_model), settings.target_modules
    # Match exact types, because subclasses such as an MoE router override the forward pass.
    names = [name for name, module in blocks.items() if type(module) in (nn.Linear, Conv1D)]
    experts = [name for name, module in blocks.items() if is_stacked_experts(module)]
    if initial:
        return _find_adapted_modules(initial, meta_model, names, experts)
    if targets:
        names += experts
    available = {get_leaf_name(name) for name in names}
    requested = {name.strip() for name in targets.split(",")} if targets else available
    if requested - available or not requested:
        valid = ", ".join(sorted(available)) or "not found"
        raise UserError(f"--target-modules: this model's projections are {valid}.")
    selected = [name for name in names if get_leaf_name(name) in requested]
    if settings.layers is None:
        return selected
    for layer in sorted(set(settings.layers) - set(map(_get_layer_index, selected))):
        if layer > (last := max(map(_get_layer_index, names))):
            raise UserError(f"--layers: this model's layers are 0 to {last}, so it has no layer {layer}.")
        raise UserError(f"--layers: layer {layer} has none of --target-modules {targets}.")
    selected = [name for name in selected if _get_layer_index(name) in settings.layers]
    if targets and (missing := requested - set(map(get_leaf_name, selected))):
        raise UserError(f"--target-modules: none of these --layers has {', '.join(sorted(missing))}.")
    return selected


def format_inherited_layers(meta_model: Any, selected: list[str], initial: Adapter) -> str | None:
    """Return the `selected` modules' layer indices, such as "1,3", or None if adapter `initial` has no layer filter."""
    layers = sorted(set(map(_get_layer_index, selected)))
    is_subset = len(layers) < len(set(map(_get_layer_index, find_block_modules(meta_model))) - {-1})
    return ",".join(map(str, layers)) if is_subset or "layers" in (initial.provenance.record.params or {}) else None


def map_stored_names(adapter: Adapter, meta_model: Any) -> dict[str, str]:
    """Map each adapter weight's name in `meta_model` to its key in the adapter's file."""
    with safe_open(adapter.directory / WEIGHTS_FILE, "pt") as file:
        return {name: key for key, name in KeyMapping.from_keys(file.keys(), meta_model).keys.items()}


def get_leaf_name(name: str) -> str:
    return name.rpartition(".")[2]


def _get_layer_index(name: str) -> int:
    match = _LAYER_INDEX.search(name)
    return int(match[1]) if match else -1


def _find_adapted_modules(adapter: Adapter, meta_model: Any, linear: list[str], experts: list[str]) -> list[str]:
    stored = map_stored_names(adapter, meta_model).keys()
    parts = {name: [name] for name in linear} | {name: [name, f"{name}.base_layer"] for name in experts}
    keys = {name: {f"{PEFT_PREFIX}{part}.{factor}" for part in parts[name] for factor in _FACTORS} for name in parts}
    selected = [name for name in keys if keys[name] <= stored]
    extras = [field for field in _UNSUPPORTED_FIELDS if adapter.config.get(field)]
    if extras := extras + sorted(stored - set().union(*(keys[name] for name in selected))):
        raise UserError(
            f"sft cannot continue {adapter.name}, which is not plain LoRA of one rank on the model's blocks "
            f"({extras[0]}). Merge it with peft in float32, and pass the result as --model."
        )
    return selected
