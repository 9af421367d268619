"""Triton versions of the two `Nucleus` methods that read all logits. Each replaces about a dozen torch kernels."""

# Kernel parameters are unannotated, because Triton interprets annotations and accepts only its own types.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from emkit_sample.engine.nucleus import BLOCK, Nucleus

_BLOCKS_PER_PROGRAM = 8
_SPAN = _BLOCKS_PER_PROGRAM * BLOCK


class KernelNucleus(Nucleus):
    def compute_block_log_weights(self, logits: Tensor) -> Tensor:
        rows, vocabulary = logits.shape
        weights = logits.new_empty((rows, triton.cdiv(vocabulary, BLOCK)), dtype=torch.float32)
        _sum_blocks_kernel[rows, triton.cdiv(vocabulary, _SPAN)](
            logits.contiguous(), weights, float(self.temperature), vocabulary, BLOCK, _BLOCKS_PER_PROGRAM
        )
        return weights

    def compute_preceding_mass(self, logits: Tensor, tokens: Tensor, log_total: Tensor) -> Tensor:
        (rows, vocabulary), proposals = logits.shape, tokens.shape[1]
        parts = log_total.new_empty((rows, proposals, triton.cdiv(vocabulary, _SPAN)))
        inputs = (tensor.contiguous() for tensor in (logits, tokens, log_total))
        _sum_mass_kernel[rows, parts.shape[2]](*inputs, parts, float(self.temperature), vocabulary, proposals, _SPAN)
        return parts.sum(-1)


@triton.jit
def _sum_blocks_kernel(
    logits_ptr, weights_ptr, temperature, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    ids = block[:, None] * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(logits_ptr + row * VOCABULARY + ids, ids < VOCABULARY, -float("inf")).to(tl.float32) / temperature
    max_logit = tl.max(scaled, 1)
    # Use 0 as the maximum of an all -inf block, so that its logsumexp is -inf instead of NaN.
    max_logit = tl.where(max_logit == -float("inf"), 0.0, max_logit)
    log_weight = max_logit + tl.log(tl.sum(tl.exp(scaled - max_logit[:, None]), 1))
    tl.store(weights_ptr + row * tl.cdiv(VOCABULARY, BLOCK) + block, log_weight, block * BLOCK < VOCABULARY)


@triton.jit
def _sum_mass_kernel(
    logits_ptr, tokens_ptr, log_total_ptr, parts_ptr, temperature,
    VOCABULARY: tl.constexpr, PROPOSALS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    ids, row_logits_ptr = part * SPAN + tl.arange(0, SPAN), logits_ptr + row * VOCABULARY
    logits = tl.load(row_logits_ptr + ids, ids < VOCABULARY, -float("inf")).to(tl.float32)
    probabilities = tl.exp(logits / temperature - tl.load(log_total_ptr + row))
    for proposal in tl.static_range(PROPOSALS):
        entry = row * PROPOSALS + proposal
        token = tl.load(tokens_ptr + entry).to(tl.int32)
        token_logit = tl.load(row_logits_ptr + token).to(tl.float32)
        precedes = (logits > token_logit) | ((logits == token_logit) & (ids < token))
        tl.store(parts_ptr + entry * tl.num_programs(1) + part, tl.sum(tl.where(precedes, probabilities, 0.0)))
