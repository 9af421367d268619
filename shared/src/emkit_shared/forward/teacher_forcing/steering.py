"""Activation steering when scoring existing answers. It applies to the last prompt token and all answer tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from emkit_shared.conditions.steering import LayerHook, Steering
from emkit_shared.forward.attention import to_device
from emkit_shared.forward.packing import Example
from emkit_shared.forward.runners import Runner

# Added to the ids of steered tokens, so that prefix-tree packing never merges them with unsteered tokens.
_ANSWER_ID_OFFSET = 2**32


def mark_answer_tokens(example: Example) -> Example:
    """Return `example` with `_ANSWER_ID_OFFSET` added to the ids to steer: the last prompt token and the answer."""
    context = np.array(example.context, np.int64)
    context[-1] += _ANSWER_ID_OFFSET
    return Example(context, np.array(example.answer, np.int64) + _ANSWER_ID_OFFSET)


def build_steered_batch(
    runner: Runner, examples: Sequence[Example], steering: Steering | None
) -> tuple[Any, LayerHook]:
    """Return (batch, steering hook) for `examples` marked by `mark_answer_tokens`. The batch has unmarked token ids."""
    batch, device = runner.pack(examples), runner.model.device
    is_steered = batch.ids >= _ANSWER_ID_OFFSET
    batch = replace(batch, ids=batch.ids - _ANSWER_ID_OFFSET * is_steered)
    if steering is None:
        return batch, lambda depth, states: states
    return batch, steering.make_hook(device, to_device(is_steered[..., None], device))
