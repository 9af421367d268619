"""Start the inference backend, send it a job's prompts, and convert its completions to output rows."""

from collections import deque
from collections.abc import Iterator
from itertools import chain

from emkit_sample.backend import Backend, Completion, Request, TextCompletion, Workload
from emkit_sample.job import SamplingJob
from emkit_sample.plan import Task
from emkit_sample.randomness import derive_row_keys
from emkit_sample.settings import Execution
from emkit_sample.stops import StopCriteria, build_text_fields
from emkit_shared.conditions.condition import Condition
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.answers import Answer


def sample_rows(job: SamplingJob, execution: Execution, rows: range, completed_count: int) -> Iterator[Row]:
    """Start the backend, and return an iterator over the output rows that follow the `completed_count` already written.

    `rows` is the range of row indices to sample within each condition.
    """
    backend = _open_backend(job, job.measure_workload(rows), execution)
    return chain.from_iterable(
        _iter_condition_rows(job, backend, job.conditions[index], remaining_rows)
        for index, remaining_rows in job.iter_remaining_ranges(rows, completed_count)
    )


def _open_backend(job: SamplingJob, workload: Workload, execution: Execution) -> Backend:
    if job.sampling.backend == "vllm":
        from emkit_sample.vllm_backend import VllmBackend

        return VllmBackend(job, workload, execution)
    if job.sampling.backend == "server":
        from emkit_sample.server.backend import ServerBackend

        return ServerBackend(job, workload, execution)
    from emkit_sample.engine import open_engine

    return open_engine(job.source.load(reusable=True), job.sampling, workload, execution)


def _iter_condition_rows(job: SamplingJob, backend: Backend, condition: Condition, rows: range) -> Iterator[Row]:
    sampling, run, chat = job.sampling, job.build_run(condition), job.get_chat(condition)
    end_ids = job.source.get_end_ids(chat)
    # The stop criteria for prompts without a prefill (False) and with one (True). A backend uses them only to stop
    # generating early. Each answer is truncated below, using the criteria for its own prompt.
    stops = {prefilled: StopCriteria(chat, end_ids, sampling.stop, prefilled) for prefilled in (False, True)}
    pending_tasks: deque[tuple[Task, str, str | None]] = deque()

    def iter_requests() -> Iterator[Request]:
        for task in job.iter_tasks(rows):
            prompt = job.render_prompt(condition, task.question)
            pending_tasks.append((task, prompt.identity, prompt.prefill))
            keys = derive_row_keys(sampling.seed, condition.train_seed, task.question.row["prompt_id"], task.samples)
            yield Request(prompt, task.question.max_tokens, keys)

    def iter_row_metadata() -> Iterator[tuple[Row, Row]]:
        while pending_tasks:
            task, identity, prefill = pending_tasks.popleft()
            head = task.question.row | condition.get_row_fields(task.question.messages) | {"seed": sampling.seed}
            prefill_field = {"prefill": prefill} if prefill else {}
            for sample in task.samples:
                yield head | {"sample": sample} | prefill_field, {"run": run | {"identity": identity}}

    completions = backend.complete(condition, iter_requests(), stops[bool(condition.additions.prefill)])
    for completion, (head, tail) in zip(completions, iter_row_metadata(), strict=True):
        yield head | _build_answer_fields(completion, stops[bool(head.get("prefill"))], sampling.tokens) | tail


def _build_answer_fields(completion: Completion, stops: StopCriteria, with_tokens: bool) -> Row:
    token_fields: Row = {}
    if isinstance(completion, TextCompletion):
        thinking, answer = stops.chat.codec.split_thinking(completion.text, stops.prefilled)
        finish_reason = completion.finish_reason
    else:
        ids = stops.truncate_ids(completion.ids)
        has_end_token = bool(ids) and ids[-1] in stops.end_ids
        thinking, answer = stops.chat.codec.decode_answer(ids[:-1] if has_end_token else ids, stops.prefilled)
        finish_reason = "stop" if has_end_token else "length"
        token_fields = {"token_ids": ids} if with_tokens else {}
        if completion.top_logprobs:
            token_fields["soft_targets"] = completion.top_logprobs.to_soft_targets(len(ids))
    return build_text_fields(Answer(answer, thinking, finish_reason), stops.strings) | token_fields
