"""Translates adapter module names for multimodal models, whose names vary by model class and transformers version."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple, Self

from peft.tuners.tuners_utils import check_target_module_exists
from peft.utils.other import get_pattern_key

PEFT_PREFIX = "base_model.model."


class Layout(NamedTuple):
    """The module-name prefixes of the language model's decoder and of its LM head."""

    decoder: str
    head: str

    def translate(self, name: str, target: "Layout") -> str | None:
        """Convert module `name` from this naming layout to `target`, or return None if not in the language model."""
        for old_prefix, new_prefix in zip(self, target, strict=True):
            if f"{name}.".startswith(old_prefix):
                return (new_prefix + f"{name}.".removeprefix(old_prefix)).removesuffix(".")
        return None


TRANSFORMERS_4 = Layout("language_model.model.", "language_model.lm_head.")
MULTIMODAL = Layout("model.language_model.", "lm_head.")
TEXT_ONLY = Layout("model.", "lm_head.")
_LAYOUTS = (TRANSFORMERS_4, MULTIMODAL, TEXT_ONLY)
# Matches the names of vision and audio modules, which text-only input does not use.
_TOWER = re.compile(r"(model\.)?(vision_tower|visual|audio_tower|multi_modal_projector|embed_vision|embed_audio)\.")


def detect_layout(model: Any) -> Layout | None:
    decoder = model.get_decoder()
    prefix = next((f"{name}." for name, module in model.named_modules() if module is decoder), None)
    return next((layout for layout in _LAYOUTS if layout.decoder == prefix), None)


class KeyMapping(NamedTuple):
    # Maps each weight name in the adapter file to its name in the model. Vision and audio weights are omitted.
    keys: dict[str, str]
    # The module naming layouts of (model, adapter), or None if peft can match the names without translation.
    layouts: tuple[Layout, Layout] | None = None

    @classmethod
    def from_keys(cls, keys: Collection[str], model: Any) -> Self:
        model_layout, names = detect_layout(model), {key: key.removeprefix(PEFT_PREFIX) for key in keys}
        text_names = {key: name for key, name in names.items() if not _TOWER.match(name)}
        layouts = {
            key: next((layout for layout in _LAYOUTS if name.startswith(layout.decoder)), None)
            for key, name in text_names.items()
        }
        candidates = [layout for layout in (model_layout, *_LAYOUTS) if layout and layout in layouts.values()]
        is_text_only = set(candidates) == {model_layout} == {TEXT_ONLY} and text_names == names
        if not model_layout or not candidates or is_text_only:
            return cls({key: key for key in keys})
        # Keep only the keys of one naming layout: for some models, `sft` saves each weight under two names.
        renamed = {
            key: PEFT_PREFIX + (candidates[0].translate(name, model_layout) or name)
            for key, name in text_names.items()
            if layouts[key] in (candidates[0], None)
        }
        return cls(renamed, (model_layout, candidates[0]))

    def retarget_config(self, config: Any, model: Any) -> None:
        """Rewrite the target module names in the peft `config`, in place, to the names that `model` uses."""
        if not self.layouts:
            return
        actual, stored = self.layouts
        if config.target_parameters:
            config.target_parameters = [stored.translate(name, actual) or name for name in config.target_parameters]
        if not config.target_modules:
            return
        stored_names = {name: actual.translate(name, stored) for name, _ in model.named_modules()}
        targets = {name: old for name, old in stored_names.items() if old and check_target_module_exists(config, old)}
        for field in ("rank_pattern", "alpha_pattern"):
            pattern = getattr(config, field) or {}
            keys = {name: get_pattern_key(pattern, old) for name, old in targets.items()}
            setattr(config, field, {name: pattern[key] for name, key in keys.items() if key in pattern} | pattern)
        config.target_modules = set(targets)
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
