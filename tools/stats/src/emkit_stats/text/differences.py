"""Human-readable tables for `stats compare` and `stats agree`."""

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.inference.intervals import LEVEL
from emkit_stats.table.formatting import format_value
from emkit_stats.text import cells, view
from emkit_stats.text.view import View, build_answer_views, merge_notes


def build_compare_views(rows: list[Row]) -> list[View]:
    table = [
        {
            **_format_operands(row),
            "metric": row["metric"],
            "difference": cells.format_number(row["difference"], "+"),
            "95% interval": cells.format_interval(row),
            "Holm p": _format_p_value(row["p_holm"]),
            "equivalent": cells.format_boolean(row["equivalent"]),
        }
        for row in rows
    ]
    notes = merge_notes(
        (row["metric"], f"equivalent means within {row['margin']:g} either way")
        for row in rows
        if not cells.is_missing(row["margin"])
    )
    notes += merge_notes(
        (_format_pair_name(row), f"they differ in {', '.join(differences)}")
        for row in rows
        if (differences := row["confounds"] + view.describe_truncation_gap(row))
    )
    unpaired_note = "too few questions are shared to pair them, so each mean is on its own questions"
    notes += merge_notes((_format_pair_name(row), unpaired_note) for row in rows if not row["paired"])
    notes += view.describe_replication(rows) + view.describe_few_questions(rows)
    return [View(table, notes), *build_answer_views(rows)]


def _format_operands(row: Row) -> dict[str, str]:
    if "by" not in row:
        return {"condition": row["condition"], "against": row["against"]}
    conditions = " - ".join(dict.fromkeys([row["condition"], row["against"]]))
    value, baseline_value = format_value(row["value"]), format_value(row["value_against"])
    return {"condition": conditions, row["by"]: value, "against": baseline_value}


def _format_pair_name(row: Row) -> str:
    *leading_cells, against = _format_operands(row).values()
    return f"{' '.join(leading_cells)} against {against}"


def _format_p_value(p: float | None) -> str:
    if p is None or p < 0.001:
        return cells.BLANK if p is None else "<0.001"
    return cells.format_significant(p, 2) if round(p, 3) == round(1 - LEVEL, 3) else f"{p:.3f}"


def build_agree_views(rows: list[Row]) -> list[View]:
    table = [
        {
            **cells.format_keys(row, "score"),
            "score": row["score"],
            "judges": f"{row['judge_b']} - {row['judge_a']}",
            "gap": cells.format_number(row["gap"], "+"),
            "95% interval": cells.format_interval(row),
            "r": cells.format_number(row["correlation"]),
            "same label": cells.format_percent(row["label_agreement"]) if "label_agreement" in row else "",
            "kappa": cells.format_number(row["kappa"]) if "kappa" in row else "",
        }
        for row in rows
    ]
    by = view.list_by_fields(rows, "score")
    return [View(table, view.describe_few_questions(rows), by), *build_answer_views(rows)]
