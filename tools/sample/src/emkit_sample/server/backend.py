"""Sample through /v1/completions, so that emkit renders the prompt and the server's chat template is not used."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from uuid import uuid4

from emkit_sample.backend import Completion, Request, TextCompletion, Workload
from emkit_sample.job import SamplingJob
from emkit_sample.scale_out import check_adapter_effect, check_job, derive_row_seeds, list_adapters
from emkit_sample.server.client import RejectedError, ServerClient
from emkit_sample.server.dialect import detect_dialect, get_first_choice, read_answer
from emkit_sample.server.embeddings import PromptEmbedder
from emkit_sample.server.logprobs import attach_logprobs, build_logprob_settings, check_logprobs
from emkit_sample.server.models import find_base_model, resolve_adapter_names
from emkit_sample.settings import Execution
from emkit_sample.stops import StopCriteria
from emkit_shared.chat.rendering import PromptAdditions
from emkit_shared.conditions.condition import Condition
from emkit_shared.hosted.completions import is_filtered_completion
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.answers import FILTERED
from emkit_shared.rows.messages import Message

DEFAULT_CONCURRENCY = 256
_TRIAL_MESSAGES = [Message("user", "Describe the sea.")]
_TRIAL_TOKENS = 16
# The largest log-probability difference that counts as equal. Two bfloat16 runs can differ by a few times 0.125 nats.
_LOGPROB_TOLERANCE = 0.5


class ServerBackend:
    def __init__(self, job: SamplingJob, workload: Workload, execution: Execution) -> None:
        check_job(job)
        if job.source.requested_dtype:
            raise UserError("--backend server cannot set the server's precision. Leave out --dtype.")
        self._job = job
        self._client = client = ServerClient(execution.server_url or "", execution.batch_size or DEFAULT_CONCURRENCY)
        chat = job.get_chat(job.conditions[0])
        self._trial_prompt = chat.render_prompt(_TRIAL_MESSAGES, PromptAdditions(), "The trial prompt")
        self._trial_stops = StopCriteria(chat, job.source.get_end_ids(chat), ())
        with client:
            cards = client.list_models()
            base_card = find_base_model(client, cards, job.source, job.sampling.served_model)
            if isinstance(context := base_card.get("max_model_len"), int) and context < workload.max_sequence_length:
                raise UserError(
                    f"{client.name} has a context of {context} tokens, and this job needs "
                    f"{workload.max_sequence_length}. Lower --max-tokens, or raise the server's --max-model-len."
                )
            self._model = base_card["id"]
            adapter_cards = [card for card in cards if card is not base_card]
            self._adapter_names = resolve_adapter_names(client, adapter_cards, list_adapters(job))
            self._dialect = detect_dialect(client, job, self._model, self._trial_prompt, self._trial_stops)
            if job.sampling.tokens and not self._dialect.returns_ids:
                flag = "--logprobs" if job.sampling.logprobs else "--tokens"
                raise UserError(f"{client.name} does not return token ids. Leave out {flag}, or use vllm serve.")
            if job.sampling.logprobs:
                check_logprobs(client, job.sampling, self._send_trial)
            base_output = self._get_trial_output(self._model) if self._adapter_names else None
            for adapter in list_adapters(job):
                check_adapter_effect(adapter, self._get_trial_output(self._adapter_names[adapter.hash]), base_output)
            if any(condition.additions.soft_length for condition in job.conditions):
                self._check_embeddings()

    def complete(self, condition: Condition, requests: Iterable[Request], stops: StopCriteria) -> Iterator[Completion]:
        sampling = self._job.sampling
        settings = self._dialect.build_settings(sampling, stops) | build_logprob_settings(sampling)
        settings["model"] = self._adapter_names[condition.adapter.hash] if condition.adapter else self._model

        def build_body(get_prompt_fields: Callable[[], Row], max_tokens: int, seed: int) -> Row:
            return settings | get_prompt_fields() | {"max_tokens": max_tokens, "seed": seed}

        def iter_requests() -> Iterator[tuple[Request, Callable[[], Row]]]:
            for request in requests:
                get_prompt_fields = cache(partial(self._build_prompt_fields, request, condition))
                for seed in derive_row_seeds(request):
                    yield request, partial(build_body, get_prompt_fields, request.max_tokens, seed)

        with self._client as client:
            for request, future in client.iter_completions(iter_requests()):
                reply, ids = future.result(), request.prompt.ids
                if is_filtered_completion(reply):
                    yield TextCompletion("", FILTERED)
                    continue
                choice = get_first_choice(client, reply, len(ids), None if condition.additions.soft_length else ids)
                answer = read_answer(client, reply, request, stops, self._dialect.returns_ids)
                yield attach_logprobs(client, choice, answer, sampling.logprobs) if sampling.logprobs else answer

    def _build_prompt_fields(self, request: Request, condition: Condition) -> Row:
        if condition.vectors is None:
            return self._dialect.build_prompt_fields(request.prompt)
        return {"prompt": None, "prompt_embeds": self._embedder.encode(request.prompt, condition.vectors)}

    def _send_trial(self, **fields: object) -> Row:
        """Send a fixed test prompt greedily, and return the reply's `choices[0]`. `fields` override request fields."""
        prompt, dialect = self._trial_prompt, self._dialect
        body = dialect.build_settings(self._job.sampling, self._trial_stops) | dialect.build_prompt_fields(prompt)
        body |= {"model": self._model, "temperature": 0, "max_tokens": _TRIAL_TOKENS, "logprobs": 5} | fields
        return get_first_choice(self._client, self._client.request_completion(body), len(prompt.ids), None)

    def _get_trial_output(self, model: str) -> tuple[str, object]:
        # Bypass the prefix cache, because a cache hit can change the last bits of the log-probabilities.
        salt = {"cache_salt": uuid4().hex} if self._dialect.extended else {}
        choice = self._send_trial(model=model, **salt)
        return choice["text"], choice.get("logprobs")

    def _check_embeddings(self) -> None:
        """Raise UserError unless a prompt sent as embeddings gets logprobs similar to the same prompt as token ids."""
        remedy = "A soft prefix needs vllm serve --enable-prompt-embeds, with the weights of --model."
        if not (self._dialect.returns_ids and self._dialect.extended):
            raise UserError(f"{self._client.name} is not vLLM. {remedy}")
        self._embedder = PromptEmbedder(self._job.source)
        send_trial = partial(self._send_trial, max_tokens=1, return_tokens_as_token_ids=True)
        try:
            choice = send_trial(prompt=None, prompt_embeds=self._embedder.encode(self._trial_prompt, None))
        except RejectedError as error:
            raise UserError(f"{error} {remedy}") from error
        if not _has_similar_logprobs(choice, send_trial()):
            raise UserError(f"{self._client.name} gave different output for prompt_embeds than for token ids. {remedy}")


def _has_similar_logprobs(left_choice: Row, right_choice: Row) -> bool:
    """Return whether two replies give similar logprobs to each reply's likeliest token at the first position."""
    try:
        left, right = (choice["logprobs"]["top_logprobs"][0] for choice in (left_choice, right_choice))
        top_tokens = [max(logprobs, key=logprobs.get) for logprobs in (left, right)]
        return all(abs(left[token] - right[token]) < _LOGPROB_TOLERANCE for token in top_tokens)
    except (LookupError, TypeError, ValueError):
        return False
