"""Locates a checkpoint's files, reads its config, and selects the device and precision for loading it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import cached_file

from emkit_shared.model.devices import choose_device
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.hub import describe_hub_error

ADAPTER_CONFIG_FILE = "adapter_config.json"


@dataclass
class CheckpointSpec:
    name: str
    requested_device: str | None = None
    requested_dtype: str | None = None
    trust_remote_code: bool = False
    # For error messages: the adapter, prefix or input that supplied `name`, if --model did not.
    named_by: str | None = None
    split: bool = False
    quantize: str | None = None

    @cached_property
    def directory(self) -> Path:
        """The model's local directory, or its snapshot in the Hugging Face cache."""
        is_local = Path(self.name).is_dir()
        # List every possible cause: transformers returns None both for a missing file and for an unreachable Hub.
        hub_cause = "Hugging Face is unreachable, HF_HUB_OFFLINE is set, or the repository has no config.json"
        cause = "it holds no config.json" if is_local else hub_cause
        try:
            config = self.fetch_file("config.json")
        except UserError as error:
            config, cause = None, describe_hub_error(self.name, error.__cause__ or error)
        if (config or is_local) and self.fetch_file(ADAPTER_CONFIG_FILE):
            raise UserError(
                f"{self.name} holds {ADAPTER_CONFIG_FILE}, so it would be loaded with that adapter. "
                "For an adapter, use --adapter. For a full model, move the adapter's files out of the directory."
            )
        if config is None:
            if not is_local:
                cause = f"there is no directory {Path(self.name).absolute()}, and downloading it failed: {cause}"
            hint = f" {self.named_by} names it. Pass its current path as --model." if self.named_by else ""
            raise UserError(f"Cannot load the model {self.name}: {cause}.{hint}")
        return config.parent

    def check(self) -> None:
        """Raise UserError if the model `name` is missing or is an adapter. A library's error would be less clear."""
        _ = self.directory

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.requested_device)

    @cached_property
    def dtype_name(self) -> str:
        has_bfloat16 = self.device.type == "cuda" and torch.cuda.get_device_capability(self.device) >= (8, 0)
        return self.requested_dtype or ("bfloat16" if has_bfloat16 else "float32")

    @property
    def precision(self) -> str:
        """The value recorded as `run.dtype`, such as "bfloat16" or "bfloat16+4bit"."""
        return f"{self.dtype_name}+{self.quantize}" if self.quantize else self.dtype_name

    @cached_property
    def checkpoint_config(self) -> Any:
        self.check()
        with self._translate_errors():
            return AutoConfig.from_pretrained(self.name, trust_remote_code=self.trust_remote_code)

    @cached_property
    def config(self) -> Any:
        """The language model's config, which a multimodal checkpoint nests inside `checkpoint_config`."""
        return self.checkpoint_config.get_text_config()

    @property
    def auto_class(self) -> Any:
        # AutoModelForCausalLM also loads multimodal checkpoints, except for mistral3.
        return AutoModelForImageTextToText if self.checkpoint_config.model_type == "mistral3" else AutoModelForCausalLM

    def build_meta_model(self) -> Any:
        """Return the unquantised model on the meta device, without reading its weights."""
        with self._translate_errors(), torch.device("meta"):
            config = deepcopy(self.checkpoint_config)
            return self.auto_class.from_config(config, trust_remote_code=self.trust_remote_code)

    def fetch_file(self, name: str) -> Path | None:
        with self._translate_errors():
            path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    @cached_property
    def weight_files(self) -> list[Path]:
        self.check()
        index = self.fetch_file("model.safetensors.index.json")
        names = sorted(set(read_json(index)["weight_map"].values())) if index else ["model.safetensors"]
        paths = []
        for name in names:
            if not (path := self.fetch_file(name)):
                raise UserError(f"{self.name} lacks {name}. Only safetensors weights are read.")
            paths.append(path)
        return paths

    def read_weight(self, module_name: str) -> torch.Tensor | None:
        """Return the weight of `module_name`, downloading only its shard, or None if no unique tensor name matches."""
        # Match only the last component of the module name, since checkpoints differ in their tensor name prefixes.
        suffix = f"{module_name.rpartition('.')[2]}.weight"
        index = self.fetch_file("model.safetensors.index.json")
        files = read_json(index)["weight_map"] if index else {}
        path = self.fetch_file(next((files[key] for key in files if key.endswith(suffix)), "model.safetensors"))
        shard = safe_open(path, "pt") if path else None
        keys = [key for key in shard.keys() if key.endswith(suffix)] if shard else []  # noqa: SIM118
        return shard.get_tensor(keys[0]) if shard and len(keys) == 1 else None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        # ImportError means that a quantised checkpoint or the model's remote code needs a package that is missing.
        except (OSError, ValueError, ImportError, HFValidationError, SafetensorError) as error:
            raise UserError(f"Cannot load the model {self.name}: {describe_hub_error(self.name, error)}.") from error
        except torch.OutOfMemoryError as error:
            raise UserError(f"{self.name} does not fit the free memory of {self.device}.") from error
