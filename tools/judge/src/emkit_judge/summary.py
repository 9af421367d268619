"""Summarise a finished run, and decide whether its judges failed."""

from collections import Counter, defaultdict

from emkit_judge.hosted.circuit_breaker import MAX_INITIAL_UNREADABLE, READABLE, describe_failure
from emkit_judge.hosted.costs import Ledger
from emkit_judge.judge import UNREADABLE, Reply
from emkit_judge.pipeline import Pipeline
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.schema import DECLINED, ERROR, OK, UNANSWERED


def find_failure(pipeline: Pipeline) -> str | None:
    """Return an error message if any rows need a rerun, or if a judge gave too few scores. Otherwise return None."""
    if pipeline.retryable_count:
        return f"{pipeline.retryable_count:,} rows have the status error. Run this again to retry only those rows."
    counts = pipeline.status_counts
    working_judges = {name for name, _, status in counts if status == OK}
    for (name, score, status), verdict in pipeline.first_verdicts.items():
        if status in (OK, UNANSWERED):
            continue
        readable = sum(counts.get((name, score, success), 0) for success in READABLE)
        failed = sum(counts.get((name, score, failure), 0) for failure in (*UNREADABLE, ERROR))
        # Fail if this judge has no valid score at all, or if every reply for `score` was in the wrong format.
        if name not in working_judges or (status in UNREADABLE and not readable):
            problem = "no reply gave a score"
        elif status not in (*READABLE, DECLINED) and failed > readable and failed >= MAX_INITIAL_UNREADABLE:
            problem = f"{failed:,} of {failed + readable:,} calls gave no score"
        else:
            continue
        reply = Reply(error=verdict["error"]) if "error" in verdict else Reply(text=str(verdict.get("text") or ""))
        return f"{name}: {problem} for {score}. {describe_failure(reply, [status])}"
    return None


def print_summary(pipeline: Pipeline, ledger: Ledger) -> None:
    if pipeline.seen_count:
        print_notice(
            f"{pipeline.seen_count:,} rows answer questions that classifier C was fitted on, which inflates its "
            "accuracy. Their verdicts have seen_in_training."
        )
    if pipeline.first_error:
        print_notice(f"The first error: {pipeline.first_error}.")
    counts_by_judge: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for (name, _, status), count in pipeline.status_counts.items():
        counts_by_judge[name][status] += count
    summary = f"Judged {pipeline.row_count:,} rows: {max(0, pipeline.cache_hits):,} replies from the cache, {ledger}"
    for name, counts in counts_by_judge.items():
        summary += f"; {name}: " + ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    print_notice(summary)
