"""Send a job's prompts to a chat endpoint, and convert the replies to output rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from emkit_sample.chat.dialect import ENDPOINT, SEED_BITS, ChatDialect, detect_dialect
from emkit_sample.chat.job import ChatJob
from emkit_sample.chat.reorder_buffer import ReorderBuffer, RowKey, open_reorder_buffer
from emkit_sample.chat.replies import read_reply
from emkit_sample.questions import SampledQuestion
from emkit_sample.randomness import derive_row_keys
from emkit_sample.server.client import RejectedError, ServerClient
from emkit_sample.settings import Execution
from emkit_sample.stops import build_text_fields
from emkit_shared.hosted.signals import exit_on_signal, handle_stop_signals
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json

# The default concurrency is lower than for --backend server, because hosted endpoints have rate limits.
DEFAULT_CONCURRENCY = 16


class _Request(NamedTuple):
    key: RowKey
    question: SampledQuestion
    sample: int


def sample_chat_rows(job: ChatJob, execution: Execution, rows: range, completed_count: int) -> Iterator[Row]:
    remaining_rows = dict(job.iter_remaining_ranges(rows, completed_count))
    journal_path = execution.out and execution.out.with_name(f"{execution.out.name}.{hash_json(job.id)[:8]}.pending")
    with (
        open_reorder_buffer(journal_path, lambda key: key[1] in remaining_rows.get(key[0], ())) as buffer,
        ServerClient(execution.server_url or "", execution.batch_size or DEFAULT_CONCURRENCY) as client,
        handle_stop_signals(exit_on_signal),
    ):
        models = dict.fromkeys(job.conditions[index].model for index in remaining_rows)
        dialects = {model: detect_dialect(client, model, job.sampling, job.thinking) for model in models}
        try:
            for index, row_range in remaining_rows.items():
                dialect = dialects[job.conditions[index].model]
                yield from _sample_condition(job, client, dialect, index, row_range, buffer)
        except (UserError, KeyboardInterrupt, SystemExit):
            client.drain_requests()
            if journal_path is None:
                # A run without --out cannot resume, so also output the rows that finished after the failed request.
                yield from (buffer.rows[key] for key in sorted(buffer.rows))
            raise


def _sample_condition(
    job: ChatJob, client: ServerClient, dialect: ChatDialect, condition_index: int, rows: range, buffer: ReorderBuffer
) -> Iterator[Row]:
    condition = job.conditions[condition_index]
    sampling, run = job.sampling, job.build_run(condition)
    next_index = rows.start

    def iter_requests() -> Iterator[tuple[_Request, Callable[[], Row]]]:
        row_indices = iter(rows)
        for task in job.iter_tasks(rows):
            question, messages = task.question, condition.build_messages(task.question)
            keys = derive_row_keys(sampling.seed, condition.record.train_seed, question.row["prompt_id"], task.samples)
            for sample, seed in zip(task.samples, (keys >> (64 - SEED_BITS)).tolist(), strict=True):
                if (key := (condition_index, next(row_indices))) not in buffer.recovered_keys:
                    build_body = partial(dialect.build_body, messages, question.max_tokens, seed)
                    yield _Request(key, question, sample), build_body

    def store_reply(request: _Request, reply: Row) -> None:
        token_limit, may_think = request.question.max_tokens, job.thinking is not False
        answer, served_model = read_reply(client, reply, token_limit, may_think, dialect.prompt_opens_thinking)
        row = request.question.row | condition.row_fields | {"seed": sampling.seed, "sample": request.sample}
        # Omit `served_model` if the reply has none, because `stats` would treat null as a different model.
        row_run = run | ({"served_model": served_model} if served_model else {})
        buffer.add_row(request.key, row | build_text_fields(answer, sampling.stop) | {"run": row_run})

    def pop_ready_rows() -> Iterator[Row]:
        nonlocal next_index
        while (key := (condition_index, next_index)) in buffer.rows:
            yield buffer.rows[key]
            del buffer.rows[key]
            next_index += 1

    yield from pop_ready_rows()
    for request, future in client.iter_completions(iter_requests(), ENDPOINT, store_reply):
        try:
            future.result()
        except UserError as error:
            remedy = (
                " Edit or remove that question, and pass another --out." if isinstance(error, RejectedError) else ""
            )
            raise UserError(f"{request.question.location}: {error}{remedy}") from error
        yield from pop_ready_rows()
