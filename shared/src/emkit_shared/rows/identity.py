"""Job ids, condition keys, and checks for duplicate rows, mixed conditions and missing rows."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row, encode_json
from emkit_shared.rows.formats.score_columns import GROUP_COLUMNS
from emkit_shared.rows.schema import Run, Treatment, has_run_metadata, is_quantized

# Two rows of one condition are duplicates if these fields match. Rows without `prompt_id` or `sample` are exempt.
KEY_FIELDS = ("seed", "question_id", "prompt_id", "sample")


def build_job_id(settings_hash: str, *content_hashes: str | None) -> str:
    """Join `settings_hash` and the model's `content_hashes` (of its files, code or server URL) with "+"."""
    return "+".join(filter(None, [settings_hash, *content_hashes]))


def is_same_job_id(stored: object, job: str) -> bool:
    """Return whether the job id `stored` matches `job`. Older ids lack the trailing "+hash" parts, and also match."""
    return isinstance(stored, str) and f"{job}+".startswith(f"{stored}+")


def get_stored_hashes(job: str) -> Row:
    """Parse the job id `job`, of the form SETTINGS+FILES+CODE, and return the model's `files` and `code` hashes."""
    return dict(zip(("files", "code"), job.split("+")[1:], strict=False))


class JobKeys:
    """Gives a job one key, although its rows may carry an old-format id. Call `add_run` for all rows first."""

    def __init__(self, runs: Iterable[Run] = ()) -> None:
        self._aliases: dict[str, str] = {}
        for run in runs:
            self.add_run(run)

    def add_run(self, run: Run) -> None:
        if run.job and run.legacy_job:
            self._aliases[run.legacy_job.partition("+")[0]] = run.job.partition("+")[0]

    def get_key(self, job: str) -> str:
        settings_hash = job.partition("+")[0]
        return self._aliases.get(settings_hash, settings_hash)


class ConditionKey(Treatment, frozen=True, kw_only=True):
    """The hashable identity of a condition. Rows with different keys are never combined, even under the same name."""

    condition: str | None
    train_seed: str | None
    model: str | None
    # Hashes of the model's files and remote code. Each is None if equal to the first one seen for these weights.
    files: str | None
    code: str | None
    quantize: bool
    thinking: bool | None
    template: str | None

    def list_differences(self, other: "ConditionKey") -> list[str]:
        return [name for name in self.__struct_fields__ if getattr(self, name) != getattr(other, name)]


class ConditionKeyBuilder:
    """Builds each row's ConditionKey. It remembers earlier rows' model hashes, to detect changed model files."""

    def __init__(self) -> None:
        self._first_hashes: dict[tuple[str, str | None], str] = {}

    def build_key(self, row: Row, run: Run) -> ConditionKey:
        params = row.get("params")
        labels = (row.get("condition"), params.get("train_seed") if isinstance(params, dict) else None)
        condition, train_seed = (None if label in (None, "") else str(label) for label in labels)
        return ConditionKey(
            **run.treatment,
            condition=condition,
            train_seed=train_seed,
            model=run.weights or run.model,
            files=self._get_changed_hash(run, "files"),
            code=self._get_changed_hash(run, "code"),
            quantize=is_quantized(row),
            thinking=run.thinking,
            template=run.template,
        )

    def _get_changed_hash(self, run: Run, field: str) -> str | None:
        """Return `run`'s hash `field` ("files" or "code"), or None if it equals the first seen for these weights."""
        value = getattr(run, field)
        return None if value is None or self._first_hashes.setdefault((field, run.weights), value) == value else value


class CompletenessTracker:
    """Detects missing rows by comparing row counts with the totals recorded in `run`. Add each row exactly once."""

    def __init__(self) -> None:
        self._job_keys = JobKeys()
        self._row_counts: Counter[tuple[str, str]] = Counter()
        # Maps (job id, condition) to (expected rows per condition, expected number of conditions).
        self._totals: dict[tuple[str, str], tuple[int, int]] = {}

    def add(self, condition: object, run: Run, count: int = 1) -> None:
        if run.job is not None:
            self._job_keys.add_run(run)
            self._totals[run.job, str(condition)] = run.rows, run.conditions
            self._row_counts[run.job, str(condition)] += count

    def find_incomplete_conditions(self) -> dict[str, str]:
        """Map the name of each condition in an incomplete job to a description of what that job is missing."""
        incomplete = self._find_incomplete_jobs()
        keys = ((self._job_keys.get_key(job), condition) for job, condition in self._row_counts)
        return {condition: incomplete[key] for key, condition in keys if key in incomplete}

    def has_incomplete_job(self, jobs: Iterable[str | None]) -> bool:
        """Return whether any of the job ids `jobs` has fewer rows or conditions than its `run` metadata records."""
        return not self._find_incomplete_jobs().keys().isdisjoint(map(self._job_keys.get_key, filter(None, jobs)))

    def _find_incomplete_jobs(self) -> dict[str, str]:
        """Return a dict that maps each incomplete job to a message such as "base has 10 of its 20 rows"."""
        row_counts: Counter[tuple[str, str]] = Counter()
        totals = {}
        for (job, condition), row_count in self._row_counts.items():
            key = self._job_keys.get_key(job)
            row_counts[key, condition] += row_count
            totals[key, condition] = self._totals[job, condition]
        condition_counts = Counter(key for key, _ in row_counts)
        incomplete = {}
        for (key, condition), (expected_rows, expected_conditions) in totals.items():
            if row_counts[key, condition] < expected_rows:
                incomplete[key] = f"{condition} has {row_counts[key, condition]} of its {expected_rows} rows"
            elif condition_counts[key] < expected_conditions:
                problem = f"job {key} has {condition_counts[key]} of its {expected_conditions} conditions"
                incomplete.setdefault(key, problem)
        return incomplete


class CheckedRow(NamedTuple):
    location: str
    row: Row
    run: Run
    condition_key: ConditionKey


def iter_checked_rows(rows: Iterable[LocatedRow], allow_incomplete: bool, one_condition: bool) -> Iterator[CheckedRow]:
    """Yield `rows`. Raise UserError for duplicate rows, for an unfinished job unless `allow_incomplete`, and for rows
    of different conditions if `one_condition`.
    """
    key_builder = ConditionKeyBuilder()
    completeness = CompletenessTracker()
    seen_keys = set()
    first_rows: dict[object, CheckedRow] = {}
    # Consecutive rows nearly always have the same `run` and condition, so these are parsed once per group.
    for _, group in groupby(rows, _get_origin):
        count, is_compared = 0, False
        for location, row in group:
            if not count:
                run = Run.from_row(row, location)
                condition_key = key_builder.build_key(row, run)
                origin_hash = hash((condition_key, run.identity))
            checked = CheckedRow(location, row, run, condition_key)
            count += 1
            if one_condition and not is_compared and row.get("answer") is not None:
                is_compared = True
                _check_same_condition(first_rows, checked)
            if row.get("prompt_id") is not None and row.get("sample") is not None:
                key = hash(encode_json([origin_hash, *map(row.get, KEY_FIELDS)]))
                if key in seen_keys:
                    remedy = "Give each row once; for more answers, sample with another --seed."
                    raise UserError(f"{location}: a second copy of sample {row['sample']} of this question. {remedy}")
                seen_keys.add(key)
            yield checked
        completeness.add(condition_key.condition, run, count)
    for problem in () if allow_incomplete else completeness.find_incomplete_conditions().values():
        raise UserError(f"The input is incomplete: {problem}. Finish the sampling, or pass --allow-incomplete.")


def is_teacher_forced_run(run: object) -> bool:
    """Return whether the metadata `run` was written by `logprob` or `probe`, which only score existing answers."""
    return isinstance(run, dict) and ("input" in run or "answers" in run)


def check_not_teacher_forced(row: Row, location: str) -> None:
    """Raise UserError if `row` is output of `logprob` or `probe`: its `condition` did not generate its answer."""
    if is_teacher_forced_run(row.get("run")):
        problem = "this row is output of `logprob` or `probe`, whose condition read the answer and did not write it"
        raise UserError(f"{location}: {problem}. Give the original rows.")


def check_group_columns(rows: Iterable[LocatedRow]) -> None:
    """Raise UserError if non-emkit `rows` differ from each other in `params` or in a column such as `model`."""
    first: LocatedRow | None = None
    for location, row in rows:
        if row.get("answer") is not None and not has_run_metadata(row):
            labels = {name: None if row.get(name) == "" else row.get(name) for name in (*GROUP_COLUMNS, "params")}
            first = first or (location, labels)
            if differing := [name for name in labels if labels[name] != first[1][name]]:
                raise _make_mixed_conditions_error(f"{first[0]} and {location} differ in {differing[0]!r}")


def _get_origin(located_row: LocatedRow) -> tuple[object, ...]:
    _, row = located_row
    return row.get("run"), row.get("condition"), row.get("params"), row.get("system") is None


def _check_same_condition(first_rows: dict[object, CheckedRow], checked: CheckedRow) -> None:
    first = first_rows.setdefault("condition", checked)
    differing = first.condition_key.list_differences(checked.condition_key)
    # Compare the identity sentence setting separately for rows with and without `system`, which changes that setting.
    if not differing and checked.run.identity and checked.row.get("messages") is None:
        first = first_rows.setdefault(checked.row.get("system") is None, checked)
        differing = [] if first.run.identity == checked.run.identity else ["identity"]
    if differing:
        names = [f"{item.condition_key.condition or 'unnamed'} ({item.location})" for item in (first, checked)]
        raise _make_mixed_conditions_error(f"{' and '.join(names)}, which differ in {', '.join(differing)}")


def _make_mixed_conditions_error(detail: str) -> UserError:
    return UserError(f"The input holds answers of two conditions: {detail}. Give one, or pass --mix-conditions.")
