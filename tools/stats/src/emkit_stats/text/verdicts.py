"""Human-readable tables for `stats loo` and `stats gate`."""

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.gate.problems import ProblemCode
from emkit_stats.inference.intervals import FEW_CLUSTERS
from emkit_stats.table.formatting import format_list
from emkit_stats.text.cells import format_boolean, format_interval, format_label, format_number
from emkit_stats.text.view import View, build_answer_views, describe_replication, describe_truncation_gap, merge_notes


def build_leave_one_out_views(rows: list[Row]) -> list[View]:
    table = [
        {
            "condition": row["condition"],
            "metric": row["metric"],
            **{name: format_number(row[name]) for name in ("mean", "min", "max")},
            f"most influential {row['by']}": format_label(row["most_influential"]),
            "verdict": row.get("verdict", ""),
        }
        for row in rows
    ]
    notes = merge_notes(
        (row["condition"], f"the verdict flips without {format_list(row['flipped_by'])}")
        for row in rows
        if row.get("flipped_by")
    )
    notes += merge_notes(
        (row["metric"], f"the order of conditions {'survives' if is_stable else 'changes when a judge is left out'}")
        for row in rows
        if (is_stable := row.get("order_survives")) is not None
    )
    return [View(table, notes, [f"most influential {row['by']}" for row in rows[:1]]), *build_answer_views(rows)]


def build_gate_views(rows: list[Row]) -> list[View]:
    verdicts = list(map(_format_verdict, rows))
    notes = [f"({index}) {criterion['criterion']}" for index, criterion in enumerate(rows[0]["criteria"], 1)]
    notes.append("The figures are margins: a criterion fails below zero.")
    notes += merge_notes((row["condition"], note) for row in rows for note in list_verdict_notes(row))
    notes += list_scope_notes(rows)
    historical = " (historical: its thresholds belong to another study's judges)" if rows[0]["historical"] else ""
    notes.append(f"Gate {rows[0]['spec'] or 'from the command line'}{historical}, sha256 {rows[0]['spec_hash'][:16]}.")
    return [View(verdicts, notes), *build_answer_views(rows)]


def _format_verdict(row: Row) -> dict[str, str]:
    criteria = row["criteria"]
    return {
        "condition": row["condition"],
        "seeds": str(row["n_seeds"]) if row["n_seeds"] > 1 else "",
        "verdict": row["verdict"],
        "robust": "" if row["verdict"] == "reference" else format_boolean(row["robust"]),
        **{f"({index})": format_number(criterion["margin"], "+") for index, criterion in enumerate(criteria, 1)},
        "95% interval": format_interval(criteria[0], row["few_questions"]) if len(criteria) == 1 else "",
    }


def list_scope_notes(rows: list[Row]) -> list[str]:
    """Return warnings for passes that were not checked against the base, and for verdicts from one training seed."""
    note = "No condition named base has these scores, so nothing shows that the base would fail this gate."
    is_unchecked = any(row["verdict"] == "pass" and row["base_fails"] is None for row in rows)
    return [note] * is_unchecked + describe_replication(row for row in rows if row["verdict"] in ("pass", "fail"))


def list_verdict_notes(row: Row) -> list[str]:
    """Return the problems, failed robustness checks and confounds of the verdict `row`, as sentence fragments."""
    notes, checks = _describe_problems(row["problems"], row["condition"]), row["holds_across"] or {}
    if checks.get("interval") is False:
        notes.append("the 95% interval does not settle the verdict")
    notes += [f"the verdict flips without {by} {format_list(units)}" for by, units in row["flipped_by"].items()]
    if checks.get("missing_scores") is False:
        notes.append("the missing scores could change the verdict")
    if row["few_questions"] and row["verdict"] != "reference":
        notes.append(f"fewer than {FEW_CLUSTERS} questions or clusters, so intervals may cover less often than 95%")
    # Do not repeat the confounds as notes if the row's `problems` already reports one.
    is_confounded = any(problem["code"] == ProblemCode.CONFOUND for problem in row["problems"])
    if differences := ([] if is_confounded else row["confounds"]) + describe_truncation_gap(row):
        notes.append(f"set against conditions that differ in {', '.join(differences)}")
    return notes if is_confounded else notes + row["overlaps"]


def _describe_problems(problems: list[Row], condition: str) -> list[str]:
    """Return the messages of `problems`, merging those about metrics that `condition` has no score for into one."""
    unscored_key = ProblemCode.NO_SCORES, condition
    unscored = [problem for problem in problems if (problem["code"], problem["condition"]) == unscored_key]
    merged = [f"it has no score for {', '.join(problem['metric'] for problem in unscored)}"] if unscored else []
    return merged + [problem["message"] for problem in problems if problem not in unscored]
