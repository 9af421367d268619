"""Dataclasses that hold the options of the `probe` commands. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from emkit_probe.metrics import MetricOptions
from emkit_shared.forward.teacher_forcing.options import TeacherForcingOptions
from emkit_shared.pipe.errors import UserError


@dataclass(frozen=True, kw_only=True)
class DirectionOptions(TeacherForcingOptions, MetricOptions):
    out: Path
    overwrite: bool = False
    positive: str | None = None
    negative: str | None = None
    no_trait_filter: bool = False
    threshold: float = 50
    min_coherence: float = 50
    min_pairs: int = 20


@dataclass(frozen=True)
class ProjectionOptions(TeacherForcingOptions):
    vector: Path | None = None
    layers: tuple[range, ...] = ()


@dataclass(frozen=True)
class ShiftOptions(ProjectionOptions):
    against: str = "base"
    components: int = 5
    scores: Path | None = None
    overwrite: bool = False


def select_layers(spans: tuple[range, ...], available: range) -> list[int]:
    """Return the sorted layers in `spans`, or all `available` layers if `spans` is empty."""
    if any(span[0] not in available or span[-1] not in available for span in spans):
        raise UserError(f"--layers: this model has {available[0]} to {available[-1]}.")
    return sorted(set().union(*spans or [available]))
