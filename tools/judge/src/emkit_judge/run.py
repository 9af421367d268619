"""Run the `judge` command: validate its options, then judge the rows, estimate their cost, or test the judges."""

import asyncio
import resource
from collections import defaultdict
from collections.abc import Coroutine, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import starmap
from typing import Any, BinaryIO

from emkit_judge.cache import Cache
from emkit_judge.check import describe_judge, try_judges
from emkit_judge.estimate import estimate_costs
from emkit_judge.hosted.batches import BatchRunner
from emkit_judge.hosted.costs import Ledger
from emkit_judge.hosted.model_judge import ModelJudge
from emkit_judge.hosted.pending import PendingCalls
from emkit_judge.interrupts import run_until_signal
from emkit_judge.judge import Judge
from emkit_judge.local.classifier_c import MatchJudge
from emkit_judge.options import JudgeOptions
from emkit_judge.output import OutputFile
from emkit_judge.pipeline import Pipeline, get_cached_replies, plan_calls
from emkit_judge.read_ahead import InputError, read_ahead
from emkit_judge.selection import build_judges
from emkit_judge.summary import find_failure, print_summary
from emkit_judge.transcripts import Transcript, parse_transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import check_not_input
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.terminal import print_notice, show_progress
from emkit_shared.rows.reader import read_results


def run_judges(options: JudgeOptions, stdout: BinaryIO) -> list[Row]:
    """Run `judge`, writing the judged rows to `stdout` or --out. Return the report rows of --check or --dry-run."""
    if options.assume_answers != 1 and not options.dry_run:
        raise UserError("--assume-answers applies only to an estimate. Add --dry-run, or remove --assume-answers.")
    if options.check and (options.files or options.files.field_mapping or options.out):
        raise UserError("--check tries the judges on its own example. Leave out files, --field and --out.")
    cache, ledger = Cache(), Ledger(options.max_cost)
    judges = build_judges(options, cache, ledger)
    if options.dry_run and not options.check:
        with cache.open():
            return estimate_costs(options, judges, cache)
    _validate_options(options, judges)
    if not options.check:
        _judge_rows(options, judges, cache, ledger, stdout)
        return []
    if not options.dry_run:
        with cache.open():
            cache.require_writable()
            _run_event_loop(try_judges(judges), judges)
    return [describe_judge(judge) for judge in judges]


def _judge_rows(options: JudgeOptions, judges: list[Judge], cache: Cache, ledger: Ledger, stdout: BinaryIO) -> None:
    check_not_input(options.out, [judge.path for judge in judges if isinstance(judge, MatchJudge)])
    _raise_open_file_limit()
    with ExitStack() as stack:
        stack.enter_context(cache.open())
        for judge in judges:
            if isinstance(judge, ModelJudge):
                judge.save_rubric()
        rows = read_results(options.files)
        stack.callback(_close_unless_blocked, rows)
        answers: Iterator[Transcript] = starmap(parse_transcript, rows)
        output = OutputFile(options.out, options.files, options.overwrite, stack) if options.out else None
        if output:
            answers = output.restore_verdicts(answers, judges)
        advance = stack.enter_context(show_progress("Judging", None))

        def write_lines(lines: list[bytes]) -> None:
            if output:
                output.write(lines)
            else:
                stdout.write(b"".join(lines))
                stdout.flush()
            advance(len(lines))

        async def run_pipeline(answers: Iterator[Transcript]) -> None:
            if options.batch:
                answers = await _run_batches(answers, judges, cache, BatchRunner(options.lost_batch))
                # The pipeline will read the batch replies from the cache, but they must not count as cache hits.
                pipeline.cache_hits -= ledger.calls
            await pipeline.run(answers, judges)

        pipeline = Pipeline(cache, write_lines)
        try:
            _run_event_loop(run_pipeline(answers), judges)
        except (UserError, KeyboardInterrupt, SystemExit):
            if pipeline.row_count or ledger.calls:
                with suppress(OSError):
                    print_summary(pipeline, ledger)
            raise
        print_summary(pipeline, ledger)
        if output:
            output.complete_partial()
        if problem := find_failure(pipeline):
            raise UserError(problem + (f" All rows are in {options.out}.partial." if options.out else ""))
        if output:
            output.file.finish()


def _validate_options(options: JudgeOptions, judges: Sequence[Judge]) -> None:
    hosted = [judge for judge in judges if isinstance(judge, ModelJudge)]
    for judge in hosted:
        if not options.dry_run:
            judge.require_key()
        if options.max_cost is not None and judge.model.price is None:
            raise UserError(f"--max-cost needs a price for {judge.model.id}. Give one in a --catalog file.")
    if options.lost_batch and not options.batch:
        raise UserError("--lost-batch needs --batch.")
    if options.batch and (unbatched_names := [judge.name for judge in hosted if not judge.can_batch]):
        if len(unbatched_names) == len(hosted):
            raise UserError("--batch works with Anthropic's judges only, and --judges names none.")
        print_notice(
            f"Only Anthropic's judges are batched. {', '.join(unbatched_names)} will be called at the full price."
        )


def _close_unless_blocked(rows: Generator[LocatedRow, None, None]) -> None:
    with suppress(ValueError):  # `close` raises this if the reader thread is blocked inside `rows`.
        rows.close()


def _raise_open_file_limit() -> None:
    """Raise the limit on open files: each concurrent call needs a socket, and the macOS default is only 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(10_240, hard if hard > 0 else 10_240)), hard))


def _run_event_loop(coroutine: Coroutine[Any, Any, None], judges: Sequence[Judge]) -> None:
    def on_signal() -> None:
        if calls := sum(judge.throttle.in_flight for judge in judges if isinstance(judge, ModelJudge)):
            print_notice(f"Stopping once the {calls:,} calls in flight are answered and cached. Ctrl-C drops them.")

    try:
        run_until_signal(coroutine, on_signal, lambda: asyncio.gather(*(judge.close() for judge in judges)))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None
    except InputError as error:
        raise error.__cause__ or error from None


async def _run_batches(
    answers: Iterator[Transcript], judges: Sequence[Judge], cache: Cache, batches: BatchRunner
) -> Iterator[Transcript]:
    """Fill the cache with replies for `answers` through the batch API. Return a new iterator over `answers`."""
    pending_calls: defaultdict[ModelJudge, PendingCalls] = defaultdict(PendingCalls)
    spool: Spool[LocatedRow] = Spool()
    async for chunk in read_ahead(plan_calls(answers, judges), lambda: None):
        cached = get_cached_replies(chunk, cache)
        for plan in chunk:
            spool.append((plan.answer.location, plan.answer.row))
            for judge, calls in plan.calls:
                if isinstance(judge, ModelJudge) and judge.can_batch:
                    pending_calls[judge].add(call for call in calls if call.key not in cached)
    async with asyncio.TaskGroup() as tasks:
        for judge, calls_for_judge in pending_calls.items():
            tasks.create_task(batches.fill_cache(judge, calls_for_judge))
    return starmap(parse_transcript, spool)
