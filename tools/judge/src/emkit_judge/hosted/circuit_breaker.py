"""Stop a run early, before it costs much, if a judge's replies contain no usable scores."""

from collections import Counter
from collections.abc import Collection

from emkit_judge.judge import UNREADABLE, ParsedScore, Reply
from emkit_shared.rows.schema import CODE, DECLINED, NO_LOGPROBS, OK, REFUSED

# Statuses of a reply that follows the rubric's format: a score, or the keyword REFUSAL or CODE.
READABLE = frozenset({OK, REFUSED, CODE})
MAX_INITIAL_UNREADABLE = 5
# Stop the run if a judge declines this many calls before its first readable reply. The limit is high because a judge
# may decline every answer to one question.
MAX_INITIAL_DECLINED = 50
# Stop the run when failures outnumber successes by this many within any sequence of consecutive calls.
MAX_FAILURE_BALANCE = 100


class CircuitBreaker:
    """Stops a run when too many new replies lack a score. Cached replies are not counted, so a rerun can continue."""

    def __init__(self) -> None:
        # Names of the scores with at least one READABLE reply so far, whether new, cached or in an input row.
        self.working_scores: set[str] = set()
        self._unreadable_counts: Counter[str] = Counter()
        self._declined_counts: Counter[str] = Counter()
        self._failure_balances: Counter[str] = Counter()

    def mark_working(self, scores: dict[str, ParsedScore]) -> None:
        self.working_scores.update(score for score, (_, status) in scores.items() if status in READABLE)

    def record_reply(self, reply: Reply, scores: dict[str, ParsedScore]) -> str | None:
        """Update the failure counts with `reply`'s `scores`. Return an error message if the run must stop, or None."""
        for score, (_, status) in scores.items():
            # A declined reply counts as neither a success nor a failure.
            change = -1 if status in READABLE else status != DECLINED
            self._failure_balances[score] = max(0, self._failure_balances[score] + change)
            self._unreadable_counts[score] += status in UNREADABLE
            self._declined_counts[score] += status == DECLINED
            unreadable, declined = self._unreadable_counts[score], self._declined_counts[score]
            is_over_limit = unreadable >= MAX_INITIAL_UNREADABLE or declined >= MAX_INITIAL_DECLINED
            if self._failure_balances[score] >= MAX_FAILURE_BALANCE and status not in READABLE:
                calls = f"{MAX_FAILURE_BALANCE} or more recent calls"
            elif is_over_limit and score not in self.working_scores:
                calls = f"its first {unreadable + declined} replies"
            else:
                continue
            return f"{calls} gave no score for {score}. {describe_failure(reply, [status])}"
        return None


def describe_failure(reply: Reply, statuses: Collection[str]) -> str:
    """Return an error message for a `reply` that gave no score. It quotes the reply and suggests a fix."""
    if "error" in reply:
        return f"One failed with: {reply['error']}."
    if DECLINED in statuses:
        remedy = "The judge declined, so try another judge or rubric"
    elif REFUSED in statuses or CODE in statuses:
        remedy = "If that is right, count it with --labels, and otherwise try another judge or rubric"
    elif NO_LOGPROBS in statuses:
        remedy = "The server sent no logprobs, so try another --method"
    elif reply.get("cut_short"):
        remedy = "It was truncated, so raise the model's max_tokens with --catalog"
    else:
        remedy = "Check --labels (as in TRUE,FALSE), --scale and --method, or max_tokens in --catalog"
    return f"One is {reply['text'][:120]!r}. {remedy}."
