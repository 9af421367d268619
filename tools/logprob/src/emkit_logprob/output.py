"""Run a scoring job, and yield its rows or write them to a resumable --out file."""

from collections.abc import Iterator

from emkit_logprob.job import ScoringJob
from emkit_logprob.options import ScoringOptions
from emkit_logprob.rows import ScoringRows
from emkit_logprob.scores import JUDGE
from emkit_shared.forward.teacher_forcing.conditions import load_scoring_conditions
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.conditions import LocatedRecord
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.questions import Question
from emkit_shared.rows.resume import ExpectedRows, RowWriter, complete_file, get_row_settings


def score_rows(records: list[LocatedRecord], options: ScoringOptions) -> Iterator[Row]:
    """Score each input row under each condition in `records`. Yield the rows, or write them to `options.out` if set."""
    rows = ScoringRows(options)
    source, conditions = load_scoring_conditions(records, options, rows, compare_weights=not options.dry_run)
    job = ScoringJob(source, conditions, rows, options)

    def write_missing_rows(write_row: RowWriter, stored_count: int) -> None:
        for row in job.iter_scored_rows(stored_count):
            write_row(row)

    if options.dry_run:
        yield from job.iter_prompt_rows()
    elif options.out:
        complete_file(options.out, _ExpectedScores(job), options.overwrite, write_missing_rows)
    else:
        yield from job.iter_scored_rows()


class _ExpectedScores(ExpectedRows):
    def __init__(self, job: ScoringJob) -> None:
        super().__init__(job.job_fields["job"], len(job.conditions), len(job.rows))
        self._job = job

    def iter_keys(self) -> Iterator[tuple[str, str, int]]:
        for condition in self._job.conditions:
            for index, (location, row) in enumerate(self._job.rows):
                yield condition.name, row.get("prompt_id") or Question.from_row(row, location).prompt_id, index

    def describe_differences(self, row: Row, condition_index: int) -> str:
        job, condition = self._job, self._job.conditions[condition_index]
        tokens = job.get_tokenized_rows(condition)[0]
        identity = job.make_renderer(condition).render(tokens.answer or tokens.choices[0]).prompt.identity
        run = {"code": None} | job.build_run(condition) | {"identity": identity}
        labels = {"condition": condition.name, "cell": condition.cell, "params": condition.params}
        stored = get_row_settings(row) | {"against": None}
        stored |= (row.get("verdicts") or {}).get(JUDGE, {}).get("params", {})
        current = get_row_settings(labels | {"run": run}) | {"against": None} | job.verdict_params
        return describe_differences(stored, current)
