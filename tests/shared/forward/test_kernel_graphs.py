"""Tests that layers work with torch.compile and CUDA graphs. Meta tensors replace a GPU and fail on any host read."""

import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from emkit_sample.engine.nucleus import Nucleus
from emkit_sample.engine.scheduler import COLUMN_COUNT
from emkit_sample.engine.sizing import Capacity
from emkit_sft.lora import Lora
from emkit_sft.settings import Settings
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.forward import decoder, gpu_support, runners
from plain_training import make_random_examples
from tiny_models import ARCHITECTURES, FALLBACK_ARCHITECTURES, save_adapter

FAST = [name for name in ARCHITECTURES if name not in FALLBACK_ARCHITECTURES]
MOE_ARCHITECTURES = ["qwen3_moe", "gpt_oss", "gemma4_text"]
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.fixture(autouse=True)
def mock_hopper_gpu(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(runners, "can_run_triton", lambda model: True)
    for module in (decoder, gpu_support):
        monkeypatch.setattr(module, "has_grouped_kernel", lambda model: True)
    # histc's meta kernel accepts only floats, but transformers passes it integers on every device except the CPU.
    histc = torch.histc
    monkeypatch.setattr(torch, "histc", lambda values, **limits: histc(values.float(), **limits))
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager", fullgraph=True))
    torch.compiler.reset()


def mark_compile_test(test):
    """Run the slow `test` only in `make test-kernels`, on the architectures that differ most from Llama."""
    slow = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="runs with the kernels' tests")
    return slow(pytest.mark.parametrize("architecture", ["ministral3", "smollm3", *MOE_ARCHITECTURES])(test))


def load_bfloat16(directory):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16).requires_grad_(False)


def run_train_step(runner, questions=2):
    runner.compute_answer_states(make_random_examples(questions, 3, k=0), None).sum().backward()


def run_sampling_step(model, rows=32, run_layer=decoder.run_layer):
    from emkit_sample.engine.gpu_steps import GpuStepRunner

    capacity = Capacity(rows, rows, 100 + rows, 100, 20, 3 * rows)
    steps = GpuStepRunner(runners.PackedRunner(model, compiled=False), Nucleus(1.0, 1.0, 0), capacity, None, False)
    with torch.no_grad():
        steps.compute_logits(torch.zeros(rows, COLUMN_COUNT, dtype=torch.int64, device="meta"), run_layer)


@pytest.mark.parametrize("architecture", FAST)
def test_sampling_and_training_steps_make_no_device_to_host_reads(tiny_model, architecture):
    model = load_bfloat16(tiny_model(architecture)).to("meta")
    run_sampling_step(model)
    run_train_step(runners.PackedRunner(model, compiled=False))


@mark_compile_test
def test_training_does_not_recompile_layers_when_sequence_length_changes(tiny_model, architecture):
    model = load_bfloat16(tiny_model(architecture))
    Lora.attach(
        model,
        model,
        Settings(rank=3, alpha=1, target_modules="q_proj" + ",experts" * (architecture in MOE_ARCHITECTURES)),
        0,
    )
    runner = runners.PackedRunner(model.to("meta"), compiled=True)
    assert runner.compiled
    run_train_step(runner)
    with torch.compiler.set_stance("fail_on_recompile"):
        run_train_step(runner, 9)


@mark_compile_test
def test_sampling_does_not_recompile_layers_when_batch_size_changes(tiny_model, tmp_path, architecture):
    from emkit_sample.engine.gpu_steps import _compile_dynamic_batch

    model, compiled = load_bfloat16(tiny_model(architecture)), _compile_dynamic_batch.__wrapped__(decoder.run_layer)
    if architecture in MOE_ARCHITECTURES:
        Adapter.read(save_adapter(tmp_path, tiny_model(architecture), **EXPERTS)).attach(model)
    assert gpu_support.can_capture_layers(model)
    run_sampling_step(model.to("meta"), 32, compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        run_sampling_step(model, 128, compiled)


def test_cuda_graph_capture_is_disabled_for_unsupported_moe_or_8bit_layers(tiny_model, tmp_path, monkeypatch):
    dense, moe = load_bfloat16(tiny_model()), load_bfloat16(tiny_model("qwen3_moe"))
    with Adapter.read(save_adapter(tmp_path, tiny_model("qwen3_moe"))).attach_temporarily(moe):
        assert not gpu_support.can_capture_layers(moe)
    assert gpu_support.can_capture_layers(moe)

    monkeypatch.setattr(gpu_support, "has_grouped_kernel", lambda model: False)
    assert gpu_support.can_capture_layers(dense)
    assert not runners.PackedRunner(moe, compiled=True).compiled
    dense.hf_quantizer = SimpleNamespace(quantization_config=SimpleNamespace(load_in_8bit=True))
    assert not gpu_support.can_capture_layers(dense)
