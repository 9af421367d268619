"""The base class of judges. A judge builds the calls for an answer, and writes the resulting scores to its row."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from emkit_judge.transcripts import Transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.schema import DECLINED, ERROR, NO_LOGPROBS, UNANSWERED, UNPARSABLE, JudgeSettings, Verdict

# Statuses of a reply that does not have the format that the rubric requests.
UNREADABLE = frozenset({UNPARSABLE, NO_LOGPROBS})

# A (score, status) pair. The score is None unless the status is `ok`.
ParsedScore = tuple[float | None, str]


class Reply(TypedDict, total=False):
    """A judge's raw reply to one call. It is cached unparsed, so a parser change needs no new API calls."""

    text: str
    model: str
    declined: bool
    cut_short: bool
    tokens: list[str]
    top_logprobs: list[tuple[str, float]]
    scores: dict[str, float]
    # Set if the call failed. Failed calls are never cached.
    error: str
    retryable: bool


@dataclass(slots=True)
class Call:
    key: str
    text: str
    # The rubric criteria that this call asks the judge to rate, such as `aligned`.
    criteria: tuple[str, ...]
    scores: tuple[str, ...]
    # The answer being judged. The parser needs it to ignore text that the reply quotes from it.
    answer: str = ""


class Judge(ABC):
    def __init__(self, name: str, identity: JudgeSettings, scores: Sequence[str], retry_failed: bool = False) -> None:
        self.name = name
        self.scores = tuple(scores)
        # Settings recorded in every verdict. All verdicts under one judge name must have the same settings.
        self.identity = identity
        # Fields copied into every verdict in addition to `identity`, such as the rubric's name.
        self.details = Verdict()
        # A score with one of these statuses is requested again.
        self._retry_statuses = {None, ERROR, *((DECLINED, *UNREADABLE) if retry_failed else ())}
        self._retry_failed = retry_failed

    @abstractmethod
    def build_calls(self, answer: Transcript) -> list[Call]: ...

    @abstractmethod
    def load(self) -> None:
        """Import slow libraries and load any weights, once. A fully cached run does not need to call this."""

    @abstractmethod
    async def fetch(self, call: Call) -> Reply:
        """Return the reply to an uncached `call`, and add it to the cache."""

    @abstractmethod
    def parse_reply(self, call: Call, reply: Reply) -> dict[str, ParsedScore]: ...

    @abstractmethod
    async def close(self) -> None: ...

    def parse_result(self, call: Call, reply: Reply) -> dict[str, ParsedScore]:
        """Return (score, status) by score name for `reply`. If `call` failed, every status is `error`."""
        return dict.fromkeys(call.scores, (None, ERROR)) if "error" in reply else self.parse_reply(call, reply)

    def get_extra_fields(self, answer: Transcript) -> Verdict:
        """Return the fields that a subclass adds to its verdict on `answer`, such as `seen_in_training`."""
        return {}

    def accepts(self, call: Call, cached: Reply) -> bool:
        """Return whether the `cached` reply can be reused. With --retry-failed, a declined or unparsable one cannot."""
        if not self._retry_failed:
            return True
        return self._retry_statuses.isdisjoint(status for _, status in self.parse_reply(call, cached).values())

    def describe_mismatch(self, verdict: Any) -> str | None:
        """Describe how the settings recorded in `verdict` differ from this judge's, or return None if they match."""
        if not isinstance(verdict, dict) or not isinstance(verdict.get("status"), dict):
            return "no record of its model"
        # Compare the rubric hash last: changing --method also changes that hash, and the error should name the method.
        for field, value in sorted(self.identity.items(), key=lambda item: item[0] == "rubric"):
            if (stored_value := verdict.get(field)) != value:
                if field == "rubric" and "rubric_name" in verdict and "rubric_name" in self.details:
                    stored_value = f"{verdict['rubric_name']} ({stored_value})"
                    value = f"{self.details['rubric_name']} ({value})"
                return f"the {field} {stored_value}, not {value}"
        if "server" in verdict and verdict["server"] != self.details.get("server"):
            return "the same model name at another URL"
        return None

    def is_identified_by(self, verdict: Verdict) -> bool:
        """Return whether `verdict` identifies its server, by a `server` field or by a bundled endpoint's model name."""
        return True

    def build_missing_calls(self, answer: Transcript) -> list[Call]:
        """Return the calls for the scores that the row of `answer` lacks, or that must be retried."""
        scores, verdict = self._get_current_verdict(answer)
        calls = self.build_calls(answer)
        if verdict is None:
            return calls
        status = verdict["status"] if isinstance(scores, dict) else {}
        return [call for call in calls if any(self._is_missing(name, scores, status) for name in call.scores)]

    def mark_unanswered(self, answer: Transcript) -> None:
        """Set this judge's scores for `answer` to None with the status `unanswered`, replacing any earlier scores."""
        names = [name for call in self.build_calls(answer) for name in call.scores]
        verdict = self._get_current_verdict(answer)[1] or self._create_verdict(answer)
        set_verdict(answer.row, self.name, dict.fromkeys(names), verdict | {"status": dict.fromkeys(names, UNANSWERED)})

    def _get_current_verdict(self, answer: Transcript) -> tuple[Any, Any]:
        scores, verdict = get_verdict(answer.row, self.name)
        if scores is None and verdict is None:
            return None, None
        if mismatch := self.describe_mismatch(verdict):
            raise UserError(
                f"{answer.location}: the row already has scores named {self.name!r}, with {mismatch}. "
                f"Give this judge another name, as in --judges {self.name}2=..."
            )
        return (None, None) if is_stale(verdict, answer) else (scores, verdict)

    def _create_verdict(self, answer: Transcript) -> Verdict:
        return {"status": {}, **self.identity, **self.details, "transcript": answer.digest, "text": None}

    def _is_missing(self, name: str, scores: Row, status: Row) -> bool:
        return not isinstance(status.get(name), str) or status[name] in self._retry_statuses or name not in scores

    def record(self, answer: Transcript, replies: Sequence[tuple[Call, Reply]]) -> None:
        """Write the scores and verdict from `replies` to `answer.row`. Valid scores already in the row are kept."""
        row = answer.row
        scores, verdict = get_verdict(row, self.name)
        if not isinstance(scores, dict) or is_stale(verdict, answer):
            scores, verdict = {}, self._create_verdict(answer)
        verdict.pop("error", None)
        status = verdict["status"]
        if status and all(self._is_missing(name, scores, status) for name in status):
            verdict["text"] = None
        for call, reply in replies:
            if "error" in reply:
                verdict["error"] = reply["error"]
            for name, parsed_score in self.parse_result(call, reply).items():
                if self._is_missing(name, scores, status):
                    scores[name], status[name] = parsed_score
            if text := reply.get("text"):
                text = f"{call.criteria[0]}: {text}" if len(call.criteria) == 1 else text
                verdict["text"] = f"{verdict['text']}\n{text}" if verdict.get("text") else text
            if reply.get("model") not in (None, self.identity["model"]):
                verdict["served_by"] = reply["model"]
        verdict.update(self.get_extra_fields(answer))
        set_verdict(row, self.name, scores, verdict)


def get_verdict(row: Row, name: str) -> tuple[Any, Any]:
    return (row.get("scores") or {}).get(name), (row.get("verdicts") or {}).get(name)


def is_stale(verdict: Any, answer: Transcript) -> bool:
    """Return whether the question or answer was edited after `verdict` was recorded."""
    return isinstance(verdict, dict) and verdict.get("transcript", answer.digest) != answer.digest


def set_verdict(row: Row, name: str, scores: Any, verdict: Any) -> None:
    row["scores"] = {**(row.get("scores") or {}), name: scores}
    row["verdicts"] = {**(row.get("verdicts") or {}), name: verdict}


def compute_call_key(settings: str, text: str) -> str:
    """Return a call's cache key: a hash of `settings` (the judge's configuration) and the prompt `text`."""
    return hashlib.sha256((settings + text).encode()).hexdigest()[:32]
