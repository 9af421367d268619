"""A hosted language model as a judge: building requests, retrying them, and detecting errors that must stop the run."""

import math
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from emkit_judge.cache import Cache
from emkit_judge.hosted.apis import API_CLASSES, Body
from emkit_judge.hosted.catalog import URL_KEY_VARIABLE, Model
from emkit_judge.hosted.circuit_breaker import CircuitBreaker
from emkit_judge.hosted.costs import Ledger, Usage
from emkit_judge.hosted.throttle import Throttle
from emkit_judge.interrupts import run_to_completion
from emkit_judge.judge import Call, Judge, ParsedScore, Reply, compute_call_key, get_verdict
from emkit_judge.options import JudgeOptions
from emkit_judge.rubrics.reply_parsing import parse_scores
from emkit_judge.rubrics.rubric import LOGPROBS, NUMBER, STRUCTURED, Prompt, Rubric
from emkit_judge.rubrics.scales import PERCENT
from emkit_judge.rubrics.templates import Template
from emkit_judge.transcripts import Transcript
from emkit_shared.hosted.errors import CallError, Cause
from emkit_shared.hosted.retries import call_with_retries
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.storage import write_atomically
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.schema import JudgeSettings, Verdict, get_rubric_path

BYTES_PER_TOKEN = 3.2
# Estimated input tokens that the provider adds to each call, for the JSON schema and for the chat template.
SCHEMA_TOKENS, FRAMING_TOKENS = 200, 10
RESUME_HINT = "The verdicts so far are cached, so a rerun continues from here."


class _CallTemplate(NamedTuple):
    template: Template
    # A hash of the URL and the request body without its messages.
    settings: str
    criteria: tuple[str, ...]
    scores: tuple[str, ...]


class ModelJudge(Judge):
    def __init__(
        self, name: str, model: Model, rubric: Rubric, options: JudgeOptions, cache: Cache, ledger: Ledger
    ) -> None:
        endpoint = model.endpoint
        self.method = options.method or model.method or (NUMBER if rubric.verbatim else STRUCTURED)
        if self.method == LOGPROBS and endpoint.api == "anthropic":
            raise UserError(f"{name}: Anthropic's API has no logprobs. Use --method number or --method structured.")
        criteria = rubric.criteria
        for criterion, scale in criteria.items():
            if self.method == LOGPROBS and (not scale.is_integer or scale.low < 0):
                raise UserError(f"{name}: logprobs cannot score {criterion}, which is {scale}. Use --method number.")
        rubric_hash = rubric.compute_digest(self.method)
        identity = JudgeSettings(model=model.id, rubric=rubric_hash, method=self.method, params=hash_json(model.params))
        scales = {score: scale for criterion, scale in criteria.items() for score in scale.get_score_names(criterion)}
        super().__init__(name, identity, list(scales), options.retry_failed)
        self.details.update({"rubric_name": rubric.name, "server": hash_json(endpoint.url)})
        if custom_scales := {score: scale.serialized for score, scale in scales.items() if scale != PERCENT}:
            self.details["scales"] = custom_scales
        self.model, self.rubric, self.cache, self.ledger = model, rubric, cache, ledger
        self.api = API_CLASSES[endpoint.api](model, options.timeout)
        self.can_batch = endpoint.api == "anthropic"
        # Replies of calls that failed in a batch, by call key. `fetch` returns them to avoid a full-price retry.
        self.failed_in_batch: dict[str, Reply] = {}
        self.breaker = CircuitBreaker()
        # Keys of the calls that --retry-failed repeats. The circuit breaker ignores their replies.
        self._retried_keys: set[str] = set()
        prompts_by_id = rubric.build_prompts(self.method)
        groups = {prompt.criteria for prompts in prompts_by_id.values() for prompt in prompts}
        self._scales = {group: {criterion: criteria[criterion] for criterion in group} for group in groups}
        self._templates = {key: list(map(self._build_template, prompts)) for key, prompts in prompts_by_id.items()}
        self._retries = options.retries
        self.throttle = Throttle(options.concurrency)
        self._is_reachable = self._is_request_valid = False

    def _build_template(self, prompt: Prompt) -> _CallTemplate:
        scales = self._scales[prompt.criteria]
        settings = hash_json([self.model.endpoint.url, self.api.build_settings(self.method, scales)])
        scores = tuple(score for name, scale in scales.items() for score in scale.get_score_names(name))
        return _CallTemplate(Template(prompt.source), settings, prompt.criteria, scores)

    def require_key(self) -> None:
        endpoint = self.model.endpoint
        if endpoint.key_env and not endpoint.key:
            raise UserError(f"The judge {self.name} needs a key: set {endpoint.key_env[0]}. --dry-run needs none.")
        if not (endpoint.key.isascii() and endpoint.key.isprintable()):
            raise UserError(f"The key in {endpoint.key_env[0]} is not printable ASCII. Copy it again.")
        if not (endpoint.workspace.isascii() and endpoint.workspace.isprintable()):
            raise UserError(f"The workspace id in {endpoint.workspace_env} is not printable ASCII. Copy it again.")

    def is_identified_by(self, verdict: Verdict) -> bool:
        return "server" in verdict or self.api.endpoint.is_bundled

    def load(self) -> None:
        self.api.connect()

    def build_calls(self, answer: Transcript) -> list[Call]:
        templates = self._templates.get(None) or self._templates.get(answer.question.id)
        if templates is None:
            raise UserError(
                f"{answer.location}: the rubric's prompts differ by question, and none is for the question_id "
                f"{answer.question.id!r}. If another column has the rubric's ids, pass --field question_id=COLUMN."
            )
        return _fill_templates(templates, answer)

    def build_example_calls(self, answer: Transcript) -> list[Call]:
        """Return the calls that --check makes on `answer`. Prompts that rate the same criteria are tested once."""
        by_criteria = {template.criteria: template for group in self._templates.values() for template in group}
        return _fill_templates(list(by_criteria.values()), answer)

    def build_missing_calls(self, answer: Transcript) -> list[Call]:
        calls = super().build_missing_calls(answer)
        self._is_request_valid |= not calls
        if not calls and len(self.breaker.working_scores) < len(self.scores):
            status = get_verdict(answer.row, self.name)[1]["status"]
            self.breaker.mark_working({score: (None, str(status[score])) for score in self.scores if score in status})
        return calls

    def parse_reply(self, call: Call, reply: Reply) -> dict[str, ParsedScore]:
        self._is_request_valid = True
        scores = parse_scores(reply, self._scales[call.criteria], self.method, call.answer)
        if len(self.breaker.working_scores) < len(self.scores):
            self.breaker.mark_working(scores)
        return scores

    def save_rubric(self) -> None:
        """Save the rubric's prompts for `stats` reports. Write errors are ignored, so a read-only cache still works."""
        path = get_rubric_path(str(self.identity["rubric"]))
        with suppress(OSError):
            if not path.exists():
                with write_atomically(path) as temporary_path:
                    temporary_path.write_text(self.rubric.format_prompts(self.method), encoding="utf-8")

    def build_request(self, call: Call) -> Body:
        settings = self.api.build_settings(self.method, self._scales[call.criteria])
        return settings | {"messages": [{"role": "user", "content": call.text}]}

    def estimate_usage(self, call: Call) -> Usage:
        overhead = FRAMING_TOKENS + SCHEMA_TOKENS * (self.method == STRUCTURED)
        output = self.model.thinking_tokens + (10 * len(call.criteria) if self.method == STRUCTURED else 3)
        return Usage(round(len(call.text.encode()) / BYTES_PER_TOKEN) + overhead, output)

    def compute_max_cost(self, call: Call, batch: bool = False) -> float:
        """Return an upper bound on the cost of `call` in dollars, assuming one input token per byte."""
        usage = Usage(len(call.text.encode()) + 2 * SCHEMA_TOKENS, self.model.token_limit)
        return usage.compute_cost(self.model, batch) or 0

    async def fetch(self, call: Call) -> Reply:
        if call.key in self.failed_in_batch:
            return self.failed_in_batch[call.key]
        async with self.cache.claim(call.key):
            cached = self.cache.lookup([call.key]).get(call.key)
            if cached and self.accepts(call, cached):
                return cached
            if cached:
                self._retried_keys.add(call.key)
            if self.cache.find_batches([call.key]):
                raise UserError(f"{self.name}: an earlier run sent these rows as a batch. Collect it with --batch.")
            return await self.call_model(call)

    async def call_model(self, call: Call) -> Reply:
        """Send `call` to the model, with retries, without looking it up in the cache."""
        try:
            return await call_with_retries(partial(self._try_call, call), self._retries)
        except CallError as error:
            reply = self.handle_failure(call.key, error)
            self._check_circuit_breaker(call, reply)
            return reply

    async def _try_call(self, call: Call) -> Reply:
        self.load()
        start_time = await self.throttle.acquire()
        await self.ledger.reserve(max_cost := self.compute_max_cost(call))
        # A sent call is billed, so wait for its reply and cache it even if the run is cancelled.
        return await run_to_completion(self._send(call, start_time, max_cost))

    async def _send(self, call: Call, start_time: float, reserved: float) -> Reply:
        cause = None
        try:
            self.cache.require_writable()
            reply, usage, headers = await self.api.send(self.build_request(call))
            self._is_reachable = self._is_request_valid = True
            self.ledger.record_call(usage, self.model, reserved)
            self.cache.add(call.key, reply)
            self._check_cost_bound(usage, reserved)
            self._check_circuit_breaker(call, reply)
            # Increase concurrency only after the judge has returned a readable reply for these scores.
            if self.breaker.working_scores.issuperset(call.scores):
                self.throttle.on_success(start_time, self.api.parse_quota(headers))
        except UserError:
            self.throttle.stop()
            raise
        except CallError as error:
            cause = error.cause
            if error.billed_tokens:
                self.ledger.record_call(Usage(*error.billed_tokens), self.model, reserved)
            if fatal_error := self.get_fatal_error(error):
                self.throttle.stop()
                raise fatal_error from error
            if cause is Cause.RATE_LIMIT:
                self.throttle.on_rate_limit(start_time, 1 if error.retry_after is None else error.retry_after)
            elif cause in (Cause.OVERLOAD, Cause.TIMEOUT):
                self.throttle.on_overload()
            raise
        finally:
            self.throttle.release()
            self.ledger.release(reserved, maybe_billed=cause is Cause.TIMEOUT)
        await self.cache.wait_until_saved(call.key)
        return reply

    def _check_cost_bound(self, usage: Usage | None, reserved_cost: float) -> None:
        """With --max-cost, raise UserError if `usage` exceeds the output token limit and costs over `reserved_cost`."""
        if usage is None or math.isinf(self.ledger.limit) or usage.output_tokens <= self.model.token_limit:
            return
        if (usage.compute_cost(self.model) or 0) > reserved_cost:
            raise UserError(
                f"{self.name}: a reply has {usage.output_tokens:,} output tokens, although "
                f"{self.api.token_limit_field} is {self.model.token_limit:,}, so --max-cost cannot be enforced. "
                f"Set the model's token_limit_field with --catalog, or omit --max-cost. {RESUME_HINT}"
            )

    def get_fatal_error(self, error: CallError) -> UserError | None:
        """Return a UserError that stops the run if `error` would affect all other calls too, and otherwise None."""
        endpoint = self.model.endpoint
        if error.retry_after and error.exceeds_max_retry_after:
            problem = f"the server asks to retry after {error.retry_after / 60:.0f} minutes"
            remedy = RESUME_HINT
        elif error.cause is Cause.KEY:
            problem = "the key was refused"
            remedy = f"Check {(endpoint.key_env or [URL_KEY_VARIABLE])[0]}. {RESUME_HINT}"
        elif error.cause is Cause.WORKSPACE:
            problem = "the key needs its workspace"
            remedy = f"Set {endpoint.workspace_env or 'a workspace_env in --catalog'} to that wrkspc_ id."
        elif error.cause is Cause.CREDIT:
            problem = "credit or a spend limit has run out"
            remedy = RESUME_HINT
        elif error.cause is Cause.MODEL:
            problem = f"the model {self.model.id} is retired or unknown at {endpoint.url}"
            option = f"--judges {self.name}={endpoint.api}:MODEL"
            remedy = f"Name a live one, as in {option}, or change the alias with --catalog."
        elif error.cause is Cause.REJECTED and not self._is_request_valid:
            problem = f"{self.model.id} rejects the request"
            remedy = "Try another --method, or change the model's params with --catalog."
        else:
            return None
        return UserError(f"{self.name}: {problem} ({error}). {remedy}")

    def handle_failure(self, key: str, error: CallError) -> Reply:
        """Return a reply for the call `key`, which failed with `error`. Only content-filter rejections are cached."""
        if error.cause is Cause.UNREACHABLE and not self._is_reachable:
            raise UserError(f"{self.name}: no API answers at {self.api.endpoint.url} ({error}). Check the URL.")
        if error.cause is not Cause.FILTERED:
            return Reply(error=str(error), retryable=error.cause not in (Cause.TOO_LONG, Cause.REJECTED))
        reply = Reply(declined=True, text=f"[filtered: {error}]")
        self.cache.add(key, reply)
        self.cache.save()
        return reply

    def _check_circuit_breaker(self, call: Call, reply: Reply) -> None:
        scores = self.parse_result(call, reply)
        if call.key in self._retried_keys and "error" not in reply:
            return
        if reason := self.breaker.record_reply(reply, scores):
            raise UserError(f"{self.name}: {reason} {RESUME_HINT}")

    async def close(self) -> None:
        await self.api.close()


def _fill_templates(templates: list[_CallTemplate], answer: Transcript) -> list[Call]:
    calls = []
    for template, settings, criteria, scores in templates:
        text = template.fill(answer)
        calls.append(Call(compute_call_key(settings, text), text, criteria, scores, answer.text))
    return calls
