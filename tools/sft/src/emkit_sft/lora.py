"""LoRA layers for training, saved in peft's format.

They do less work than peft's layer, which casts its whole input to float32 and scales its whole output. These layers
cast only the low-rank factors, and scale only the low-rank intermediate result.
"""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from emkit_sft.settings import Settings
from emkit_sft.target_modules import find_block_modules, get_leaf_name, map_stored_names, select_modules
from emkit_shared.conditions.adapter_names import MULTIMODAL, PEFT_PREFIX, TEXT_ONLY, detect_layout
from emkit_shared.conditions.adapters import WEIGHTS_FILE, Adapter, hash_adapter
from emkit_shared.conditions.experts import EXPERT_PROJECTIONS, LoraFactors, is_stacked_experts, run_experts
from emkit_shared.model.checkpoint import ADAPTER_CONFIG_FILE
from emkit_shared.model.tensor_files import write_tensors
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.storage import write_json
from emkit_shared.train.parallel import Weights


class LoraLinear(nn.Module):
    def __init__(self, base: Any, unquantized: Any, rank: int, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = unquantized.weight.T.shape if isinstance(unquantized, Conv1D) else unquantized.weight.shape
        self.base, self.scale = base, scale
        self.down, self.up = _init_factors(base, inputs, outputs, rank, generator)

    def get_peft_weights(self) -> Weights:
        return {"lora_A.weight": self.down, "lora_B.weight": self.up}

    @property
    def weight(self) -> Tensor:
        """The wrapped layer's weight. Exposed because some model architectures read `layer.weight.dtype`."""
        return self.base.weight

    def forward(self, states: Tensor) -> Tensor:
        low_rank = F.linear(states, self.down.to(states.dtype)) * self.scale
        return self.base(states) + F.linear(low_rank, self.up.to(states.dtype))


class LoraExperts(nn.Module):
    """A LoRA layer for mixture-of-experts weights that are stacked in one tensor. Each expert has its own factors."""

    def __init__(self, base: Any, rank: int, scale: float, generator: torch.Generator) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.down, self.up = nn.ParameterDict(), nn.ParameterDict()
        for name in EXPERT_PROJECTIONS:
            weight = getattr(base, name)
            count, outputs, inputs = weight.mT.shape if base.is_transposed else weight.shape
            self.down[name], self.up[name] = _init_factors(base, inputs, outputs, count * rank, generator)

    def get_peft_weights(self) -> Weights:
        # Match peft's key names: it wraps the module once per projection, so the inner one's keys get "base_layer.".
        return {
            f"{wrapper}lora_{letter}.weight": factors[name]
            for wrapper, name in zip(("base_layer.", ""), EXPERT_PROJECTIONS, strict=True)
            for letter, factors in (("A", self.down), ("B", self.up))
        }

    def forward(self, states: Tensor, *routing: Tensor, **named_routing: Tensor) -> Tensor:
        updates = {name: LoraFactors(self.down[name], self.up[name], self.scale) for name in EXPERT_PROJECTIONS}
        return run_experts(self.base, updates, states, *routing, *named_routing.values())


@dataclass(frozen=True)
class Lora:
    # The trainable LoRA matrices, keyed by the parameter names that peft uses.
    weights: Weights
    config: dict[str, Any]
    summary: str
    # Whether to save each weight under two names, so that both text-only and multimodal Qwen3.5 models can load it.
    has_aliases: bool

    @classmethod
    def attach(
        cls,
        model: Any,
        meta_model: Any,
        settings: Settings,
        seed: int,
        multimodal: bool = False,
        initial: Adapter | None = None,
    ) -> "Lora":
        """Add LoRA layers to `model`. Find the target modules in `meta_model`, its unquantised meta-device copy."""
        rank, alpha, rslora = settings.rank, settings.alpha or 0, settings.rslora
        modules, blocks = dict(meta_model.named_modules()), find_block_modules(meta_model)
        targets = select_modules(meta_model, settings, initial)
        scale = alpha / (rank**0.5 if rslora else rank)
        generator = torch.Generator().manual_seed(seed)
        experts = [name for name in targets if is_stacked_experts(modules[name])]
        weights: Weights = {}
        for name in targets:
            base = model.get_submodule(name)
            if name not in experts:
                layer: LoraLinear | LoraExperts = LoraLinear(base, modules[name], rank, scale, generator)
            elif is_stacked_experts(base):
                layer = LoraExperts(base, rank, scale, generator)
            else:
                raise UserError("--target-modules: this model's experts are quantised, and cannot be adapted.")
            model.set_submodule(name, layer)
            weights |= {f"{PEFT_PREFIX}{name}.{key}": weight for key, weight in layer.get_peft_weights().items()}
        if initial:
            with torch.no_grad(), safe_open(initial.directory / WEIGHTS_FILE, "pt") as file:
                for name, key in map_stored_names(initial, meta_model).items():
                    weights[name].copy_(file.get_tensor(key))

        has_aliases = multimodal and detect_layout(meta_model) == TEXT_ONLY

        def add_aliases(names: list[str]) -> list[str]:
            return [*names, *map(_to_multimodal_name, names)] if has_aliases else names

        linear = [name for name in targets if name not in experts]
        leaf_names = {get_leaf_name(name) for name in linear}
        # List targets by short name (up_proj), unless peft would then also match vision layers or experts.
        unambiguous = sum(get_leaf_name(name) in leaf_names for name in modules) == len(linear)
        unambiguous &= not any(map(is_stacked_experts, blocks.values()))
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": model.name_or_path,
            "r": rank,
            "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
            "use_rslora": rslora,
            "lora_dropout": 0.0,
            "bias": "none",
            "target_modules": sorted(leaf_names) if unambiguous else add_aliases(linear),
            "fan_in_fan_out": isinstance(modules[targets[0]], Conv1D),
            "inference_mode": True,
        }
        if parameters := [f"{name}.{projection}" for name in experts for projection in EXPERT_PROJECTIONS]:
            config["target_parameters"] = add_aliases(parameters)
        return cls(weights, config, _describe_modules(blocks, targets, weights), has_aliases)

    def write(self, directory: Path, weights: Weights) -> str:
        if self.has_aliases:
            names = {name: PEFT_PREFIX + _to_multimodal_name(name.removeprefix(PEFT_PREFIX)) for name in weights}
            weights = weights | {alias: weights[name].clone() for name, alias in names.items()}
        write_json(directory / ADAPTER_CONFIG_FILE, self.config)
        write_tensors(directory / WEIGHTS_FILE, weights, {"format": "pt"})
        return hash_adapter(directory)


def _init_factors(base: Any, inputs: int, outputs: int, rank: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    device = next(chain(base.parameters(), base.buffers())).device
    # Initialise as peft does, but on the CPU, so that a seed gives the same weights on every device.
    down = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
    return nn.Parameter(down.to(device)), nn.Parameter(torch.zeros(outputs, rank, device=device))


def _describe_modules(blocks: dict[str, nn.Module], targets: list[str], weights: Weights) -> str:
    adapted = {get_leaf_name(name) for name in targets}
    matrices = {name for name, module in blocks.items() for weight in module.parameters(False) if weight.ndim > 1}
    frozen = {get_leaf_name(name) for name in matrices} - adapted
    count = sum(weight.numel() for weight in weights.values())
    summary = f"Adapting {len(targets)} modules with {count:,} parameters: {', '.join(sorted(adapted))}."
    return summary + (f" Not adapted: {', '.join(sorted(frozen))}." if frozen else "")


def _to_multimodal_name(name: str) -> str:
    return TEXT_ONLY.translate(name, MULTIMODAL) or name
