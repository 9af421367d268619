import pytest
import torch
from peft import PeftModel

from emkit_prefix.teacher import make_objective
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.forward import memory
from emkit_shared.forward.objective import Objective, compute_cross_entropy, compute_kl_divergence
from emkit_shared.forward.runners import PackedRunner, make_runner
from emkit_shared.pipe.errors import UserError
from plain_training import (
    compute_kl_sum,
    compute_loss_sum,
    compute_relative_error,
    compute_soft_loss_sum,
    make_random_examples,
    make_random_vectors,
    with_soft_targets,
)
from tiny_models import ARCHITECTURES, FALLBACK_ARCHITECTURES, load_plain, save_adapter, save_model


def assert_equal_to_plain(objective, examples, vectors, expected):
    (gradient,) = torch.autograd.grad(expected.sum(), vectors)
    torch.testing.assert_close(objective.backward(examples, [vectors], vectors), expected, atol=1e-3, rtol=1e-4)
    assert compute_relative_error(vectors.grad, gradient) < 1e-4
    torch.testing.assert_close(objective.compute_losses(examples, vectors), expected, atol=1e-3, rtol=1e-4)


def compute_plain_losses(model, examples, vectors):
    return torch.stack([compute_loss_sum(model, example.context, example.answer, vectors) for example in examples])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_equal_plain_transformers(tiny_model, architecture):
    model, _ = load_plain(tiny_model(architecture))
    examples, vectors = make_random_examples(4, 5), make_random_vectors(model)
    expected = compute_plain_losses(model, examples, vectors)
    runner = make_runner(model, 100)
    assert isinstance(runner, PackedRunner) == (architecture not in FALLBACK_ARCHITECTURES)
    assert_equal_to_plain(Objective(runner), examples, vectors, expected)


@pytest.mark.parametrize("architecture", ["mistral", "gpt2"])
def test_loss_and_gradient_match_transformers_when_memory_budget_forces_micro_batches(
    tiny_model, architecture, monkeypatch
):
    monkeypatch.setattr(memory, "CPU_BYTES", 2**20)
    model, _ = load_plain(tiny_model(architecture))
    examples, vectors = make_random_examples(2, 4, max_length=400), make_random_vectors(model)
    expected = compute_plain_losses(model, examples, vectors)
    runner = make_runner(model, 500)
    assert len(runner.split(examples)) > 2 and runner.budget.count_recomputed_layers(256) == 2
    assert_equal_to_plain(Objective(runner), examples, vectors, expected)


def test_micro_batch_token_limit_grows_when_measured_activation_memory_is_below_estimate(tiny_model, monkeypatch):
    model, _ = load_plain(tiny_model())
    monkeypatch.setattr(memory, "CPU_BYTES", 2**24)

    def measure_max_tokens(tokens, bytes_per_token):
        budget, readings = memory.MemoryBudget(model, False), iter([5000, 5000 + tokens * bytes_per_token])
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: next(readings))
        with budget.measure_activations(tokens):
            pass
        max_tokens = budget.get_max_tokens(with_gradient=True)
        assert not budget.count_recomputed_layers(max_tokens) and budget.count_recomputed_layers(max_tokens + 1)
        return max_tokens

    estimated = memory.MemoryBudget(model, False).get_max_tokens(with_gradient=True)
    assert estimated < measure_max_tokens(100, 4000) < measure_max_tokens(100, 1000)
    assert measure_max_tokens(100, 1000) <= measure_max_tokens(100, -1) < 3 * estimated
    # The token limit stays at its estimate if measured memory exceeds the estimate, or the pass used checkpointing.
    assert measure_max_tokens(100, 10**6) == measure_max_tokens(estimated + 1, 1000) == estimated


@pytest.mark.parametrize(
    ("architecture", "adapted"), [("qwen2", "all-linear"), ("gemma2", ["q_proj", "lm_head"]), ("gpt2", ["c_attn"])]
)
@pytest.mark.filterwarnings("ignore")
def test_kl_loss_with_teacher_adapter_matches_separately_loaded_teacher(tiny_model, tmp_path, architecture, adapted):
    model_path = tiny_model(architecture)
    adapter = save_adapter(tmp_path, model_path, target_modules=adapted)
    teacher, (model, _) = PeftModel.from_pretrained(load_plain(model_path)[0], adapter), load_plain(model_path)
    examples, vectors = make_random_examples(4, 5), make_random_vectors(model)
    expected = torch.stack([compute_kl_sum(model, teacher, example, vectors) for example in examples])
    objective = make_objective(model, Adapter.read(adapter), 100, compiled=False)
    assert_equal_to_plain(objective, examples, vectors, expected)


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2"])
def test_loss_on_mixed_soft_and_one_hot_targets_matches_full_vocabulary_cross_entropy(tiny_model, architecture):
    model, _ = load_plain(tiny_model(architecture))
    plain, vectors = make_random_examples(2, 3, seed=1), make_random_vectors(model)
    soft, dense_targets = with_soft_targets(make_random_examples(4, 5))
    losses = [
        compute_soft_loss_sum(model, *example[:2], targets, vectors)
        for example, targets in zip(soft, dense_targets, strict=True)
    ]
    expected = torch.cat([torch.stack(losses), compute_plain_losses(model, plain, vectors)])
    assert_equal_to_plain(Objective(make_runner(model, 100)), soft + plain, vectors, expected)


@pytest.mark.parametrize("name", ["ce", "kl"])
def test_loss_and_gradient_from_bfloat16_logits_are_close_to_float64_reference(name):
    generator = torch.Generator().manual_seed(0)
    logits = (40 + 3 * torch.randn(16, 3000, generator=generator)).bfloat16()
    teacher = (logits + 0.3 * torch.randn(16, 3000, generator=generator)).bfloat16()
    teacher_probs, exact = teacher.double().softmax(-1), logits.double().requires_grad_()
    if name == "kl":
        losses, gradient = compute_kl_divergence(logits, teacher, True)
        expected = (teacher_probs * (teacher_probs.log() - exact.log_softmax(-1))).sum(-1)
    else:
        weights, tokens = teacher_probs.topk(32)
        losses, gradient = compute_cross_entropy(logits, tokens, weights.float(), True)
        expected = -(weights * exact.log_softmax(-1).gather(1, tokens)).sum(-1)
    assert compute_relative_error(losses, expected) < 1e-4
    assert compute_relative_error(gradient, torch.autograd.grad(expected.sum(), exact)[0]) < 3e-3


def test_longrope_loss_is_independent_of_other_examples_in_batch(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    rope["original_max_position_embeddings"] = 40
    model_path = save_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=40)
    model, _ = load_plain(model_path)
    examples, vectors = make_random_examples(3, 4, max_length=60), make_random_vectors(model)
    assert min(example.length for example in examples) < 30 < 50 < max(example.length for example in examples)
    examples = [example for example in examples if not 38 < example.length < 42]
    assert_equal_to_plain(
        Objective(make_runner(model, 100)), examples, vectors, compute_plain_losses(model, examples, vectors)
    )


def test_step_is_retried_with_smaller_micro_batches_after_out_of_memory_error(model):
    plain, _ = load_plain(model)
    examples, vectors = make_random_examples(8, 6), make_random_vectors(plain)
    expected = compute_plain_losses(plain, examples, vectors)
    runner, calls = make_runner(plain, 100), []

    def simulate_oom(layer, inputs):
        # Fail on the second call, after one micro-batch has already accumulated its gradient.
        calls.append(inputs[0].shape[1])
        if calls[-1] > limit or len(calls) == failing_call:
            raise torch.OutOfMemoryError

    plain.model.layers[1].register_forward_pre_hook(simulate_oom)
    runner.budget._fraction, limit, failing_call = 0.25, 600, 2
    assert_equal_to_plain(Objective(runner), examples, vectors, expected)
    assert max(calls[2:]) < calls[0]
    limit = 1
    with pytest.raises(UserError, match="Not even one example fits"):
        Objective(runner).compute_losses(examples, vectors)
