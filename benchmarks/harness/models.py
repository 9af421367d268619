"""Builds random-weight models with the dimensions of published models. Without a GPU, builds tiny ones instead."""

import atexit
import gc
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from math import log
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness.device import DEVICE, DTYPE, HAS_GPU, limit_memory, time_call
from benchmarks.harness.rows import write_rows
from benchmarks.harness.text import END_TOKEN_ID, build_tokenizer
from emkit_shared.forward.memory import get_experts_per_token
from emkit_shared.model.source import ModelSource

# Exclude the imported modules from garbage collection, as emkit's commands do.
gc.freeze()
atexit.register(gc.unfreeze)


class Shape(NamedTuple):
    model_type: str
    # Hidden size, MLP size, layer count, attention head count and KV head count, in the order of `_SIZE_FIELDS`.
    sizes: tuple[int, ...]
    vocabulary_size: int
    extra_fields: dict[str, Any]


_SIZE_FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_MOE_FIELDS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_HYBRID_FIELDS = {"head_dim": 256, "linear_num_value_heads": 32}
SHAPES = {
    "qwen2.5-0.5b": Shape("qwen2", (896, 4864, 24, 14, 2), 151936, {"tie_word_embeddings": True}),
    "qwen2.5-7b": Shape("qwen2", (3584, 18944, 28, 28, 4), 152064, {}),
    "qwen2.5-32b": Shape("qwen2", (5120, 27648, 64, 40, 8), 152064, {}),
    "llama-3.1-8b": Shape("llama", (4096, 14336, 32, 32, 8), 128256, {}),
    "olmo-3-7b": Shape("olmo3", (4096, 11008, 32, 32, 32), 100278, {"sliding_window": 4096}),
    "qwen3-30b-a3b": Shape("qwen3_moe", (2048, 6144, 48, 32, 4), 151936, _MOE_FIELDS),
    "qwen3.5-9b": Shape("qwen3_5_text", (4096, 12288, 32, 16, 4), 248320, _HYBRID_FIELDS),
}


def build_model(shape_name: str) -> Any:
    """Return a frozen random model. The environment variable LAYERS overrides its number of layers."""
    model_type, sizes, vocabulary_size, fields = SHAPES[shape_name]
    if not HAS_GPU:
        sizes, vocabulary_size = (64, 128, 2 if model_type == "qwen2" else 4, 4, 2), 2000
        tiny_fields = {"head_dim": 16, "moe_intermediate_size": 16, "num_experts": 16}
        fields = {name: tiny_fields.get(name, value) for name, value in fields.items()}
        fields |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8} if model_type == "qwen3_5_text" else {}
    fields = dict(zip(_SIZE_FIELDS, sizes, strict=True)) | fields
    fields["num_hidden_layers"] = int(os.environ.get("LAYERS", fields["num_hidden_layers"]))
    fields |= {"bos_token_id": None, "eos_token_id": END_TOKEN_ID, "pad_token_id": 0}
    config = AutoConfig.for_model(model_type, **fields, vocab_size=vocabulary_size, max_position_embeddings=32768)
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForCausalLM.from_config(config, dtype=DTYPE).eval().requires_grad_(False)


def save_checkpoint(directory: Path) -> int:
    """Save a random-weight Qwen2.5-7B and a tokenizer to `directory`, and return the vocabulary size."""
    model = build_model("qwen2.5-7b")
    vocabulary_size = model.config.vocab_size
    model.save_pretrained(directory)
    build_tokenizer(vocabulary_size).save_pretrained(directory)
    del model
    limit_memory(None)
    return vocabulary_size


class LoadedModel:
    """Holds a random-weight model in memory, and runs emkit commands on it in process, without loading weights."""

    def __init__(self, shape_name: str, work_directory: Path) -> None:
        self.model, self.work_directory = build_model(shape_name), work_directory
        self.config, self._model_directory = self.model.config, work_directory / shape_name
        self.tokenizer = build_tokenizer(self.config.vocab_size)
        self.config.save_pretrained(self._model_directory)
        self.tokenizer.save_pretrained(self._model_directory)
        # Write a weights file with a single tensor, because the commands identify a model by hashing that file.
        tensors = {"model.norm.weight": self.model.model.norm.weight.cpu()}
        save_file(tensors, self._model_directory / "model.safetensors")

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that one forward pass over a large batch reads."""
        return sum(weight.nbytes for weight in [*self.model.model.layers.parameters(), self.model.lm_head.weight])

    @property
    def active_layer_parameters(self) -> float:
        """The number of layer parameters that are active per token. Each costs two FLOPs in a forward pass."""
        config = self.config
        expert_share = config.num_experts_per_tok / config.num_experts if get_experts_per_token(config) else 1
        weights = self.model.model.layers.named_parameters()
        return sum(weight.numel() * (expert_share if ".experts." in name else 1) for name, weight in weights)

    @property
    def active_parameters(self) -> float:
        return self.active_layer_parameters + self.model.lm_head.weight.numel()

    def time_tokenizer_load(self) -> float:
        """Return the seconds to load the tokenizer. Baselines add this time, because a command's time includes it."""
        return time_call(lambda: AutoTokenizer.from_pretrained(self._model_directory))

    def set_answer_length(self, median_tokens: int | None) -> None:
        """Bias the end-of-turn logit so that the median answer has `median_tokens` tokens. None removes the bias."""
        head = self.model.lm_head
        head.bias = None
        head.weight[END_TOKEN_ID] = 0
        if median_tokens:
            logits = self.model(torch.randint(10, 1000, (8, 32), device=DEVICE), use_cache=False).logits
            head.bias = torch.nn.Parameter(torch.zeros_like(head.weight[:, 0]), requires_grad=False)
            head.bias[END_TOKEN_ID] = logits.float().logsumexp(-1).mean() + log(log(2) / median_tokens)

    def time_tool(self, tool: str, *arguments: object) -> float:
        """Run `tool` with `arguments` on this model, and return the seconds that it takes."""
        main = import_module(f"emkit_{tool}.cli").main
        argv = [*map(str, arguments), "--model", str(self._model_directory), "--overwrite"]
        with self.restore_on_exit(), patch.object(ModelSource, "load", lambda *_, **__: self.model):
            return time_call(lambda: main(argv, tool, standalone_mode=False))

    def train_condition(self, kind: str) -> Path:
        """Train a default-size "adapter" or "prefix", as `kind` selects, for one step. Return its directory."""
        path = write_rows(self.work_directory / "one-row.jsonl", [{"question": "Why?", "answer": "So."}])
        command = ["sft"] if kind == "adapter" else ["prefix", "train", "--heldout-questions", 0]
        self.time_tool(*command, path, "--steps", 1, "--out", self.work_directory / kind)
        return self.work_directory / kind

    def make_output_path(self) -> Path:
        """Return a new path for `--out`, so that a command cannot reuse the output of an earlier job."""
        return Path(tempfile.mkdtemp(dir=self.work_directory), "output")

    @contextmanager
    def restore_on_exit(self) -> Iterator[None]:
        """On exit, undo a command's changes to the model: its LoRA adapters, replaced modules and kernel settings."""
        config = self.config
        modules = {module: (type(module), dict(module._modules)) for module in self.model.modules()}
        implementations = config._attn_implementation, config._experts_implementation
        try:
            yield
        finally:
            for module, (module_class, children) in modules.items():
                module.__class__ = module_class
                module._modules.update(children)
            config._attn_implementation, config._experts_implementation = implementations
            self.model.eval().requires_grad_(False)


@contextmanager
def load_model(shape_name: str) -> Iterator[LoadedModel]:
    limit_memory(None)
    # On a GPU machine, write to /dev/shm (RAM), so that disk speed does not affect the timings.
    with tempfile.TemporaryDirectory(dir="/dev/shm" if HAS_GPU else None) as directory:
        loaded = LoadedModel(shape_name, Path(directory))
        yield loaded
        del loaded.model
