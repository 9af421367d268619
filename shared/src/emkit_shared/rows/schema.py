"""Types for two fields of a row: `run` (how the answer was generated) and `verdicts` (how it was judged)."""

from pathlib import Path
from typing import Any, TypedDict

from msgspec import Struct, structs

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.storage import get_cache_directory
from emkit_shared.pipe.validation import convert_value

FORMAT = 1
IDENTITIES = ("auto", "on", "off")
CHAT_BACKEND = "chat"
PROMPT_MODIFIERS = ("question_template", "prefill")

# Row fields that record how an answer was generated or scored, as opposed to describing the question.
ORIGIN_FIELDS = frozenset(
    {"condition", "named_after", "cell", "params", "prefix_text", "seen_in_training"}
    | {"seed", "sample", "run", "scores", "verdicts"}
)


def check_format(stored: Row, location: str) -> None:
    """Raise UserError if the `format` version in `stored` (a row's `run`, or saved metadata) is unsupported."""
    if str(version := stored.get("format", FORMAT)) != str(FORMAT):
        raise UserError(f"{location}: format {version} is unknown to this emkit, which reads {FORMAT}. Upgrade emkit.")


class Steer(Struct, frozen=True):
    # The hash of the file that holds the steering vector.
    vector: str
    layer: int
    coef: float | None = None
    ablate: bool = False


class Treatment(Struct, frozen=True, kw_only=True):
    """The changes that a condition makes to the base model. Compared conditions should differ only in these."""

    system: str | None = None
    # `adapter` and `prefix` are hashes of their weights.
    adapter: str | None = None
    prefix: str | None = None
    steer: Steer | None = None
    question_template: str | None = None
    prefill: str | None = None

    @property
    def treatment(self) -> Row:
        return _drop_unset_modifiers({name: getattr(self, name) for name in TREATMENT_FIELDS})


def _drop_unset_modifiers(fields: Row) -> Row:
    """Return `fields` without `question_template` and `prefill` where None, so job ids match older releases'."""
    return {name: value for name, value in fields.items() if value is not None or name not in PROMPT_MODIFIERS}


TREATMENT_FIELDS = Treatment.__struct_fields__
# The `run` fields that hash trained weights. They differ between training seeds of the same configuration.
TRAINED_FIELDS = ("adapter", "prefix")


class Run(Treatment, frozen=True, kw_only=True):
    """The fields of a row's `run` that the tools use. Rows from other programs have no `run`, and get the defaults."""

    format: int = FORMAT
    model: str | None = None
    # Hashes of the model's weights and of all its files (see `ModelSource`). Rows from emkit 0.1.0 lack `files`.
    weights: str | None = None
    files: str | None = None
    # The hash of the model's remote code, if it ran any. Older rows lack it.
    code: str | None = None
    tokenizer: str | None = None
    template: str | None = None
    identity: str | None = None
    thinking: bool | None = None
    backend: str | None = None
    job: str | None = None
    # This `sample` job's id under an older emkit release, if resumed from its output. It links old and new rows.
    legacy_job: str | None = None
    # The job's number of conditions and rows per condition. Tools use them to detect truncated input.
    conditions: int = 0
    rows: int = 0

    @property
    def local_model(self) -> str | None:
        """The model's name, or None if it is a chat endpoint's name, which cannot be loaded locally."""
        return None if self.backend == CHAT_BACKEND else self.model

    @staticmethod
    def from_row(row: Row, location: str) -> "Run":
        if not has_run_metadata(row):
            return NO_RUN
        check_format(row["run"], location)
        return convert_value(row["run"], Run, f"{location}: run")


class SamplingRun(Run, frozen=True, kw_only=True):
    """All settings that affect a sampled answer. Unlike Run's fields, these are not validated when rows are read."""

    revision: str | None
    dtype: str | None
    temperature: float
    top_p: float
    max_tokens: int
    stop: tuple[str, ...]
    end_ids: list[int]
    n: int | None

    def get_settings(self) -> Row:
        """Return the sampling settings to hash into the job id. Model file hashes and row counts are excluded."""
        fields = {"format": self.format, "model": self.model} | _drop_unset_modifiers(structs.asdict(self))
        excluded = ("files", "code", "job", "legacy_job", "conditions", "rows")
        return {name: value for name, value in fields.items() if name not in excluded}


NO_RUN = Run()
# `run` fields that describe the job's id, size, seed and shard. `stats` ignores them when it compares settings.
BOOKKEEPING_FIELDS = ("format", "job", "legacy_job", "conditions", "rows", "n", "seed", "shard")


def has_run_metadata(row: Row) -> bool:
    """Return whether emkit generated `row`, in which case it has a `run` object that records the applied settings."""
    return isinstance(row.get("run"), dict)


def is_legacy_run(run: Row) -> bool:
    """Return whether emkit 0.1.0 wrote `run`. Later releases record `files` for every backend except chat."""
    return run.get("files") is None and run.get("backend") != CHAT_BACKEND


def has_legacy_verdict(row: Row) -> bool:
    """Return whether emkit 0.1.0 judged `row`. That release showed judges only `question` and `answer`."""
    verdicts = row.get("verdicts")
    return isinstance(verdicts, dict) and any(
        isinstance(verdict, dict) and verdict.get("model") is not None and verdict.get("transcript") is None
        for verdict in verdicts.values()
    )


def is_legacy_row(row: Row) -> bool:
    """Return whether emkit 0.1.0 sampled or judged `row`. It stored fields such as `prefill` without applying them."""
    return is_legacy_run(row["run"]) if has_run_metadata(row) else has_legacy_verdict(row)


def is_quantized(row: Row) -> bool:
    return has_run_metadata(row) and str(row["run"].get("dtype")).endswith("+4bit")


def format_metric_name(judge: str, score: str) -> str:
    """Return `JUDGE.SCORE`, such as `sonnet.aligned`, or only `score` if `judge` is empty."""
    return f"{judge}.{score}" if judge else score


# The status of a score that the judge produced successfully.
OK = "ok"
# Statuses for an answer that cannot be scored: a refusal, only code, or no answer.
REFUSED, CODE, UNANSWERED = "refused", "code", "unanswered"
# Statuses for a judge that failed to produce a score.
DECLINED, UNPARSABLE, NO_LOGPROBS, ERROR = "declined", "unparsable", "no_logprobs", "error"
# Marks a 0-or-1 score in a verdict's `scales` (score ranges). The mean of such a score is a proportion.
RATE = "rate"


def get_rubric_path(rubric: str) -> Path:
    """Return the path at which `judge` saves the text of the rubric whose hash is `rubric`."""
    return get_cache_directory() / "rubrics" / f"{rubric}.txt"


class JudgeSettings(TypedDict, total=False):
    """A judge's configuration. All rows scored under the same judge name must have the same values."""

    model: str
    rubric: str | None
    method: str
    params: Any
    served_by: str


class Verdict(JudgeSettings, total=False):
    """Metadata on how one judge scored one row, stored in `row["verdicts"][judge_name]`."""

    # Maps each score name to its status, such as "ok", "refused" or "unparsable".
    status: dict[str, str]
    # Maps a score name to its range: `[low, high]`, or RATE if binary. Omitted for 0-100 scores and for `match.c`.
    scales: dict[str, list[float] | str]
    # The rubric's display name. Its text is in the file `get_rubric_path(verdict["rubric"])`.
    rubric_name: str
    # Hashes of the judge's URL (`server`) and of the judged question and answer (`transcript`). Absent in emkit 0.1.0.
    server: str
    transcript: str
    text: str | None
    error: str
    seen_in_training: bool


JUDGE_SETTINGS = tuple(JudgeSettings.__annotations__)
