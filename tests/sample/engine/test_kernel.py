"""Tests that the Triton kernels match plain torch. They run on a GPU, or on Linux with `make test-kernels`."""

import os

import pytest
import torch

from emkit_sample.engine.attention import GatherAttention, gather_context_indices
from emkit_sample.engine.nucleus import UNDECIDED, UNIFORM_COUNT, Nucleus
from emkit_sample.engine.scheduler import CACHE_INDEX, COLUMN_COUNT, POSITION, SLOT

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.skipif(DEVICE == "cpu" and not os.environ.get("TRITON_INTERPRET"), reason="needs Triton")
# The 16-bit dtype to test. On a CPU it is float16, because Triton's interpreter has no bfloat16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "softcap", "has_sinks", "small_blocks"),
    [(14, 2, 128, None, None, False, True), (2, 2, 96, 40, 2.0, False, False), (3, 1, 64, 40, None, True, False)],
)
def test_triton_attention_equals_plain_torch_attention(
    monkeypatch, dtype, heads, kv_heads, dim, window, softcap, has_sinks, small_blocks
):
    from emkit_sample.engine import kernel

    if small_blocks:
        monkeypatch.setattr(kernel, "_SATURATING_PROGRAM_COUNT", 0)
    torch.manual_seed(0)
    # Each row's shared prefix length. The kernel groups rows by 16, so row 16 (length 0) starts the second group.
    shared_lengths = [70, 70, 70, 45, 3, 0] * 2 + [70] * 4 + [0, 70, 70]
    unshared_lengths = [0, 65, 1, 29] * 4 + [5, 0, 2]
    indices = torch.randperm(2720).add(1).int().view(20, 136)
    indices[0], prefix_indices = 0, torch.arange(2721, 2791)
    table = torch.zeros(32, COLUMN_COUNT, dtype=torch.int64)
    for row, (shared, unshared) in enumerate(zip(shared_lengths, unshared_lengths, strict=True)):
        indices[row + 1, :shared] = prefix_indices[:shared]
        table[row, [SLOT, POSITION, CACHE_INDEX]] = torch.tensor(
            [row + 1, shared + unshared, indices[row + 1, shared + unshared]]
        )
    table, indices = table.to(DEVICE), indices.to(DEVICE)
    lengths = kernel.compute_shared_lengths(table, indices)
    assert lengths.tolist() == shared_lengths[:16] + [0] * 16
    qkv = [torch.randn(32, count, 1, dim, device=DEVICE, dtype=dtype) for count in (heads, kv_heads, kv_heads)]
    cache = torch.randn(2, 2791, kv_heads, dim, device=DEVICE, dtype=dtype)
    sinks = 3 + 2 * torch.randn(heads, device=DEVICE, dtype=dtype) if has_sinks else None
    plain_cache = cache.clone()

    expected = GatherAttention(*plain_cache, *gather_context_indices(table, indices))(*qkv, 0.1, window, softcap, sinks)
    actual = kernel.KernelAttention(*cache, table, indices, lengths)(*qkv, 0.1, window, softcap, sinks)
    torch.testing.assert_close(actual[:19], expected[:19], atol=1e-4 if dtype == torch.float32 else 3e-2, rtol=0)
    assert torch.equal(cache[:, 1:], plain_cache[:, 1:])


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize(("vocabulary", "temperature", "top_p"), [(4700, 1, 0.95), (1024, 0.7, 0.3), (300, 1.5, 1)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_triton_top_p_sampling_kernels_match_plain_torch(dtype, vocabulary, temperature, top_p):
    from emkit_sample.engine.nucleus_kernel import KernelNucleus

    torch.manual_seed(0)
    # Round the logits to create many ties. Then set the start of row 3 to -inf, to test a fully masked block.
    logits = (2 * torch.randn(12, vocabulary, device=DEVICE)).round().to(dtype)
    logits[3, : min(600, vocabulary - 5)] = -torch.inf
    uniforms, tokens = torch.rand(12, UNIFORM_COUNT, device=DEVICE), torch.randint(vocabulary, (12, 3), device=DEVICE)
    plain, fast = Nucleus(temperature, top_p), KernelNucleus(temperature, top_p)

    torch.testing.assert_close(fast.compute_block_log_weights(logits), plain.compute_block_log_weights(logits))
    arguments = logits, tokens, (logits.float() / temperature).logsumexp(-1, keepdim=True)
    torch.testing.assert_close(fast.compute_preceding_mass(*arguments), plain.compute_preceding_mass(*arguments))
    assert torch.equal(fast.sample(logits, uniforms), plain.sample(logits, uniforms))
    logits[0, 7], logits[1, -1], logits[2] = torch.nan, torch.inf, -torch.inf
    assert fast.propose(logits[:3], uniforms[:3]).tolist() == [UNDECIDED] * 3
