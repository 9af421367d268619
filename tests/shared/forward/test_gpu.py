"""Compares compiled layers and CUDA graphs with plain transformers. Skipped without a GPU."""

import pytest
import torch
from peft import PeftModel

from emkit_prefix.teacher import make_objective
from emkit_sft.lora import Lora
from emkit_sft.settings import Settings
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.forward.objective import Objective
from emkit_shared.forward.runners import make_runner
from plain_training import (
    compute_kl_sum,
    compute_loss_sum,
    compute_relative_error,
    compute_soft_loss_sum,
    make_random_examples,
    make_random_vectors,
    with_soft_targets,
)
from tiny_models import load_plain, save_adapter, save_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize(
    ("architecture", "objective_name", "compiled"),
    [
        ("qwen3", "kl", True),
        ("mistral", "ce", True),
        ("qwen2", "soft", True),
        ("gemma2", "ce", True),
        ("phi3", "ce", True),
        ("gemma2", "kl", False),
        ("qwen2", "ce", False),
        ("gpt2", "ce", True),
    ],
)
def test_loss_and_gradient_match_transformers_at_any_length_without_recompiling(
    tmp_path, architecture, objective_name, compiled
):
    torch._dynamo.reset()
    model_path = save_model(tmp_path / "model", architecture, hidden_size=96)
    plain, model = (load_plain(model_path)[0].cuda() for _ in range(2))
    adapter = save_adapter(tmp_path / "adapter", model_path) if objective_name == "kl" else None
    teacher = adapter and PeftModel.from_pretrained(load_plain(model_path)[0], adapter).cuda()
    vectors = make_random_vectors(model)
    objective = make_objective(model, adapter and Adapter.read(adapter), 400, compiled)
    for index, shape in enumerate([(4, 5, 3, 60), (1, 2, 3, 5), (6, 5, 3, 300)]):
        examples = make_random_examples(*shape)
        if objective_name == "soft":
            examples, dense_targets = with_soft_targets(examples)
            losses = [
                compute_soft_loss_sum(plain, *example[:2], targets, vectors)
                for example, targets in zip(examples, dense_targets, strict=True)
            ]
        elif teacher:
            losses = [compute_kl_sum(plain, teacher, example, vectors) for example in examples]
        else:
            losses = [compute_loss_sum(plain, *example[:2], vectors) for example in examples]
        expected = torch.stack(losses)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert compute_relative_error(objective.backward(examples, [vectors], vectors), expected) < 1e-3
        assert compute_relative_error(vectors.grad, torch.autograd.grad(expected.sum(), vectors)[0]) < 1e-3


@pytest.mark.parametrize(
    ("architecture", "dtype", "compiled"),
    [
        ("qwen2", torch.float32, False),
        ("qwen2", torch.float32, True),
        ("gemma2", torch.float32, False),
        ("qwen3_moe", torch.bfloat16, False),
        ("gpt_oss", torch.bfloat16, True),
    ],
)
def test_cuda_graphs_match_eager_losses_and_gradients(tmp_path, monkeypatch, architecture, dtype, compiled):
    torch._dynamo.reset()
    monkeypatch.setattr("emkit_shared.forward.graphed_layers._LAUNCH_SECONDS", 1e-5)
    model = load_plain(save_model(tmp_path, architecture, hidden_size=96))[0].to("cuda", dtype).requires_grad_(False)
    targets = "q_proj,experts" if dtype == torch.bfloat16 else None
    vectors = make_random_vectors(model)
    lora = Lora.attach(model, model, Settings(rank=4, alpha=4, target_modules=targets), 0)
    leaves = [vectors, *lora.weights.values()]
    eager, graphed = (Objective(make_runner(model, 400, compiled)) for _ in range(2))
    graphed.runner.enable_graphs()
    for objective in (eager, graphed):
        # Force large batches to split into micro-batches, and the longest examples to use activation checkpointing.
        budget = objective.runner.budget
        budget.get_max_tokens, budget.count_recomputed_layers = lambda *_: 512, lambda tokens: int(tokens > 512)
    shapes = [(2, 2, 3, 9), (2, 3, 3, 30), (4, 5, 3, 60), (1, 2, 3, 5), (1, 3, 3, 900), *[(2, 2, 3, 30)] * 4]
    for seed, shape in enumerate(shapes):
        examples, results = make_random_examples(*shape, seed=seed), []
        for objective in (eager, graphed):
            losses = objective.backward(examples, leaves, vectors)
            results.append([losses, vectors.grad.clone(), torch.cat([leaf.grad.flatten() for leaf in leaves[1:]])])
        assert max(map(compute_relative_error, *results)) < (1e-4 if dtype == torch.float32 else 0.05)
        with torch.no_grad():
            for leaf in leaves:
                leaf += 0.02 * torch.randn_like(leaf)
    assert len(graphed.runner.budget.graphs._passes) > 1
