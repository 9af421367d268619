"""Compares the Triton kernels with dense attention, on a GPU or in Triton's interpreter (`make test-kernels`)."""

import os

import pytest
import torch

from emkit_shared.forward import runners
from emkit_shared.forward.decoder import attend_with_mask
from emkit_shared.forward.kernel_attention import KernelAttention, get_block_size
from emkit_shared.forward.packing import pack_examples
from plain_training import compute_loss_sum, compute_relative_error, make_random_examples
from tiny_models import load_plain, save_model

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(not ON_GPU and not os.environ.get("TRITON_INTERPRET"), reason="needs Triton")
HALF = torch.bfloat16 if ON_GPU else torch.float16


@pytest.mark.parametrize(
    ("heads", "dim", "dtype", "window", "softcap", "has_sinks"),
    [
        (6, 128, HALF, None, None, False),
        (2, 96, HALF, 30, None, True),
        (4, 256, HALF, 30, 2.0, False),
        (4, 8, torch.float32, 12, 0.5, False),
        (4, 8, torch.float32, 12, None, True),
    ],
)
def test_triton_attention_matches_pytorch_attention_in_output_and_gradients(
    heads, dim, dtype, window, softcap, has_sinks
):
    device, block = torch.device("cuda" if ON_GPU else "cpu"), get_block_size(dim, dtype)
    packed = pack_examples(make_random_examples(3, 4, max_length=90), block)
    ends, positions = (torch.tensor(array, device=device) for array in (packed.ends, packed.positions))
    tokens = torch.arange(len(ends), device=device)
    visible = (
        (tokens <= tokens[:, None]) & (tokens[:, None] < ends) & (positions[:, None] - positions < (window or 999))
    )
    torch.manual_seed(0)
    inputs = [
        torch.randn(1, count, len(ends), dim, device=device, dtype=dtype).requires_grad_() for count in (heads, 2, 2)
    ]
    sinks = 3 + 2 * torch.randn(heads, device=device, dtype=dtype) if has_sinks else None

    expected = attend_with_mask(*(tensor.float() for tensor in inputs), visible, dim**-0.5, softcap, sinks)
    actual = KernelAttention.from_pack(packed, block, device)(*inputs, dim**-0.5, window, softcap, sinks)
    direction, tolerance = torch.randn_like(actual), 1e-5 if dtype == torch.float32 else 1e-2
    assert compute_relative_error(actual, expected) < tolerance
    gradients = (torch.autograd.grad(output, inputs, direction.to(output.dtype)) for output in (actual, expected))
    assert max(map(compute_relative_error, *gradients)) < tolerance


def test_loss_matches_transformers_when_layers_have_different_attention_block_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "can_run_triton", lambda model: True)
    model = load_plain(save_model(tmp_path, "gemma4_text", global_head_dim=128))[0].to("cuda" if ON_GPU else "cpu")
    examples, runner = make_random_examples(2, 3, k=0), runners.PackedRunner(model, compiled=False)
    expected = sum(compute_loss_sum(model, *example[:2]).item() for example in examples)
    assert len({len(attend.offsets) for attend in runner.build_layer_attention(runner.pack(examples))}) == 2

    labels = torch.tensor([token for example in examples for token in example.answer], device=model.device)
    loss = torch.nn.functional.cross_entropy(
        runner.compute_logits(runner.compute_answer_states(examples, None)), labels, reduction="sum"
    )
    assert loss.item() == pytest.approx(expected, rel=1e-4)
