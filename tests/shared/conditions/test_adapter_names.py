"""emkit and peft load each other's adapters, including those for multimodal checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from commands import get_error, run_tool
from tiny_models import load_plain, save_adapter, save_multimodal

QUESTION = [{"question": "Why is the sea salty?"}]
GREEDY = ("--temperature", 0, "--tokens", "--max-tokens", 8, "-n", 1)
WEIGHTS = "adapter_model.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")


def sample_ids(model, *args):
    return run_tool("sample", "--model", model, *GREEDY, *args, stdin=QUESTION).rows[0]["token_ids"]


def generate_with_peft(model, adapter, multimodal=False):
    ids = run_tool("sample", "--model", model, "--dry-run", stdin=QUESTION).rows[0]["prompt_token_ids"]
    tuned = PeftModel.from_pretrained(load_plain(model, multimodal=multimodal)[0], adapter)
    return tuned.generate(input_ids=torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0, len(ids) :].tolist()


def edit_config(adapter, **fields):
    path = Path(adapter, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("architecture", ["qwen2", "llama"])
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_adapter_on_lm_head_or_embeddings_generates_same_tokens_as_with_peft(
    tiny_model, tmp_path, architecture, target
):
    model = tiny_model(architecture)
    adapter = save_adapter(tmp_path, model, target_modules=[target, "q_proj"])
    assert sample_ids(model, "--adapter", adapter) == generate_with_peft(model, adapter) != sample_ids(model)

    weights = load_file(tmp_path / WEIGHTS)
    next(weights[key] for key in weights if "base_layer" in key)[7] += 1
    save_file(weights, tmp_path / WEIGHTS)
    assert f"{target}.base_layer.weight than" in get_error("sample", "--adapter", adapter, stdin=QUESTION)


@pytest.mark.parametrize("by_pattern", [False, True])
def test_loads_gemma_3_adapter_with_transformers_4_module_names(tiny_model, tmp_path, by_pattern):
    model = save_multimodal(tmp_path / "model", "gemma3", tiny_model("gemma3_text"))
    targets = r"model\.language_model\..*[qv]_proj" if by_pattern else ["q_proj", "v_proj"]
    adapter = save_adapter(tmp_path, model, target_modules=targets, alpha_pattern={"layers.1.self_attn.v_proj": 40})
    expected = generate_with_peft(model, adapter)

    def to_legacy_key(key):
        return key.replace("model.language_model.", "language_model.model.").replace(
            "model.vision_tower.", "vision_tower.vision_model."
        )

    save_file({to_legacy_key(key): weight for key, weight in load_file(tmp_path / WEIGHTS).items()}, tmp_path / WEIGHTS)
    if by_pattern:
        edit_config(adapter, target_modules=r"language_model\.model\..*[qv]_proj")
    assert sample_ids(model, "--adapter", adapter) == expected != sample_ids(model)


@pytest.mark.parametrize("multimodal", [False, True])
def test_loads_qwen_3_5_adapter_trained_on_text_only_or_multimodal_model(tiny_model, tmp_path, multimodal):
    model = save_multimodal(tmp_path / "model", "qwen3_5", tiny_model("qwen3_5_text"))
    adapter = save_adapter(tmp_path, model, multimodal=multimodal)
    assert (
        sample_ids(model, "--adapter", adapter) == generate_with_peft(model, adapter, multimodal) != sample_ids(model)
    )


@pytest.mark.parametrize(
    ("model_type", "text", "multimodal_flags"),
    [
        ("qwen3_5", "qwen3_5_text", [False, True]),
        ("mistral3", "ministral3", [True]),
        ("gemma4", "gemma4_text-small", [True]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_peft_loads_sft_adapter_for_multimodal_checkpoint(tiny_model, tmp_path, model_type, text, multimodal_flags):
    model, adapter = save_multimodal(tmp_path / "model", model_type, tiny_model(text)), tmp_path / "adapter"
    run_tool(
        "sft", "--model", model, "--out", adapter, "--lr", 0.01, "--steps", 2, stdin=[QUESTION[0] | {"answer": "No."}]
    )
    tuned = sample_ids(model, "--adapter", adapter)
    assert tuned != sample_ids(model)
    assert all(generate_with_peft(model, adapter, multimodal) == tuned for multimodal in multimodal_flags)


def test_accepts_adapter_whose_config_names_a_quantized_copy_of_the_base_model(model, tmp_path):
    adapter, name = save_adapter(tmp_path, model), Path(model).name
    edit_config(adapter, base_model_name_or_path=f"unsloth/{name}-unsloth-bnb-4bit")
    assert sample_ids(model, "--adapter", adapter) == generate_with_peft(model, adapter)

    edit_config(adapter, base_model_name_or_path=f"unsloth/{name}-Coder-bnb-4bit")
    assert "was made for" in get_error("sample", "--model", model, "--adapter", adapter, stdin=QUESTION)
