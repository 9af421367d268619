"""`ModelSource`: a model's tokenizer, hashes and weights. Each loads lazily, so that input is validated first."""

import sys
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from transformers import AutoTokenizer

from emkit_shared.chat.rendering import Chat
from emkit_shared.model.checkpoint import CheckpointSpec
from emkit_shared.model.loading import load_frozen_model
from emkit_shared.model.options import DEFAULT_MODEL, ModelOptions
from emkit_shared.model.weight_hashes import hash_all_tensors, hash_sampled_rows
from emkit_shared.pipe.each import cache_between_runs
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.hashes import hash_file, hash_json

_SETTINGS_FILES = ("config", "generation_config", "tokenizer_config", "special_tokens_map", "added_tokens")


class ModelSource(CheckpointSpec):
    @classmethod
    def from_options(cls, options: ModelOptions, recorded_model: str | None, named_by: str | None = None) -> Self:
        """Return the source for `options.model` if set, else for an input's `recorded_model`, else the default."""
        name = options.model or recorded_model or DEFAULT_MODEL
        named_by = None if options.model else named_by
        quantize = None if options.quantize == "none" else options.quantize
        return cls(
            name, options.device, options.dtype, options.trust_remote_code, named_by, options.split_model, quantize
        )

    @property
    def has_per_layer_embeddings(self) -> bool:
        """Whether every layer also looks up an embedding by token id, as in Gemma 4 E2B and E4B."""
        return bool(getattr(self.config, "hidden_size_per_layer_input", None))

    @property
    def context_length(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or sys.maxsize

    @cached_property
    def tokenizer(self) -> Any:
        self.check()
        with self._translate_errors():
            # Without mistral_format=False, transformers may pick mistral-common's tokenizer, which lacks a template.
            return AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, mistral_format=False
            )

    @cached_property
    def tokenizer_hash(self) -> str:
        """The hash of the vocabulary. Models with equal hashes can exchange token ids."""
        return hash_json(self.tokenizer.get_vocab())

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The EOS token ids. No other setting is read from the model's generation config."""
        generation = self.fetch_file("generation_config.json")
        eos = (read_json(generation) if generation else self.config.to_dict()).get("eos_token_id")
        return frozenset([*(eos if isinstance(eos, list) else [eos]), self.tokenizer.eos_token_id]) - {None}

    def get_end_ids(self, chat: Chat) -> frozenset[int]:
        """Return `stop_ids` plus the chat template's end token, which the generation config may omit."""
        return self.stop_ids | {chat.end_id}

    @cached_property
    def revision(self) -> str | None:
        """The Hub commit hash, or None for a local directory."""
        return None if Path(self.name).is_dir() else self.directory.name

    @cached_property
    def weights_hash(self) -> str:
        """A fast hash of a few rows of each tensor. It identifies the model in `run.weights` and `emkit.json`."""
        with self._translate_errors():
            return hash_sampled_rows(self.weight_files)

    @cached_property
    def tensors_hash(self) -> str:
        with self._translate_errors():
            return hash_all_tensors(self.weight_files)

    @cached_property
    def files_hash(self) -> str:
        """The hash of all files that affect the model's output: weights, configs, tokenizer and local code."""
        # Make sure that the tokenizer files and generation config are downloaded, so that every machine hashes them.
        _ = self.tokenizer, self.stop_ids
        has_tokenizer_json = (self.directory / "tokenizer.json").exists()
        names = ["tokenizer.json"] if has_tokenizer_json else list(self.tokenizer.vocab_files_names.values())
        names += [f"{name}.json" for name in _SETTINGS_FILES]
        names += [path.name for path in self.directory.glob("*.py") if self.trust_remote_code and not self.revision]
        hashes = {name: hash_file(self.directory / name) for name in names if (self.directory / name).exists()}
        return hash_json([self.tensors_hash, hashes])

    def check_files(self, expected: str) -> None:
        """Raise UserError if this node's `files_hash` differs from `expected`, the hash on rank 0."""
        if self.files_hash != expected:
            raise UserError(f"{self.name} has other weights or files on this node than on rank 0.")

    def load(self, reusable: bool = False) -> Any:
        """Return the frozen model. If `reusable`, all runs of an --each sweep share it, so do not modify it."""
        key = (self.name, self.files_hash, self.precision, self.device) if reusable else None
        with self._translate_errors():
            return cache_between_runs(key, lambda: load_frozen_model(self))
