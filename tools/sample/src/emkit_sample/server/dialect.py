"""Detect which request format a completions server accepts, and validate its replies."""

from itertools import product
from typing import NamedTuple

from emkit_sample.backend import Completion, Request, TextCompletion, TokenCompletion
from emkit_sample.job import SamplingJob
from emkit_sample.server.client import RejectedError, ServerClient
from emkit_sample.settings import LLAMA_CPP, NO_CUTOFFS, NO_PENALTIES, Sampling
from emkit_sample.stops import StopCriteria
from emkit_shared.chat.rendering import Chat, Prompt
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.files.jsonl import Row

_USE_VLLM = "Use vllm serve, or another backend."
_EXTENSIONS = NO_CUTOFFS | LLAMA_CPP | {"add_special_tokens": False, "return_token_ids": True}
_NEUTRAL_GENERATION_VALUES = {"top_k": (0, -1), "min_p": (0,), "repetition_penalty": (1,), "typical_p": (1,)}


class PromptMismatchError(RejectedError):
    """The server tokenised a prompt differently from the local tokenizer."""


class Dialect(NamedTuple):
    # Whether the server accepts fields outside OpenAI's API.
    extended: bool
    accepts_ids: bool
    # The BOS token's text if the server prepends BOS itself. It is stripped from text prompts, to avoid a duplicate.
    added_bos: str = ""
    returns_ids: bool = False

    def build_settings(self, sampling: Sampling, stops: StopCriteria) -> Row:
        settings = NO_PENALTIES | {"n": 1, "temperature": sampling.temperature, "top_p": sampling.top_p}
        if not self.extended:
            return settings
        # Keep control tokens in the text for models whose thinking tags are control tokens.
        decoding = {"skip_special_tokens": not stops.chat.codec.keep_controls, "spaces_between_special_tokens": False}
        return settings | _EXTENSIONS | decoding | {"stop_token_ids": sorted(stops.end_ids)}

    def build_prompt_fields(self, prompt: Prompt) -> Row:
        return {"prompt": prompt.ids if self.accepts_ids else prompt.text.removeprefix(self.added_bos)}


def detect_dialect(client: ServerClient, job: SamplingJob, model: str, prompt: Prompt, stops: StopCriteria) -> Dialect:
    """Return the first request format that the server accepts and tokenises correctly, trying token ids before text."""
    bos = job.source.tokenizer.bos_token or ""
    prompt_formats = [(True, ""), (False, "")]
    if bos and prompt.text.startswith(bos):
        prompt_formats.append((False, bos))
    failures = []
    for extended, (accepts_ids, added_bos) in product((True, False), prompt_formats):
        dialect = Dialect(extended, accepts_ids, added_bos)
        body = dialect.build_settings(job.sampling, stops) | dialect.build_prompt_fields(prompt)
        try:
            reply = client.request_completion(body | {"model": model, "max_tokens": 1, "seed": 0})
            choice = get_first_choice(client, reply, len(prompt.ids), prompt.ids)
        except RejectedError as error:
            failures.append(error)
            continue
        if not extended:
            _check_defaults(client, job)
        if not dialect.accepts_ids:
            _check_text_prompts(client, job)
        return dialect._replace(returns_ids=bool(choice.get("token_ids")))
    raise next((error for error in failures if isinstance(error, PromptMismatchError)), failures[-1])


def get_first_choice(client: ServerClient, reply: Row, prompt_length: int, prompt_ids: list[int] | None) -> Row:
    """Return `reply["choices"][0]`. Raise PromptMismatchError if the prompt that it reports differs from `prompt_ids`.

    If `prompt_ids` is None, as for a prompt sent as embeddings, only `prompt_length` is checked.
    """
    try:
        choice, reported_length = reply["choices"][0], reply["usage"]["prompt_tokens"]
        if not isinstance(choice["text"], str):
            raise TypeError
    except (LookupError, TypeError) as error:
        raise UserError(f"{client.name} sent no completion with its token counts: {client.quote(reply)}") from error
    if reported_length != prompt_length or (prompt_ids and choice.get("prompt_token_ids") not in (None, prompt_ids)):
        raise PromptMismatchError(
            f"{client.name} read a prompt of {prompt_length} tokens as {client.quote(reported_length)} different "
            "tokens. It has another tokenizer than --model, or it extends or truncates prompts."
        )
    return choice


def read_answer(client: ServerClient, reply: Row, request: Request, stops: StopCriteria, as_ids: bool) -> Completion:
    choice = reply["choices"][0]
    reason, ids, limit = choice.get("finish_reason"), choice.get("token_ids"), request.max_tokens
    if as_ids:
        if not ids or not isinstance(ids, list) or not all(type(token) is int and token >= 0 for token in ids):
            raise UserError(f"{client.name} has stopped sending token ids. Check that its URL has only one server.")
        end_positions = [index for index, token in enumerate(ids) if token in stops.end_ids]
        if end_positions and end_positions[0] < limit:
            return TokenCompletion(ids[: end_positions[0] + 1])
        if len(ids) == limit:
            return TokenCompletion(ids)
        count = len(ids)
    else:
        count = reply["usage"].get("completion_tokens", limit)
        if reason == "stop" or (reason == "length" and count == limit):
            if not request.prompt.prefill:
                _check_channels(client, choice["text"], count, stops.chat)
            return TextCompletion(client.redact_answer(choice["text"]), reason)
    raise UserError(
        f"{client.name} ended an answer after {client.quote(count)} of {limit} tokens, with the unexpected "
        f"finish_reason {client.quote(reason)}. Remove that limit or filter; with --out, a rerun continues."
    )


def _check_channels(client: ServerClient, text: str, token_count: int, chat: Chat) -> None:
    """Raise UserError if the server stripped the control tokens that separate thinking from the answer (gpt-oss)."""
    has_control = chat.encoder.control_pattern.search
    if has_control(chat.codec.markers.header) and token_count > len(chat.codec.opening_ids) and not has_control(text):
        raise UserError(f"{client.name} sent an answer without the control tokens that delimit thinking. {_USE_VLLM}")


def _check_defaults(client: ServerClient, job: SamplingJob) -> None:
    path = job.source.fetch_file("generation_config.json")
    config = read_json(path) if path else {}
    for name, neutral_values in _NEUTRAL_GENERATION_VALUES.items():
        if config.get(name) not in (None, *neutral_values):
            raise UserError(
                f"{client.name} accepts only OpenAI's fields, so the {name} of {config[name]} in the model's "
                f"generation config cannot be disabled. {_USE_VLLM}"
            )
    client.report_standard_fields_only()


def _check_text_prompts(client: ServerClient, job: SamplingJob) -> None:
    """Raise UserError if tokenising a prompt's text does not give its ids, as when a question contains "<|im_end|>"."""
    conditions = [condition for condition in job.list_distinct_conditions() if not condition.additions.soft_length]
    for condition, question, prompt in job.iter_prompts(conditions):
        if job.get_chat(condition).encoder.encode(prompt.text) != prompt.ids:
            or_prefill = ", or its prefill merges with the token before" if prompt.prefill else ""
            raise UserError(
                f"{question.location}: under {condition.name} the prompt spells a control token{or_prefill}. "
                f"{client.name} accepts only text, and would tokenise the prompt differently. {_USE_VLLM}"
            )
