"""Request and parse --logprobs from a vLLM server, which must report them after temperature and top-p."""

from collections.abc import Callable

from emkit_sample.backend import Completion, TokenCompletion
from emkit_sample.server.client import ServerClient
from emkit_sample.settings import Sampling
from emkit_shared.model.soft_targets import TopLogprobs
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row


def build_logprob_settings(sampling: Sampling) -> Row:
    return {"logprobs": sampling.logprobs, "return_tokens_as_token_ids": True} if sampling.logprobs else {}


def check_logprobs(client: ServerClient, sampling: Sampling, send_trial: Callable[..., Row]) -> None:
    """Raise UserError unless the server applies top-p to logprobs: a tiny top-p must give a token probability 1."""
    remedy = f"--logprobs needs vllm serve --logprobs-mode processed_logprobs --max-logprobs {sampling.logprobs}."
    try:
        choice = send_trial(temperature=2, top_p=1e-6, max_tokens=1, **build_logprob_settings(sampling))
        (top_logprobs,) = _parse_top_logprobs(client, choice, 1)
    except UserError as error:
        raise UserError(f"{error} {remedy}") from error
    if max(top_logprobs.values(), default=-1) != 0:
        raise UserError(f"{client.name} gives the model's probabilities, not the sampler's. {remedy}")


def attach_logprobs(client: ServerClient, choice: Row, completion: Completion, count: int) -> TokenCompletion:
    assert isinstance(completion, TokenCompletion)
    ids = completion.ids
    try:
        return TokenCompletion(ids, TopLogprobs.from_vllm(_parse_top_logprobs(client, choice, len(ids)), ids, count))
    except (KeyError, ValueError) as error:
        raise UserError(f"{client.name} sent log-probabilities for more than the {count} tokens requested.") from error


def _parse_top_logprobs(client: ServerClient, choice: Row, token_count: int) -> list[dict[int, float]]:
    try:
        top_logprobs = choice["logprobs"]["top_logprobs"]
        return [
            {int(name.split("token_id:")[1]): float(logprob) for name, logprob in top_logprobs[position].items()}
            for position in range(token_count)
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{client.name} sent no log-probabilities by token id.") from error
