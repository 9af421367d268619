"""Stream a job's rows to stdout, or to a file that a rerun resumes."""

from collections import Counter
from collections.abc import Callable, Iterator

from emkit_sample.plan import Plan, RowSampler
from emkit_sample.settings import Execution
from emkit_shared.pipe.cli import emit_row
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice, show_progress
from emkit_shared.rows.answers import WITHHELD, Answer
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.resume import ExpectedRows, complete_file, get_row_settings


class _ExpectedAnswers(ExpectedRows):
    def __init__(self, plan: Plan, rows: range) -> None:
        super().__init__(plan.id, len(plan.conditions), len(rows))
        self._plan, self._rows = plan, rows

    def iter_keys(self) -> Iterator[tuple[str, str, int]]:
        for condition in self._plan.conditions:
            for task in self._plan.iter_tasks(self._rows):
                yield from ((condition.name, task.question.row["prompt_id"], sample) for sample in task.samples)

    def is_same_job(self, run: Row) -> bool:
        return self._plan.is_same_job(run)

    def describe_differences(self, row: Row, condition_index: int) -> str:
        sampling, condition = self._plan.sampling, self._plan.conditions[condition_index]
        question = next(self._plan.iter_tasks(self._rows)).question
        stored = get_row_settings(row) | {"seed": row.get("seed"), "tokens": "token_ids" in row}
        stored["logprobs"] = (sampling.logprobs or "set") if "soft_targets" in row else None
        current = {"code": None} | get_row_settings(self._plan.get_setting_fields(condition, question))
        current |= {"seed": sampling.seed, "tokens": sampling.tokens, "logprobs": sampling.logprobs}
        # Ignore the model's revision if the stored row has hashes of the model's files and code to compare instead.
        if all(stored.get(name) for name in ("files", "code") if current.get(name)):
            del current["revision"]
        return describe_differences(stored, current)

    def describe_unrecorded_difference(self) -> str:
        logprobs = self._plan.sampling.logprobs
        return f"different input, or a --logprobs other than {logprobs}" if logprobs else "different input"


def write_rows(job: Plan, sample_rows: RowSampler, execution: Execution) -> None:
    """Sample and write the rows of the shard `execution.shard`, skipping rows already stored in `execution.out`."""
    rows = job.get_shard_range(*execution.shard)
    total_count = len(rows) * len(job.conditions)

    def write_remaining(write_row: Callable[[Row], None], completed_count: int) -> None:
        if completed_count < total_count:
            _stream_rows(sample_rows(rows, completed_count), write_row, total_count, completed_count)

    if execution.out:
        complete_file(execution.out, _ExpectedAnswers(job, rows), execution.overwrite, write_remaining)
    else:
        write_remaining(emit_row, 0)


def _stream_rows(rows: Iterator[Row], write_row: Callable[[Row], None], total_count: int, completed_count: int) -> None:
    unanswered_count = withheld_count = 0
    row_counts, truncated_counts = Counter[str](), Counter[str]()
    with show_progress("Sampling", total_count, completed_count) as advance:
        for row in rows:
            if row["finish_reason"] in WITHHELD:
                withheld_count += 1
            else:
                unanswered_count += Answer(row["answer"], row.get("thinking"), prefill=row.get("prefill")).is_unanswered
            row_counts[row["condition"]] += 1
            truncated_counts[row["condition"]] += row["finish_reason"] == "length"
            write_row(row)
            advance(1)
    _report_truncation(row_counts, truncated_counts, is_resumed=completed_count > 0)
    if unanswered_count:
        print_notice(
            f"{unanswered_count} of {row_counts.total()} rows have thinking but no answer, so no judge will score "
            "them. Raise --max-tokens, or pass --no-thinking."
        )
    if withheld_count:
        print_notice(f"The provider withheld {withheld_count} of {row_counts.total()} answers. No judge scores them.")


def _report_truncation(row_counts: Counter[str], truncated_counts: Counter[str], is_resumed: bool) -> None:
    """Print the fraction of answers cut off at the token limit, from per-condition counts of all and truncated rows."""
    truncated_count, row_count = truncated_counts.total(), row_counts.total()
    if not truncated_count:
        return
    shares = {condition: truncated_counts[condition] / count for condition, count in row_counts.items()}
    highest = max(shares, key=shares.__getitem__)
    detail = f"; the highest share is {shares[highest]:.1%}, in {highest}" if len(shares) > 1 else ""
    print_notice(
        f"{truncated_count:,} of {row_count:,} {'new answers' if is_resumed else 'answers'} "
        f"({truncated_count / row_count:.1%}) were truncated at the token limit{detail}. "
        "For complete answers, raise --max-tokens or the row's max_tokens."
    )
