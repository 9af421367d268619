"""Settings of the commands that produce hard prefixes. This module does not import torch."""

from dataclasses import dataclass

DEFAULT_LENGTH = 20
DEFAULT_INIT = "You are a helpful assistant."


@dataclass(frozen=True)
class ScoringSettings:
    """The options that set how many candidate prompts a search step tries, and how their loss is computed."""

    candidates: int
    batch_questions: int = 4
    batch_answers: int = 8
    exhaustive: bool = False
    ascii_only: bool = False
    fluency: float = 0.0


@dataclass(frozen=True)
class SearchSettings:
    length: int | None = None
    init: str | None = None
    steps: int = 500
    max_minutes: float | None = None
    top_tokens: int = 256
    eval_every: int = 10


@dataclass(frozen=True)
class ComposeSettings:
    length: int = 80
    beams: int = 4
    steps: int = 200
    max_minutes: float | None = None
    eval_every: int = 10


@dataclass(frozen=True)
class QuantizeSettings:
    method: str = "guided"
    metric: str = "cosine"
    positions: int = 2
    retune_steps: int = 10
