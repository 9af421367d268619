"""Reference implementations for the sampler's tests."""

import struct
from base64 import b64decode
from math import exp

import numpy as np
import torch


def compute_nucleus_distribution(logits, temperature, top_p):
    """Return the token probabilities after `temperature` and `top_p`, computed by sorting in float64."""
    probabilities = torch.softmax(logits.double() / temperature, -1).numpy()
    order = np.argsort(-probabilities, kind="stable")
    nucleus = order[: np.searchsorted(probabilities[order].cumsum(), top_p) + 1]
    truncated = np.zeros_like(probabilities)
    truncated[nucleus] = probabilities[nucleus]
    return truncated / truncated.sum()


def decode_soft_targets(row):
    """Decode `row["soft_targets"]` as docs/records.md specifies, into one {token id: probability} per answer token."""
    counts, ids, logprobs = (b64decode(row["soft_targets"][name]) for name in ("counts", "ids", "logprobs"))
    pairs = zip(struct.iter_unpack("<I", ids), struct.iter_unpack("<e", logprobs), strict=True)
    flat = iter([(token, exp(logprob)) for (token,), (logprob,) in pairs])
    return [dict(next(flat) for _ in range(count)) for count in counts]
