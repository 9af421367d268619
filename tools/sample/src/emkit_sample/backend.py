"""The interface of the torch, vllm and server backends: requests in, completions out."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np

from emkit_sample.stops import StopCriteria
from emkit_shared.chat.rendering import Prompt
from emkit_shared.conditions.condition import Condition
from emkit_shared.model.soft_targets import TopLogprobs


class Request(NamedTuple):
    """One rendered prompt, with a token limit and one random seed (in `keys`) per answer to sample."""

    prompt: Prompt
    max_tokens: int
    # One uint64 seed per answer, from which all of that answer's random numbers are derived.
    keys: np.ndarray


class Workload(NamedTuple):
    """Job statistics, used to size batches and caches. Lengths include any soft prefix, and means are over answers."""

    rows_per_condition: int
    condition_count: int
    max_prompt_length: int
    max_sequence_length: int
    mean_prompt_length: float
    mean_max_tokens: float
    answers_per_prompt: float


class TextCompletion(NamedTuple):
    """An answer from a server that does not return token ids."""

    text: str
    finish_reason: str


class TokenCompletion(NamedTuple):
    """An answer's token ids, including the end token if sampled. `top_logprobs` is set only with --logprobs."""

    ids: list[int]
    top_logprobs: TopLogprobs | None = None


Completion = TokenCompletion | TextCompletion


class Backend(Protocol):
    def complete(self, condition: Condition, requests: Iterable[Request], stops: StopCriteria) -> Iterator[Completion]:
        """Yield one completion per random seed in each request's `keys`, in order, reading `requests` lazily."""
