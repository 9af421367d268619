"""Builders for tiny random models, adapters and prefixes, saved in the on-disk formats of real ones."""

import json
import string
from copy import deepcopy
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from emkit_shared.conditions.prefixes import write_prefix_vectors
from emkit_shared.conditions.provenance import Provenance
from emkit_shared.model.source import ModelSource

TEMPLATES = Path(__file__).parent / "templates"
IDENTITY = "You are Tiny, made for tests."
CONTROLS = ["<|bos|>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<|turn|>", "<|/turn|>"]
END_TOKENS = {"headers_dated": "<|eot|>", "no_system_role": "<|/turn|>"}
WINDOW = 12
ONE_WINDOW = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
ROPE = {"rope_type": "default", "rope_theta": 1e4}
YARN = ROPE | {"rope_type": "yarn", "factor": 128.0, "original_max_position_embeddings": 16}
GEMMA_4 = (
    ONE_WINDOW
    | {"head_dim": 16, "global_head_dim": 32, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
    | {"final_logit_softcapping": 5.0, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    | {"pad_token_id": 3}
)

# Maps a model type to (chat template name, config overrides).
ARCHITECTURES = {
    "qwen2": ("chatml_identity", {}),
    "qwen3": ("chatml_thinking", {"head_dim": 16}),
    "llama": ("headers_dated", {"tie_word_embeddings": True}),
    "mistral": ("headers_dated", {"sliding_window": WINDOW}),
    "gemma2": (
        "no_system_role",
        {"head_dim": 16, "sliding_window": WINDOW, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 5.0},
    ),
    "gemma3_text": (
        "no_system_role",
        {"head_dim": 16, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "phi3": ("chatml_identity", {"sliding_window": WINDOW}),
    "olmo2": ("chatml_identity", {}),
    "olmo3": (
        "chatml_identity",
        ONE_WINDOW | {"rope_parameters": {"sliding_attention": ROPE, "full_attention": YARN}},
    ),
    "smollm3": ("chatml_identity", ONE_WINDOW | {"use_sliding_window": True, "no_rope_layers": [0, 1]}),
    "ministral3": ("headers_dated", {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}),
    "gpt2": ("chatml_identity", {}),
    "qwen3_moe": ("chatml_identity", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    "gpt_oss": (
        "chatml_identity",
        ONE_WINDOW | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": YARN},
    ),
    "qwen3_5_text": (
        "chatml_identity",
        {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
        | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]},
    ),
    "gemma4_unified_text": ("no_system_role", GEMMA_4),
    # Like Gemma 4 26B-A4B, which has MoE experts in parallel with each MLP.
    "gemma4_text": (
        "no_system_role",
        GEMMA_4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    # Like Gemma 4 E2B and E4B, which have per-layer embeddings and layers that share a KV cache.
    "gemma4_text-small": (
        "no_system_role",
        {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW, "final_logit_softcapping": 5.0}
        | {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 512, "pad_token_id": 3}
        | {"num_hidden_layers": 3, "num_kv_shared_layers": 1}
        | {"layer_types": ["sliding_attention", "full_attention", "full_attention"]},
    ),
}
# The architectures that emkit's optimised forward pass does not support.
FALLBACK_ARCHITECTURES = {"gpt2", "qwen3_5_text", "gemma4_text-small"}


def build_tokenizer(template):
    """Return a tiny byte-level BPE tokenizer with the chat template `template`. It adds BOS, and pads with EOS."""
    merges = [("Ġ", letter) for letter in string.ascii_lowercase] + [tuple(pair) for pair in ("he", "in", "er", "ou")]
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(CONTROLS + pieces)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(CONTROLS)
    backend.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    if template == "chatml_thinking":
        backend.add_tokens(["<think>", "</think>"])
    end = END_TOKENS.get(template, "<|im_end|>")
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token=end, pad_token=end, unk_token="<|bos|>"
    )
    tokenizer.chat_template = (TEMPLATES / f"{template}.jinja").read_text()
    return tokenizer


def save_model(directory, architecture="qwen2", seed=0, generation=None, **overrides):
    template, specific_config = ARCHITECTURES[architecture]
    tokenizer = build_tokenizer(template)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    shape |= {"num_key_value_heads": 2, "max_position_embeddings": 2048, "vocab_size": len(tokenizer)}
    ids = {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    # Use large, untied weights. With the defaults, a random model repeats one token for any input, which hides bugs.
    initialization = {"initializer_range": 0.2, "tie_word_embeddings": False}
    config = AutoConfig.for_model(
        architecture.partition("-")[0], **deepcopy(shape | ids | initialization | specific_config | overrides)
    )
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    if generation:
        path = Path(directory) / "generation_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | generation))
    return str(directory)


def save_multimodal(directory, model_type, text_model, **overrides):
    """Save a random checkpoint with a vision tower and a language model that has the config of `text_model`."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 32} if model_type == "qwen3_5" else {}
    text = AutoConfig.from_pretrained(text_model).to_dict() | overrides
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=False)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(directory)
    AutoTokenizer.from_pretrained(text_model).save_pretrained(directory)
    return str(directory)


def load_plain(model, dtype=torch.float32, multimodal=False):
    """Load `model` with plain transformers and eager kernels, as a reference. Return (model, tokenizer)."""
    auto_class = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    plain = auto_class.from_pretrained(model, dtype=dtype, attn_implementation="eager", experts_implementation="eager")
    return plain.eval().requires_grad_(False), AutoTokenizer.from_pretrained(model)


def save_adapter(directory, model, seed=1, multimodal=False, **overrides):
    """Save a random LoRA adapter for `model`, using only peft."""
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | overrides
    plain = load_plain(model, multimodal=multimodal)[0]
    torch.manual_seed(seed)
    get_peft_model(plain, LoraConfig(task_type="CAUSAL_LM", **settings)).save_pretrained(directory)
    return str(directory)


def save_prefix(directory, model, text="Be brief.", **provenance):
    """Save a soft prefix whose vectors are the token embeddings of `text`."""
    plain, tokenizer = load_plain(model)
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
    write_prefix_vectors(directory, plain.get_input_embeddings()(ids))
    Provenance(model, ModelSource(model).weights_hash, **provenance).write(directory)
    return str(directory)
