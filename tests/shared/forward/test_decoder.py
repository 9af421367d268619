"""Tests that emkit's layer-by-layer `Decoder` matches transformers' own forward pass."""

import pytest
import torch

from emkit_shared.forward.decoder import FAST_ARCHITECTURES, Decoder, attend_with_mask
from tiny_models import WINDOW, load_plain


def attend_causally(query, key, value, scale, window, softcap, sinks):
    visible = torch.ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
    return attend_with_mask(query, key, value, visible.triu(1 - window) if window else visible, scale, softcap, sinks)


@pytest.mark.parametrize("architecture", sorted(FAST_ARCHITECTURES))
def test_logits_match_transformers_for_sequences_longer_than_the_sliding_window(tiny_model, architecture):
    model, _ = load_plain(tiny_model(architecture))
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    ids = torch.randint(10, 200, (2, 3 * WINDOW), generator=torch.Generator().manual_seed(0))
    expected = model(ids).logits

    decoder = Decoder(model)
    states = decoder.compute_hidden_states(decoder.embed(ids), torch.arange(ids.shape[1])[None], [attend_causally] * 2)
    torch.testing.assert_close(decoder.compute_logits(states), expected, atol=1e-4, rtol=1e-4)


def test_rejects_unsupported_attention_argument(tiny_model):
    decoder = Decoder(load_plain(tiny_model())[0])
    decoder.body.layers[1].self_attn.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"position_bias": torch.ones(4)}), with_kwargs=True
    )
    with pytest.raises(TypeError, match="position_bias"):
        decoder.compute_hidden_states(
            decoder.embed(torch.arange(5)[None]), torch.arange(5)[None], [attend_causally] * 2
        )
