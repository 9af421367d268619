"""`--split-model`: FSDP2 shards each transformer block across the ranks, and all-gathers a block while it runs.

Every rank must join every all-gather, but ranks have unequal amounts of work. So before each all-gather the ranks
exchange the index of the block that they need, and idle ranks join without computing.
"""

from functools import cache
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather

from emkit_shared.model.distributed.process_group import translate_collective_errors
from emkit_shared.pipe.errors import UserError

_NO_BLOCK = -1


class _CoordinatedAllGather(DefaultAllGather):
    def __init__(self, index: int, block: Any) -> None:
        self.index, self.block, self.is_serving_peers = index, block, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_serving_peers:
            _exchange_block_requests(self.index)
        return super().__call__(*args, **kwargs)

    def serve_peers(self) -> None:
        self.is_serving_peers = True
        self.block.unshard()
        self.block.reshard()
        self.is_serving_peers = False


# The all-gather handler of each transformer block. It can be global, since a process shards at most one model.
_gathers: list[_CoordinatedAllGather] = []


def gather_blocks_on_demand(model: Any) -> None:
    """Make all ranks all-gather a block of `model` whenever any rank needs it. Unshard modules outside the blocks."""
    module_lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    blocks = [block for modules in module_lists for block in modules if isinstance(block, FSDPModule)]
    if not blocks:
        raise UserError(f"--split-model: transformers has no plan for splitting the blocks of {model.name_or_path}.")
    # Run a dummy forward pass, because FSDP initialises lazily in the first one.
    with torch.no_grad():
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)
    _unshard_modules(model, skipped={module for block in blocks for module in block.modules()})
    for before, after in pairwise(blocks):
        before.set_modules_to_forward_prefetch([after])
        after.set_modules_to_backward_prefetch([before])
    # Make the first block prefetch itself (a no-op). By default it would prefetch a block from an earlier pass.
    blocks[0].set_modules_to_backward_prefetch([blocks[0]])
    _gathers[:] = [_CoordinatedAllGather(index, block) for index, block in enumerate(blocks)]
    for gather in _gathers:
        gather.block.set_custom_all_gather(gather)


def join_pending_all_gathers() -> None:
    """Join the other ranks' all-gathers until all ranks are idle. Do nothing if the model is not sharded."""
    while _gathers and (index := _exchange_block_requests(_NO_BLOCK)) != _NO_BLOCK:
        _gathers[index].serve_peers()


def estimate_all_gather_bytes() -> int:
    """Return the peak memory of FSDP all-gathers: 4 times the largest block's bytes (2 blocks, each in 2 buffers)."""
    sizes = (sum(weight.numel() * weight.itemsize for weight in gather.block.parameters()) for gather in _gathers)
    return 4 * max(sizes, default=0)


def _unshard_modules(model: Any, skipped: set[nn.Module]) -> None:
    """Replace modules not in `skipped` with unsharded copies, which FSDP cannot reshard when an adapter loads."""
    # Cache by parameter, so that tied weights still share one tensor after gathering.
    gather_weight = cache(lambda weight: nn.Parameter(weight.full_tensor(), requires_grad=False))
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for name, module in list(model.named_modules()):
        weights = dict(module.named_parameters(recurse=False))
        if module in skipped or not weights:
            continue
        copy = object.__new__(next(cls for cls in type(module).__mro__ if not issubclass(cls, FSDPModule)))
        state_keys = ("training", "_buffers", "_non_persistent_buffers_set", "_modules")
        empty_hooks = {key: empty for key, empty in vars(nn.Module()).items() if key not in state_keys}
        vars(copy).update(vars(module) | empty_hooks | {"_parameters": dict(module._parameters)})
        for key, weight in weights.items():
            setattr(copy, key, gather_weight(weight))
        model.set_submodule(name, copy)
    # Remove the root module's FSDP hooks, which would all-gather the weights that were just replaced.
    model._forward_pre_hooks.clear()
    model._forward_hooks.clear()


def _exchange_block_requests(block_index: int) -> int:
    requests = torch.zeros(dist.get_world_size(), dtype=torch.int64)
    requests[dist.get_rank()] = block_index
    with translate_collective_errors():
        dist.all_reduce(requests)
    requested_blocks = set(requests.tolist()) - {_NO_BLOCK}
    # Ranks request different blocks only if one of them restarted its pass after running out of memory.
    if len(requested_blocks) > 1:
        raise UserError("A process ran out of memory in the middle of a pass. Split the model over more GPUs.")
    return max(requested_blocks, default=_NO_BLOCK)
