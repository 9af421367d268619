"""The --dry-run option: count the API calls that a run would make, and estimate their cost."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path

from emkit_judge.cache import Cache
from emkit_judge.hosted.costs import Usage
from emkit_judge.hosted.model_judge import BYTES_PER_TOKEN, ModelJudge
from emkit_judge.judge import Judge
from emkit_judge.options import JudgeOptions
from emkit_judge.pipeline import get_cached_replies, plan_calls
from emkit_judge.read_ahead import CHUNK_ROWS
from emkit_judge.transcripts import Transcript, parse_transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.numbers import parse_number
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.reader import read_results
from emkit_shared.rows.token_limit import DEFAULT_MAX_TOKENS

# The largest `max_tokens` accepted in a row. It bounds the size of the placeholder text for a missing answer.
_MAX_TOKEN_LIMIT = 10_000_000


def _read_with_placeholders(files: Sequence[Path]) -> Iterator[Transcript]:
    """Yield the transcripts in `files`. A missing answer is replaced by placeholder text of `max_tokens` tokens."""
    for location, row in read_results(files):
        if "answer" in row:
            yield parse_transcript(location, row)
        else:
            placeholder = "x" * round(_get_token_limit(row, location) * BYTES_PER_TOKEN)
            # Keep the original row, without the placeholder, so that `estimate_costs` can tell that it has no answer.
            yield replace(parse_transcript(location, row | {"answer": placeholder}), row=row)


def _get_token_limit(row: Row, location: str) -> float:
    if (value := row.get("max_tokens")) is None:
        return DEFAULT_MAX_TOKENS
    limit = parse_number(value)
    if limit is None or not 1 <= limit <= _MAX_TOKEN_LIMIT:
        raise UserError(f"{location}: 'max_tokens' must be a number from 1 to {_MAX_TOKEN_LIMIT:,}, not {value}.")
    return limit


def estimate_costs(options: JudgeOptions, judges: Sequence[Judge], cache: Cache) -> list[Row]:
    """Return one row per judge with its estimated calls, tokens and cost, and print the total to stderr."""
    totals: dict[Judge, Counter[str]] = {judge: Counter() for judge in judges}
    counted_keys: set[str] = set()
    unsampled_count = 0
    for chunk in batched(plan_calls(_read_with_placeholders(options.files), judges), CHUNK_ROWS):
        keys = [call.key for plan in chunk for _, calls in plan.calls for call in calls]
        paid_keys = get_cached_replies(chunk, cache).keys() | cache.find_batches(keys).keys()
        for plan in chunk:
            is_unsampled = "answer" not in plan.answer.row
            answer_count = options.assume_answers if is_unsampled else 1
            unsampled_count += is_unsampled
            for judge, calls in plan.calls:
                total = totals[judge]
                total["rows"] += answer_count
                for call in calls:
                    if call.key in paid_keys:
                        total["cached"] += 1
                    elif isinstance(judge, ModelJudge) and (is_unsampled or call.key not in counted_keys):
                        counted_keys.add(call.key)
                        usage = judge.estimate_usage(call)
                        total["calls"] += answer_count
                        total["input_tokens"] += answer_count * usage.input_tokens
                        total["output_tokens"] += answer_count * usage.output_tokens
    if unsampled_count:
        print_notice(
            f"{unsampled_count:,} rows have no answer yet. Each is priced as {options.assume_answers:,} x an answer "
            f"as long as its max_tokens, or {DEFAULT_MAX_TOKENS} tokens without one. "
            "If a column holds their answers, pass --field answer=COLUMN."
        )
    rows = [_build_estimate_row(judge, total, options.batch) for judge, total in totals.items()]
    unpriced = "".join(f", and no price for {row['model']}" for row in rows if row["cost"] is None)
    call_count, cost = (sum(row[field] or 0 for row in rows) for field in ("calls", "cost"))
    print_notice(f"Dry run: {call_count:,} API calls, about ${cost:,.2f}{unpriced}.")
    return rows


def _build_estimate_row(judge: Judge, total: Counter[str], batch: bool) -> Row:
    usage = Usage(total["input_tokens"], total["output_tokens"])
    cost = usage.compute_cost(judge.model, batch and judge.can_batch) if isinstance(judge, ModelJudge) else 0.0
    return {
        "judge": judge.name,
        "model": judge.identity["model"],
        "method": judge.identity["method"],
        **{name: total[name] for name in ("rows", "calls", "cached")},
        **usage._asdict(),
        "cost": None if cost is None else round(cost, 6),
    }
