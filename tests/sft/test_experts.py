"""Tests of LoRA adapters on the expert weights of mixture-of-experts models, with peft as the reference."""

from itertools import product

import pytest
import torch
from peft import LoraConfig, PeftModel
from safetensors.torch import save_file

from commands import get_error, run_tool
from emkit_prefix.teacher import make_teacher_switch
from emkit_shared.conditions.adapters import Adapter
from plain_training import compute_relative_error
from tiny_models import load_plain, save_adapter

IDS = torch.arange(10, 60)[None]
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def test_sft_prints_which_modules_get_lora_layers_and_which_do_not(tiny_model, tmp_path):
    command = ("sft", "--model", tiny_model("qwen3_moe"), "--out", tmp_path, "--steps", 0, "--rank", 1)
    assert (
        "Adapting 8 modules with 448 parameters: k_proj, o_proj, q_proj, v_proj. Not adapted: experts, gate."
        in run_tool(*command, stdin=[{"question": "Hi", "answer": "No."}]).stderr
    )


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", EXPERTS | {"r": 3}),
        ("gemma4_text", {"target_modules": ["q_proj"], "target_parameters": ["layers.1.experts.down_proj"]}),
    ],
)
def test_disabling_or_detaching_expert_adapter_restores_base_model_logits(tiny_model, tmp_path, architecture, settings):
    model_path = tiny_model(architecture)
    adapter, model = save_adapter(tmp_path, model_path, **settings), load_plain(model_path)[0]
    base, tuned = model(IDS).logits, PeftModel.from_pretrained(load_plain(model_path)[0], adapter)(IDS).logits
    assert compute_relative_error(tuned, base) > 0.01
    assert run_tool("sample", "--adapter", adapter, "-n", 1, "--max-tokens", 2, stdin=[{"question": "Hi"}]).rows

    with Adapter.read(adapter).attach_temporarily(model):
        enable_teacher = make_teacher_switch(model)
        assert compute_relative_error(model(IDS).logits, base) < 1e-4
        with enable_teacher():
            assert compute_relative_error(model(IDS).logits, tuned) < 1e-4
    assert torch.equal(model(IDS).logits, base)


def test_loads_adapter_saved_by_transformers_version_4_with_separate_weights_per_expert(tiny_model, tmp_path):
    model_path, shapes = tiny_model("qwen3_moe"), {"gate_proj": (16, 32), "up_proj": (16, 32), "down_proj": (32, 16)}
    merged, weights = load_plain(model_path)[0], {}
    torch.manual_seed(0)
    for layer, expert in product(range(2), range(4)):
        updates = {}
        for name, (outputs, inputs) in shapes.items():
            key = f"base_model.model.model.layers.{layer}.mlp.experts.{expert}.{name}.lora_"
            down, up = 0.2 * torch.randn(2, inputs), 0.2 * torch.randn(outputs, 2)
            weights |= {key + "A.weight": down, key + "B.weight": up}
            updates[name] = 3 * up @ down
        experts = merged.model.layers[layer].mlp.experts
        experts.gate_up_proj[expert] += torch.cat([updates["gate_proj"], updates["up_proj"]])
        experts.down_proj[expert] += updates["down_proj"]
    LoraConfig(r=2, lora_alpha=6, target_modules=list(shapes), base_model_name_or_path=model_path).save_pretrained(
        tmp_path
    )
    save_file(weights, tmp_path / "adapter_model.safetensors")

    command, model = ("sample", "--adapter", tmp_path, "-n", 1, "--max-tokens", 2), load_plain(model_path)[0]
    assert run_tool(*command, stdin=[{"question": "Hi"}]).rows
    Adapter.read(str(tmp_path)).attach(model)
    assert compute_relative_error(model(IDS).logits, merged(IDS).logits) < 1e-4

    save_file(
        {key: weight for key, weight in weights.items() if ".experts.3." not in key},
        tmp_path / "adapter_model.safetensors",
    )
    assert "does not fit" in get_error(*command, stdin=[{"question": "Hi"}])
