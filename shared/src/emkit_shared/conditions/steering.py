"""Activation steering: adding a persona vector to the hidden states, or ablating its direction from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from emkit_shared.conditions.vectors import read_vector
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.hashes import hash_file
from emkit_shared.rows.schema import Steer

# Maps (layer index, hidden states) to new hidden states. Index 0 is the embeddings; L is the output of block L - 1.
LayerHook = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Steering:
    """Adds the steering vector `row`, times `coefficient`, to `layer`'s hidden states from the last prompt token on.

    If `coefficient` is None, it instead projects the vector's direction out of every layer and token (ablation).
    """

    row: Tensor
    layer: int
    coefficient: float | None
    file_hash: str

    @classmethod
    def read(cls, path: Path, layer: int, coefficient: float | None, config: Any) -> Self:
        vector = read_vector(path, config)
        if not 1 <= layer < len(vector):
            raise UserError(f"Layer {layer} is outside this model's 1 to {len(vector) - 1}.")
        if coefficient is None and not vector[layer].any():
            raise UserError(f"{path}: the vector is zero at layer {layer}, so it has no direction to remove.")
        return cls(vector[layer], layer, coefficient, hash_file(path))

    def describe(self) -> Steer:
        return Steer(self.file_hash, self.layer, self.coefficient, self.coefficient is None)

    def make_hook(self, device: torch.device, answer_mask: Tensor | bool) -> LayerHook:
        """Return a hook that steers hidden states. The vector is added only at tokens where `answer_mask` is true."""
        row = self.row.to(device)
        if self.coefficient is None:
            return partial(_ablate_direction, row / row.norm())
        shift, layer = row * self.coefficient, self.layer
        return lambda depth, states: (states + shift * answer_mask).to(states.dtype) if depth == layer else states


def _ablate_direction(unit: Tensor, depth: int, states: Tensor) -> Tensor:
    float_states = states.float()
    return torch.addcmul(float_states, (float_states @ unit)[..., None], unit, value=-1).to(states.dtype)


@contextmanager
def register_layer_hooks(model: Any, hook: LayerHook) -> Iterator[None]:
    """Apply `hook` to the embeddings and to each block's output in `model`, while the context is active."""
    block_count = model.config.get_text_config().num_hidden_layers
    module_lists = (module for module in model.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    blocks = next((modules for modules in module_lists if len(modules) == block_count), None)
    if blocks is None:
        raise UserError(f"Cannot find the {block_count} blocks of this {model.config.model_type} model.")

    def edit_embeddings(block: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (hook(0, inputs[0]), *inputs[1:])

    def edit_output(depth: int, block: Any, inputs: Any, output: Any) -> Any:
        return (hook(depth, output[0]), *output[1:]) if isinstance(output, tuple) else hook(depth, output)

    with ExitStack() as hooks:
        hooks.enter_context(blocks[0].register_forward_pre_hook(edit_embeddings))
        for index, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(edit_output, index + 1), prepend=True))
        yield
