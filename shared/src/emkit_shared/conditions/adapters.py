"""PEFT LoRA adapters, which run alongside the frozen base weights and are never merged into them."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from emkit_shared.chat.template_files import TEMPLATE_FILES, find_saved_template
from emkit_shared.conditions.adapter_names import PEFT_PREFIX, KeyMapping
from emkit_shared.conditions.experts import unmerge_experts
from emkit_shared.conditions.provenance import PROVENANCE_FILE, Provenance
from emkit_shared.conditions.tinker import convert_tinker_adapter, is_tinker_adapter
from emkit_shared.model.checkpoint import ADAPTER_CONFIG_FILE, CheckpointSpec
from emkit_shared.model.tensor_files import write_tensors
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.files.storage import get_cache_directory, write_json
from emkit_shared.pipe.hashes import hash_file, hash_json
from emkit_shared.pipe.hub import describe_hub_error

WEIGHTS_FILE = "adapter_model.safetensors"
# Unsupported adapter config fields: each makes peft modify the base model or read the input token ids.
_UNSUPPORTED_FIELDS = ("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config")
_BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal")
# If LoRA targets the embeddings or the LM head, peft also saves their base weight under a key with this suffix.
_BASE_WEIGHT_SUFFIX = ".base_layer.weight"
_SINGLE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(frozen=True)
class Adapter:
    name: str
    # The adapter's files in peft's format. For a Tinker adapter, this is a converted copy in the cache.
    directory: Path
    config: dict[str, Any]
    provenance: Provenance
    hash: str

    @classmethod
    def read(cls, name: str) -> Self:
        directory = _locate_adapter(name)
        for file in (ADAPTER_CONFIG_FILE, WEIGHTS_FILE):
            if not (directory / file).is_file():
                raise UserError(f"{name} is not a finished adapter: it holds no {file}.")
        config = read_json(directory / ADAPTER_CONFIG_FILE)
        _check_supported(config, name)
        weights_hash = hash_adapter(directory)
        if (directory / PROVENANCE_FILE).exists():
            provenance = Provenance.read(directory)
        else:
            base_model = config.get("base_model_name_or_path")
            provenance = Provenance(base_model, trained=weights_hash, template=find_saved_template(directory))
        if is_tinker_adapter(config, _read_shapes(directory)):
            directory = _convert_to_cache(directory, config, weights_hash)
            config = read_json(directory / ADAPTER_CONFIG_FILE)
        return cls(name, directory, config, provenance.drop_stale_record(weights_hash), weights_hash)

    def check_compatible(self, source: CheckpointSpec) -> None:
        """Raise UserError if the adapter's weight names or shapes do not match the model `source`. peft only warns."""
        for field in ("use_dora", "modules_to_save", "trainable_token_indices"):
            if source.split and self.config.get(field):
                raise UserError(f"The adapter {self.name} sets {field}, which --split-model does not support.")
        meta_model = source.build_meta_model()
        shapes = _read_shapes(self.directory)
        mapping = KeyMapping.from_keys(shapes, meta_model)
        for key in mapping.keys:
            if key.endswith(_BASE_WEIGHT_SUFFIX):
                self._check_base_copy(key, meta_model, source)
        with torch.device("meta"):
            peft_model = self._wrap(meta_model, mapping)
            state = get_peft_model_state_dict(peft_model, save_embedding_layers=False)
        expected = {key: list(tensor.shape) for key, tensor in state.items()}
        stored = {name: shapes[key] for key, name in mapping.keys.items() if not key.endswith(_BASE_WEIGHT_SUFFIX)}
        if any(map(_SINGLE_EXPERT.search, stored)):
            stored = self._stack_expert_shapes(stored, peft_model)
        problems = {
            "match no adapted module": stored.keys() - expected.keys(),
            "are missing": expected.keys() - stored.keys(),
            "have a different shape": {key for key in stored.keys() & expected.keys() if stored[key] != expected[key]},
        }
        for problem, keys in problems.items():
            if keys:
                raise UserError(
                    f"The adapter {self.name} does not fit {source.name}: {len(keys)} of its weights {problem} "
                    f"({', '.join(sorted(keys)[:2])})."
                )

    def attach(self, model: Any) -> Any:
        """Attach the adapter to `model` in place and return the PeftModel. Call `check_compatible` first."""
        mapping = KeyMapping.from_keys(_read_shapes(self.directory), model)
        peft_model = self._wrap(model, mapping)
        keys = {key: name for key, name in mapping.keys.items() if not key.endswith(_BASE_WEIGHT_SUFFIX)}
        with safe_open(self.directory / WEIGHTS_FILE, "pt", device=str(model.device)) as file:
            weights = {name: file.get_tensor(key).to(model.dtype) for key, name in keys.items()}
        set_peft_model_state_dict(peft_model, weights, low_cpu_mem_usage=True)
        unmerge_experts(model)
        return peft_model.eval().requires_grad_(False)

    @contextmanager
    def attach_temporarily(self, model: Any) -> Iterator[Any]:
        """Attach the adapter to `model`, yield the PeftModel, and restore the base model on exit."""
        peft_model = self.attach(model)
        saved_modules = {
            name: module.original_module for name, module in model.named_modules() if hasattr(module, "original_module")
        }
        try:
            yield peft_model
        finally:
            peft_model.unload()
            # Restore the original `modules_to_save` modules, because `unload` leaves the adapter's copies in place.
            for name, original in saved_modules.items():
                model.set_submodule(name, original)
            model.eval().requires_grad_(False)

    def _stack_expert_shapes(self, shapes: dict[str, list[int]], model: Any) -> dict[str, list[int]]:
        """Convert per-expert LoRA `shapes` from transformers 4 to peft's shapes, with all experts in one tensor."""
        weights = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
        try:
            with torch.device("meta"):
                stacked = convert_peft_adapter_state_dict_for_transformers(model, model.active_peft_config, weights)
        except (ValueError, RuntimeError) as error:
            raise UserError(f"The adapter {self.name} does not fit this model: {get_first_line(error)}") from error
        return {key: list(weight.shape) for key, weight in stacked.items()}

    def _check_base_copy(self, key: str, meta_model: Any, source: CheckpointSpec) -> None:
        """Raise UserError if the adapter's copy of the base weight `key` differs from the weight in `source`."""
        expected = source.read_weight(key.removesuffix(_BASE_WEIGHT_SUFFIX))
        table = meta_model.get_input_embeddings()
        if expected is None and table.weight is meta_model.get_output_embeddings().weight:
            expected = source.read_weight(next(name for name, module in meta_model.named_modules() if module is table))
        with safe_open(self.directory / WEIGHTS_FILE, "pt") as file:
            stored = file.get_tensor(key)
        if expected is None or not torch.equal(expected.to(stored.dtype), stored):
            raise UserError(
                f"The adapter {self.name} stores a different {key.removeprefix(PEFT_PREFIX)} than {source.name} has, "
                "which changes the base model. Merge it with peft in float32, and pass the result as --model."
            )

    def _wrap(self, model: Any, mapping: KeyMapping) -> Any:
        try:
            with warnings.catch_warnings(action="ignore"):
                config = LoraConfig.from_pretrained(str(self.directory))
                config.init_lora_weights, config.task_type = False, None
                mapping.retarget_config(config, model)
                return get_peft_model(model, config, autocast_adapter_dtype=False, low_cpu_mem_usage=True)
        except (ValueError, TypeError) as error:
            raise UserError(f"The adapter {self.name} does not fit this model: {get_first_line(error)}") from error


def hash_adapter(directory: Path) -> str:
    return hash_json([read_json(directory / ADAPTER_CONFIG_FILE), hash_file(directory / WEIGHTS_FILE)])


def _read_shapes(directory: Path) -> dict[str, list[int]]:
    try:
        with safe_open(directory / WEIGHTS_FILE, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise UserError(f"{directory / WEIGHTS_FILE}: {get_first_line(error)}") from error


def _convert_to_cache(directory: Path, config: dict[str, Any], weights_hash: str) -> Path:
    """Convert a Tinker adapter to peft's format, unless already cached, and return the cache directory."""
    cache_directory = get_cache_directory() / "tinker-adapters-1" / weights_hash
    if not all((cache_directory / file).is_file() for file in (WEIGHTS_FILE, ADAPTER_CONFIG_FILE)):
        try:
            config, weights = convert_tinker_adapter(config, load_file(directory / WEIGHTS_FILE))
        except (KeyError, RuntimeError) as error:
            raise UserError(f"{directory} is not a complete Tinker adapter: {get_first_line(error)}") from error
        write_tensors(cache_directory / WEIGHTS_FILE, weights, {"format": "pt"})
        write_json(cache_directory / ADAPTER_CONFIG_FILE, config)
    return cache_directory


def _locate_adapter(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    # If the parent directory exists, `name` is a mistyped path such as runs/teachr, so do not query the Hub.
    if Path(name).parent.is_dir() and "/" in name:
        raise UserError(f"No adapter directory {name}.")
    try:
        files = [ADAPTER_CONFIG_FILE, WEIGHTS_FILE, PROVENANCE_FILE, *TEMPLATE_FILES]
        return Path(snapshot_download(name, allow_patterns=files))
    except (OSError, HFValidationError) as error:
        cause = describe_hub_error(name, error)
        raise UserError(f"{name} is not a directory, and cannot be read from Hugging Face: {cause}.") from error


def _check_supported(config: Any, name: str) -> None:
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise UserError(f"{name} is not a LoRA adapter.")
    unsupported = [field for field in _UNSUPPORTED_FIELDS if config.get(field)]
    if config.get("bias", "none") != "none":
        unsupported.append("bias")
    if config.get("init_lora_weights", True) not in _BASE_PRESERVING_INITS:
        unsupported.append("init_lora_weights")
    if unsupported:
        raise UserError(
            f"The adapter {name} sets {unsupported[0]}, which changes the base model. "
            "Merge it with peft in float32, and pass the result as --model."
        )
