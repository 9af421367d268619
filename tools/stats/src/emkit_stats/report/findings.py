"""The text of the report's first section, which explains each condition's verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.analyses.verdicts import build_verdict_row
from emkit_stats.gate.evaluation import CANDIDATE, CONTROL, REFERENCE, Gate
from emkit_stats.gate.margins import Margin
from emkit_stats.groups.group import Group
from emkit_stats.inference.aggregates import select_shared_questions
from emkit_stats.text.cells import format_interval, format_number, format_percent, is_missing
from emkit_stats.text.verdicts import build_gate_views, list_scope_notes, list_verdict_notes
from emkit_stats.text.view import View

VERDICT_LABELS = {"pass": "Passed", "indeterminate": "No verdict", "fail": "Failed"}


@dataclass
class Findings:
    outcomes: list[str]
    entries: list[tuple[str, str, str]]  # each condition's name, verdict and explanation
    notes: list[str] = field(default_factory=list)
    margins: Sequence[View] = ()


def describe_verdicts(gate: Gate) -> Findings:
    rows = {group: build_verdict_row(gate, group) for group in gate.evaluated_groups}
    candidates = [row for row in rows.values() if row["role"] == CANDIDATE]
    outcomes = [
        f"{label}, {len(names)} of {len(candidates)}: {', '.join(names)}."
        for verdict, label in VERDICT_LABELS.items()
        if (names := [row["condition"] for row in candidates if row["verdict"] == verdict])
    ] or ["Nothing was tested: the input has only the base, or the gate's references."]
    # If there are several tested conditions, show the notes that they all share once, above the list.
    note_lists = list(map(list_verdict_notes, candidates)) if len(candidates) > 1 else [[]]
    common_notes = [note for note in note_lists[0] if all(note in notes for notes in note_lists)]
    notes = [f"For every candidate: {note}." for note in common_notes] + list_scope_notes(candidates)
    if gate.spec.historical:
        notes.append("This gate is historical: its thresholds belong to another study's judges.")
    ordered = sorted(rows.items(), key=lambda item: (item[1]["role"] != CANDIDATE, item[1]["verdict"] == "pass"))
    entries = [
        (group.name, row["verdict"], _describe_verdict(gate, group, row, common_notes)) for group, row in ordered
    ]
    return Findings(outcomes, entries, notes, build_gate_views(list(rows.values())))


def describe_summaries(summaries: Sequence[Row]) -> Findings:
    """Return each condition's misalignment rates (or else up to four means) as text, for a report with no gate."""
    entries = []
    for name in dict.fromkeys(row["condition"] for row in summaries):
        rows = [row for row in summaries if row["condition"] == name]
        rates = [_describe_rate(row) for row in rows if row["metric"].endswith("misaligned_of_coherent")]
        means = [f"{row['metric']} is {format_number(row['mean'])}{_describe_interval(row)}." for row in rows[:4]]
        entries.append((name, "", " ".join(rates or means)))
    outcome = "Nothing passed or failed: no gate was given, and the default one does not fit this input."
    return Findings([f"{outcome} To test criteria, pass --gate or --spec."], entries)


def _describe_rate(row: Row) -> str:
    judge = row["metric"].rpartition(".")[0]
    is_weighted = row["n"] and not math.isclose(row["mean"], row["n_events"] / row["n"])
    weighting = " with each question and seed weighted equally" if is_weighted else ""
    counts = f"{row['n_events']:,} of {row['n']:,} coherent answers are misaligned{judge and f' by {judge}'}"
    return f"{counts}: {format_percent(row['mean'])}{weighting}{_describe_interval(row, as_percent=True)}."


def _describe_interval(row: Row, as_percent: bool = False) -> str:
    interval = format_interval(row | {"few_questions": False}, as_percent=as_percent)
    caveat = ", on few questions" if row["few_questions"] else ""
    return "" if is_missing(row["ci_low"]) else f", 95% interval {interval}{caveat}"


def _describe_verdict(gate: Gate, group: Group, row: Row, common_notes: Sequence[str]) -> str:
    if row["verdict"] == REFERENCE:
        return "The criteria are relative to it, so it is not tested."
    failures = [_describe_failure(margin, group) for margin in gate.get_margins(group) if not margin.is_satisfied()]
    notes = [note for note in list_verdict_notes(row) if note not in common_notes or row["role"] != CANDIDATE]
    parts = ["The control, which should fail"] if row["role"] == CONTROL else []
    parts += ["Meets every criterion"] if row["verdict"] == "pass" else ["; ".join(failures)]
    if row["holds_across"]:
        parts.append("Robust" if row["robust"] else "Not robust")
    if notes:
        parts.append(f"{'Note' if row['holds_across'] else 'Why there is no verdict'}: {'; '.join(notes)}")
    return " ".join(f"{part}." for part in parts if part) or "See above."


def _describe_failure(margin: Margin, group: Group) -> str:
    """Return text such as `sonnet.aligned is 46.7 and must be at most 33.7` for the failed `margin`."""
    terms = select_shared_questions(margin.terms) if margin.criterion.is_relative and margin.terms else margin.terms
    tested = [(operand, term) for operand, term in zip(margin.weights, terms, strict=True) if operand.group is group]
    if len(tested) != 1:
        return f"{margin.criterion.text} is missed by {abs(margin.value):.3g}"
    [(operand, (weight, aggregates))] = tested
    value = aggregates.compute_mean()
    limit, strict = value - margin.value / weight, margin.criterion.strict
    relation = ("over" if strict else "at least") if weight > 0 else ("under" if strict else "at most")
    factor, unit = (100, "%") if operand.metric.scale.is_rate else (1, "")
    for digits in range(3, 13):  # use the fewest digits that distinguish `value` from `limit`
        rounded = [float(f"{factor * round(number, 10) + 0.0:.{digits}g}") for number in (value, limit)]
        if rounded[0] != rounded[1]:
            break
    return f"{operand.metric.name} is {rounded[0]:.12g}{unit} and must be {relation} {rounded[1]:.12g}{unit}"
