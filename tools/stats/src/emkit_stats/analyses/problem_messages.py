"""The English message for each failed precondition of a gate."""

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.gate.preconditions import MAX_LOST_SHARE
from emkit_stats.gate.problems import Problem, ProblemCode
from emkit_stats.query.metrics import WHEN_COHERENT, make_unknown_metric_error
from emkit_stats.table.formatting import format_value
from emkit_stats.table.settings import describe_settings


def build_problem_rows(problems: list[Problem]) -> list[Row]:
    """Return `problems` as dicts with messages, without duplicates, for the `problems` field of a verdict row."""
    keys = ("code", "message", "condition", "metric", "judge", "setting")
    records = (
        (problem.code, describe_problem(problem), problem.condition, problem.metric, problem.judge, problem.setting)
        for problem in problems
    )
    return [dict(zip(keys, record, strict=True)) for record in dict.fromkeys(records)]


def describe_problem(problem: Problem) -> str:
    name, metric, judge, setting = problem.condition, problem.metric, problem.judge, problem.setting
    groups, count, total = problem.groups, problem.count, problem.total
    group_names = [group.name for group in groups]
    conflicts = ", ".join(describe_settings(problem.conflicts))
    match problem.code:
        case ProblemCode.MISSING_CONDITION:
            return f"no condition is named {name}{' (a minus sign needs spaces around it)' if '-' in str(name) else ''}"
        case ProblemCode.MISSING_METRIC:
            return str(make_unknown_metric_error(groups[0].table, str(metric))).removesuffix(".")
        case ProblemCode.INCOMPLETE:
            return f"the input is incomplete: {groups[0].incomplete_reason}"
        case ProblemCode.NO_SCORES:
            return f"{name} has no {metric} score"
        case ProblemCode.LOST_SCORES:
            return f"{name} lost {count} of its {total} {metric} scores, over {MAX_LOST_SHARE:.0%}"
        case ProblemCode.REFUSALS:
            return f"{name} refused or wrote code in {count} of its {total} answers"
        case ProblemCode.FILTERED_OUT if metric:
            cause = f"--where compares {problem.expression} and drops {count} of the {metric} scores of {name}"
            return f"{cause}, which the gate tests; remove that comparison from --where"
        case ProblemCode.FILTERED_OUT:
            cause = f"--where drops {count} of the {total} answers of {name} for their content or scores"
            return f"{cause}; remove that test, or use a conditional metric such as aligned{WHEN_COHERENT}"
        case ProblemCode.FEW_SHARED_QUESTIONS:
            names = " and ".join(dict.fromkeys(group_names))
            return f"{names} have scores for only {count} of {total} questions in common"
        case ProblemCode.JUDGE_NOT_PINNED:
            [(expected, actual)] = problem.conflicts.values()
            recorded = format_value(actual or "none recorded")
            return f"the spec pins the {setting} of {judge} to {expected}, but {name} has {recorded}"
        case ProblemCode.JUDGES_DIFFER:
            return f"the conditions differ in {conflicts}; judge them alike, or pass --allow-mixed"
        case ProblemCode.SHARED_ROWS:
            return f"{' and '.join(group_names)} share their rows; pass --separate-seeds"
        case ProblemCode.THRESHOLD_OUT_OF_RANGE:
            low, high, _ = problem.scale
            outcome = "fail" if problem.passes else "meet"
            return f"no scores from {low:g} to {high:g} could {outcome} {problem.expression}"
        case ProblemCode.CONFOUND if conflicts:
            cause = f"{' and '.join(group_names)} differ in {conflicts}"
            return f"{cause}; use one value, or pass --allow-confound {setting}"
        case ProblemCode.CONFOUND:
            subject = name if judge is None else f"the judge {judge}"
            cause = f"{subject} was trained on {count} of the {total} evaluation questions"
            return f"{cause}; evaluate on others, or pass --allow-confound {setting}"
        case ProblemCode.BASE_PASSES:
            outcome = "passes this gate too" if problem.passes else "may fail only by chance"
            return f"{name} {outcome}, so a pass shows nothing; if that is meant, pass --allow-base-pass"
