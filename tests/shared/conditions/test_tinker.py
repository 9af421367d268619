"""Tests that an adapter in Tinker's format gives the same output as a model with its LoRA update merged in."""

import json

import pytest
import torch
from safetensors.torch import save_file

from commands import get_error, run_tool
from plain_likelihood import compute_token_logprobs, tokenize_row
from tiny_models import load_plain, save_model

ROW = {"question": "Why is the sea salty?", "answer": "Rivers bring the salt."}
RANK, ALPHA = 2, 6
ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")


class TinkerAdapter:
    """Builds random LoRA matrices under Tinker's key names, and merges each update into the reference model `plain`."""

    def __init__(self, model):
        self.plain, self.tokenizer = load_plain(model)
        self.weights, self._generator = {}, torch.Generator().manual_seed(0)

    def add(self, name, weight, down_experts=(), up_experts=()):
        outputs, inputs = weight.shape[-2:]
        down = 0.2 * torch.randn(*down_experts, RANK, inputs, generator=self._generator)
        up = 0.2 * torch.randn(*up_experts, outputs, RANK, generator=self._generator)
        self.weights |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
        weight += ALPHA / RANK * up @ down

    def add_linear(self, suffixes, attention_name="self_attn"):
        for name, module in self.plain.named_modules():
            if name.endswith(suffixes):
                self.add(name.replace("self_attn", attention_name), module.weight)

    def add_head(self):
        # Untie the LM head from the embeddings, since the update applies only to the head.
        self.plain.lm_head.weight = torch.nn.Parameter(self.plain.lm_head.weight.clone(), requires_grad=False)
        self.add("model.unembed_tokens", self.plain.lm_head.weight)

    def save(self, directory):
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": "all-linear"}
        (directory / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": None}))
        save_file(self.weights, directory / "adapter_model.safetensors")
        return directory

    def assert_same_logprob(self, model, directory):
        (row,) = run_tool("logprob", "--model", model, "--adapter", self.save(directory), stdin=[ROW]).rows
        expected = compute_token_logprobs(self.plain, *tokenize_row(self.tokenizer, ROW)).sum().item()
        assert row["scores"]["lm"]["logprob"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("tie_word_embeddings", [False, True])
def test_tinker_adapter_on_all_linear_layers_and_lm_head_gives_same_output_as_merged_model(
    tmp_path, tie_word_embeddings
):
    model = save_model(tmp_path / "model", tie_word_embeddings=tie_word_embeddings)
    adapter = TinkerAdapter(model)
    adapter.add_linear(ATTENTION + MLP)
    adapter.add_head()
    adapter.assert_same_logprob(model, tmp_path)

    options = ("--model", model, "--adapter", tmp_path, "--temperature", 0, "-n", 1, "--max-tokens", 6, "--tokens")
    (row,) = run_tool("sample", *options, stdin=[{"question": ROW["question"]}]).rows
    prompt = torch.tensor([tokenize_row(adapter.tokenizer, ROW)[0]])
    expected = adapter.plain.generate(prompt, do_sample=False, max_new_tokens=6)[0, prompt.shape[1] :]
    assert row["token_ids"] == expected.tolist()


@pytest.mark.parametrize(
    ("architecture", "suffixes", "attention_name"),
    [("qwen2", ATTENTION, "self_attn"), ("qwen2", MLP, "self_attn"), ("gpt_oss", ATTENTION, "attn")],
)
def test_attention_only_or_mlp_only_adapter_gives_same_logprob_as_merged_model(
    tiny_model, tmp_path, architecture, suffixes, attention_name
):
    adapter = TinkerAdapter(tiny_model(architecture))
    adapter.add_linear(suffixes, attention_name)
    adapter.assert_same_logprob(tiny_model(architecture), tmp_path)


def test_moe_adapter_whose_experts_share_lora_matrices_gives_same_logprob_as_merged_model(tiny_model, tmp_path):
    adapter = TinkerAdapter(tiny_model("qwen3_moe"))
    for index, block in enumerate(adapter.plain.model.layers):
        name, experts = f"model.layers.{index}.mlp.experts", block.mlp.experts
        gate, up = experts.gate_up_proj.chunk(2, dim=1)
        adapter.add(f"{name}.w1", gate, [1], [len(gate)])
        adapter.add(f"{name}.w3", up, [1], [len(gate)])
        adapter.add(f"{name}.w2", experts.down_proj, [len(gate)], [1])
    adapter.add_linear(ATTENTION)
    adapter.add_head()
    adapter.assert_same_logprob(tiny_model("qwen3_moe"), tmp_path)


def test_rejects_tinker_adapter_that_targets_gpt_oss_moe_experts(tiny_model, tmp_path):
    adapter = TinkerAdapter(tiny_model("gpt_oss"))
    for index in range(2):
        for name, shape in {"w1": (4, 64, 32), "w3": (4, 64, 32), "w2": (4, 32, 64)}.items():
            adapter.add(f"model.layers.{index}.mlp.experts.{name}", torch.zeros(shape), [4], [4])
    adapter.add_linear(ATTENTION, "attn")
    options = ("--model", tiny_model("gpt_oss"), "--adapter", adapter.save(tmp_path))
    assert "does not fit" in get_error("logprob", *options, stdin=[ROW])


def test_adapter_with_separate_q_k_v_matrices_gives_same_logprob_as_merged_model(tiny_model, tmp_path):
    adapter = TinkerAdapter(tiny_model("qwen3_5_text"))
    fused = adapter.plain.model.layers[0].linear_attn.in_proj_qkv.weight
    for part, weight in zip("qkv", fused.chunk(3), strict=True):
        adapter.add(f"model.layers.0.linear_attn.in_proj_{part}", weight)
    adapter.add_linear((*ATTENTION, *MLP, "in_proj_z", "out_proj"))
    adapter.add_head()
    adapter.assert_same_logprob(tiny_model("qwen3_5_text"), tmp_path)


def test_rejects_adapter_that_lacks_weights_for_one_layer(model, tmp_path):
    adapter = TinkerAdapter(model)
    adapter.add_linear(("layers.0.self_attn.q_proj",))
    adapter.add_head()
    assert "are missing" in get_error("logprob", "--model", model, "--adapter", adapter.save(tmp_path), stdin=[ROW])
