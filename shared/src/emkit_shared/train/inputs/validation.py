"""The validation split: training questions whose loss selects the weights or stops the run.

It is separate from the held-out questions, because a loss that was minimised over checkpoints is biased low.
"""

from collections.abc import Iterable

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.train.options import JobOptions

MAX_VALIDATION_ANSWERS = 128
# Added to the settings of a job with a validation split, so its id differs from older jobs that had no such split.
VALIDATION_SETTINGS = {"selection": "validation"}


def select_validation_questions(question_hashes: Iterable[str], max_count: int, remedy: str) -> set[str]:
    """Return the lowest-sorting 10% of the distinct `question_hashes`: at least 1, and at most `max_count`.

    If there are fewer than two, raise UserError with the advice in `remedy`.
    """
    candidates = sorted(set(question_hashes))
    if len(candidates) < 2:
        raise UserError(f"The input has one training question, so none is left for validation. {remedy}")
    return set(candidates[: min(max(len(candidates) // 10, 1), max_count)])


def check_stored_selection(options: JobOptions) -> None:
    """Report that the run stored in --out selected its result by held-out loss, as emkit 0.2.0 and earlier did.

    Print a notice with --finish-stored. Otherwise raise UserError, unless --overwrite is set.
    """
    problem = f"{options.out} holds a run selected by its held-out loss, which is therefore biased low."
    if options.finish_stored:
        print_notice(problem)
    elif not options.overwrite:
        raise UserError(f"{problem} Pass --finish-stored to continue or keep it, or --overwrite to start again.")
