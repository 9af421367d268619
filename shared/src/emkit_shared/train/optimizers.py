"""The optimisers for training: AdamW, and Muon with RMSprop-style gradient scaling."""

from typing import Any

import torch
from torch import Tensor

from emkit_shared.train.schedule import Schedule

MUON_MOMENTUM, MUON_BETA2 = 0.9, 0.95


class PreconditionedMuon(torch.optim.Muon):
    """The Muon optimiser, with each gradient element first divided by its running root mean square, as in RMSprop.

    A few outlier dimensions dominate an embedding's gradient. Plain Muon normalises rows, not dimensions, so it grows
    the outliers until some prefix vectors absorb most attention (attention sinks), and the loss never recovers.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in (param for param in self.param_groups[0]["params"] if param.grad is not None):
            state, gradient = self.state[weight], weight.grad
            step = state.setdefault("step", weight.new_zeros(())).add_(1)
            squares = state.setdefault("exp_avg_sq", torch.zeros_like(weight)).lerp_(gradient.square(), 1 - MUON_BETA2)
            gradient.div_((squares / (1 - MUON_BETA2**step)).sqrt_().add_(1e-12))
        return super().step(closure)


def make_optimizer(weights: list[Tensor], lr: float, schedule: Schedule) -> torch.optim.Optimizer:
    if schedule.optimizer == "adamw":
        return torch.optim.AdamW(weights, lr, weight_decay=schedule.weight_decay, fused=True)
    # "match_rms_adamw" makes an update's root mean square 0.2 times the learning rate, for any matrix shape.
    return PreconditionedMuon(weights, lr, schedule.weight_decay, MUON_MOMENTUM, adjust_lr_fn="match_rms_adamw")
