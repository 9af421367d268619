"""`probe shift`: run every condition on the same answers, and compare its hidden states with the base's."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from emkit_probe.options import ShiftOptions
from emkit_probe.projections import JUDGE, ProjectionJob
from emkit_probe.shift_statistics import ShiftStatistics
from emkit_probe.states.answers import load_reader
from emkit_shared.forward.teacher_forcing.conditions import load_scoring_conditions, select_reference_condition
from emkit_shared.forward.teacher_forcing.rows import InputRows
from emkit_shared.forward.teacher_forcing.runs import describe_job
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import STDIN
from emkit_shared.pipe.files.jsonl import Row, make_row_writer
from emkit_shared.pipe.files.storage import open_for_writing, write_atomically
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import read_condition_records
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.identity import is_same_job_id
from emkit_shared.rows.reader import read_stored_rows


def measure_shifts(options: ShiftOptions) -> Iterator[Row]:
    """Yield rows of statistics on the difference between each condition's hidden states and the base's.

    If `options.scores` is a path, also write per-answer projections there. If it is "-", yield only those projections.
    """
    records = read_condition_records(options.conditions)
    rows = InputRows(options)
    if options.scores:
        rows.check_no_writer_field()
    # Ignore the --identity setting that the answers were sampled with. Only the compared conditions set the prompts.
    source, all_conditions = load_scoring_conditions(records, options, rows, inherit_identity=False)
    base = select_reference_condition(all_conditions, options.against)
    conditions = [condition for condition in all_conditions if condition is not base]
    job = ProjectionJob(rows, source, [base, *conditions], options)
    if not job.answers.nonempty_count:
        raise UserError("Every answer is empty, so there is no text to read.")
    base_identity = job.settings[base.name]["identity"]
    if differing := [name for name, settings in job.settings.items() if settings["identity"] != base_identity]:
        print_notice(
            f"The identity sentence is {base_identity} for {base.name} and not for {', '.join(differing)}, "
            "so that change is part of their shifts. --identity sets it for all."
        )

    run = job.common_settings | {"against": hash_json(job.settings[base.name])}
    job_settings = [run, job.settings, job.vector_fields, job.layers, *job.answers.revisions]
    run |= describe_job(source, job_settings, conditions=len(conditions), rows=len(rows))
    scores_only = options.scores == STDIN
    scores_path = None if scores_only else options.scores
    if scores_path and not options.overwrite:
        _check_scores_file(scores_path, run | job.settings[conditions[0].name] | job.vector_fields)

    def add_run(row: Row) -> Row:
        return row | job.vector_fields | {"run": run | job.settings.get(row.get("condition", ""), {})}

    with ExitStack() as stack:
        write_row = None
        if scores_path:
            temporary_path = stack.enter_context(write_atomically(scores_path))
            write_row = make_row_writer(stack.enter_context(open_for_writing(temporary_path, "w")))
        reader = load_reader(source, job.summaries, options.compiled)
        base_states = job.accumulate_states(reader, base)
        statistics = ShiftStatistics(job, base_states, base.name, options.components)
        for condition in conditions:
            shift = job.accumulate_states(reader, condition)
            shift.subtract(base_states)
            score_rows = job.iter_score_rows(condition, shift, run, job.vector_fields)
            yield from score_rows if scores_only else map(add_run, statistics.add_condition(condition.name, shift))
            if write_row:
                for row in score_rows:
                    write_row(row)
    if not scores_only:
        yield from map(add_run, statistics.compare_conditions())


def _check_scores_file(path: Path, settings: Row) -> None:
    """Raise UserError if the --scores file `path` has content that a run with these `settings` did not write."""
    if not path.exists() or not path.stat().st_size:
        return
    remedy = "Name another file for --scores, or pass --overwrite."
    try:
        _, row = next(read_stored_rows([path]))
        stored = row["run"] | row["verdicts"][JUDGE]["params"]
    except (UserError, LookupError, TypeError) as error:
        raise UserError(f"{path} does not hold projections from `probe shift`. {remedy}") from error
    if not is_same_job_id(stored.get("job"), settings["job"]):
        current = {name: value for name, value in settings.items() if name not in ("job", "rows", "against")}
        differences = describe_differences(stored, current) or "different conditions, --against or --layers"
        raise UserError(f"{path} was made with other settings or input: {differences}. {remedy}")
