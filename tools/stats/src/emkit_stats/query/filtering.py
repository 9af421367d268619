"""Evaluating `--where` on a table."""

import math
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.numbers import is_missing, parse_boolean, parse_number
from emkit_shared.pipe.validation import MissingFieldError
from emkit_shared.rows.answers import WITHHELD
from emkit_shared.rows.formats.score_columns import INVALID, parse_score
from emkit_stats.inference.types import Floats
from emkit_stats.query.expressions import DIGITS, LinearForm, Term
from emkit_stats.query.metrics import Metric, find_metric, get_scores, list_metrics
from emkit_stats.query.relabeling import get_cell_name
from emkit_stats.query.where import BoolOp, Inequality, Membership, Not, Predicate, RegexMatch, Where, make_equality
from emkit_stats.table.batches import STANDARD_FIELDS
from emkit_stats.table.formatting import format_list, format_value, matches_text
from emkit_stats.table.patterns import search_texts
from emkit_stats.table.score_columns import restore_decimals
from emkit_stats.table.store import ABSENT, STATUSES, Column, Table, combine_codes

# The third truth value, as in SQL: a comparison with a missing number is neither true nor false, even when negated.
UNKNOWN = 0.5
# Rows omit these fields where they do not apply, so `--where` may name them even if no row has them.
OPTIONAL_FIELDS = ("system", "seen_in_training", "thinking", "truncated")
# The fields, other than metrics, whose values depend on the model's answer.
OUTCOME_FIELDS = ("answer", "thinking", "truncated", "finish_reason", "stop_string", "verdicts")


def apply_filter(table: Table, where: Where) -> None:
    """Restrict `table.selected_rows` to the rows that pass `where`. Dropped rows are not reported as missing."""
    evaluator = _Evaluator(table)
    conditions, rows = table.get_column("condition"), table.selected_rows
    selected = rows[evaluator.evaluate(where.predicate) == 1]
    if not len(selected):
        raise UserError(f"No row passes --where {table.selection.filter!r}.")
    table.unfiltered, table.eligible = rows, rows[evaluator.evaluate_best_case(where.predicate) == 1]
    table.selected_rows = selected
    remaining = set(conditions.list_distinct(selected))
    emptied = format_list([name for name in conditions.list_distinct(rows) if name not in remaining])
    note = f"--where keeps {len(selected):,} of {len(rows):,} answers{f', and none of {emptied}' if emptied else ''}."
    if evaluator.reads_scores:
        note += " They were chosen by their scores, so their means and rates are not those of their conditions."
    table.notes.append(note)
    table.filtered_scores = evaluator.compared_scores
    table.partial_conditions &= remaining
    for metric in [metric for metric, statuses in table.statuses.items() if (statuses[selected] == ABSENT).all()]:
        del table.scores[metric], table.statuses[metric], table.scales[metric]


class _Evaluator:
    """Evaluates a predicate to 0, 1 or UNKNOWN for each row in `table.selected_rows`."""

    def __init__(self, table: Table) -> None:
        self.table, self.metrics = table, list_metrics(table)
        self.reads_scores = False
        self.compared_scores: set[str] = set()

    def evaluate(self, predicate: Predicate) -> Floats:
        match predicate:
            case BoolOp(operator, operands):
                return (np.minimum if operator == "and" else np.maximum).reduce(list(map(self.evaluate, operands)))
            case Not(inner):
                return 1 - self.evaluate(inner)
            case Inequality(form, strict):
                margin = self._compute_margin(form)
                return np.where(np.isnan(margin), UNKNOWN, margin > 0 if strict else margin >= 0)
            case RegexMatch(name, pattern):
                column = self._get_aliases(name)
                texts = [format_value(value) for aliases in column.values for value in aliases]
                matching = set(compress(texts, search_texts(pattern, texts, "--where")))
                return self._expand(column, [not matching.isdisjoint(map(format_value, row)) for row in column.values])
            case Membership(name, _, str(other_name)) if self._is_column_comparison(predicate):
                if self._find_metric(name) or self._find_metric(other_name):
                    difference = LinearForm(0, {Term(name, None): 1, Term(other_name, None): -1})
                    return self.evaluate(make_equality(difference))
                column = Column.map_columns(_is_equal, self._require_field(name), self._require_field(other_name))
                return self._expand(column, column.values)
            case Membership(name, values):
                metric = self._find_metric(name)
                match_value = partial(self._match_score, metric) if metric else partial(self._match_field, name)
                return np.maximum.reduce(list(map(match_value, values)))

    def evaluate_best_case(self, predicate: Predicate, is_negated: bool = False) -> Floats:
        """Evaluate `predicate`, assuming that every comparison that depends on the answer or its scores passes."""
        match predicate:
            case BoolOp(operator, operands):
                results = [self.evaluate_best_case(operand, is_negated) for operand in operands]
                return (np.minimum if operator == "and" else np.maximum).reduce(results)
            case Not(inner):
                return 1 - self.evaluate_best_case(inner, not is_negated)
            case Inequality(form, _):
                names = [term.metric for term in form.weights]
            case Membership(name, _, str(other_name)) if self._is_column_comparison(predicate):
                names = [name, other_name]
            case _:
                names = [predicate.name]
        if any(map(self._is_outcome, names)):
            return np.full(len(self.table.selected_rows), float(not is_negated))
        return self.evaluate(predicate)

    def _compute_margin(self, form: LinearForm) -> Floats:
        """Evaluate `form` for each row, setting results within rounding error of zero to exactly zero."""
        terms = [weight * self._get_numbers(term.metric) for term, weight in form.weights.items()]
        margin = np.sum(terms, 0) + form.constant
        # The tolerance is absolute, but becomes relative for magnitudes below 1, so that tiny numbers stay nonzero.
        tolerance = 0.5 * 10.0**-DIGITS * np.minimum(np.abs(terms).sum(0), 1)
        return np.where(np.abs(margin) < tolerance, 0, margin)

    def _is_column_comparison(self, predicate: Membership) -> bool:
        """Return whether `b` in `a == b` names a metric or a field, rather than being a literal value."""
        other_name = str(predicate.other_name)
        if other_name == predicate.name or parse_boolean(other_name) is not None:
            return False
        if self._find_metric(predicate.name):
            return other_name not in STATUSES and bool(self._find_metric(other_name) or self._find_field(other_name))
        values = self._require_field(predicate.name).values
        if any(matches_text(value, other_name) for value in values):
            return False
        if find_metric(other_name, self.metrics):
            return all(parse_score(value, predicate.name) is not INVALID for value in values)
        return self._find_field(other_name) is not None

    def _is_outcome(self, name: str) -> bool:
        """Return whether the metric or field `name` depends on the model's answer."""
        if self._find_metric(name) or name.partition(".")[0] in OUTCOME_FIELDS:
            return True
        if name.partition(".")[0] in STANDARD_FIELDS:
            return False
        # Treat a user-defined field as answer-dependent if it varies between the samples of one prompt.
        origins, prompts = self.table.origins, self.table.prompts
        rows = np.flatnonzero(np.array([bool(origin["run"]) for origin in origins.values])[origins.codes])
        prompt_codes = combine_codes(origins.codes, prompts.codes)
        value_codes = combine_codes(prompt_codes, self._require_field(name).codes)
        return len(np.unique(value_codes[rows])) > len(np.unique(prompt_codes[rows]))

    def _find_metric(self, name: str) -> Metric | None:
        metric = find_metric(name, self.metrics)
        self.reads_scores |= metric is not None
        return metric

    def _find_field(self, name: str) -> Column | None:
        with suppress(UserError):
            return self.table.require_column(name)
        return None

    def _require_field(self, name: str) -> Column:
        if column := self.table.get_column(name) if name in OPTIONAL_FIELDS else self._find_field(name):
            return column
        metrics = ", ".join(self.table.scores) or "none"
        hint = " (a minus sign needs spaces around it)" if "-" in name else ""
        problem = f"--where: no row has a field or a metric {name!r}{hint}. The scores are: {metrics}."
        raise MissingFieldError(problem, name)

    def _get_aliases(self, name: str) -> Column:
        """Return each row's accepted values for field `name`. Condition `k16-seed7` has `k16` as an alias."""
        if name == "condition":
            conditions = self.table.get_column(name).values
            return self.table.origins.map(
                lambda origin: [origin[name], *([] if get_cell_name(origin) in conditions else [get_cell_name(origin)])]
            )
        if name in self.metrics and not self._find_field(name):
            raise UserError(f"--where: {name} is a score, and ~ matches text. Compare it with ==, < or >.")
        column = self._require_field(name)
        return Column(column.codes, [[] if value is None else [value] for value in column.values])

    def _expand(self, column: Column, by_value: list[Any]) -> Floats:
        return np.array(by_value, float)[column.codes[self.table.selected_rows]]

    def _get_numbers(self, name: str) -> Floats:
        if metric := self._find_metric(name):
            self.compared_scores.add(metric.measured_score)
            return restore_decimals(get_scores(self.table, self.table.selected_rows, metric).values)
        column = self._require_field(name)
        scores = [parse_score(value, name) for value in column.values]
        # Reject non-numeric values, except in `answer`, where a non-numeric reply counts as a missing number.
        if INVALID in scores and name != "answer":
            row = np.argmax(column.codes == scores.index(INVALID))
            raise UserError(
                f"{self.table.get_location(row)}: {name} is {format_value(column.get(row))[:40]!r}, "
                "and < and > in --where need numbers. Compare it with == or ~."
            )
        numbers = [score if isinstance(score, float | bool) else math.nan for score in scores]
        return restore_decimals(self._expand(column, numbers))

    def _match_score(self, metric: Metric, expected: str | None) -> Floats:
        scores = get_scores(self.table, self.table.selected_rows, metric)
        if expected is None:
            return np.isnan(scores.values).astype(float)
        if expected in STATUSES:
            return (scores.statuses == STATUSES.index(expected)).astype(float)
        number = parse_number(expected) if parse_boolean(expected) is None else parse_boolean(expected)
        if number is None:
            raise UserError(
                f"--where: {metric.name} can be compared with a number, a metric, null or one of "
                f"{', '.join(STATUSES)}; not {expected!r}."
            )
        return self.evaluate(make_equality(LinearForm(-number, {Term(metric.name, None): 1})))

    def _match_field(self, name: str, expected: str | None) -> Floats:
        column = self._get_aliases(name)
        if expected is None:
            return self._expand(column, [all(map(is_missing, aliases)) for aliases in column.values])
        # Identifiers are compared as text, so that the ids 1.1 and 1.10 differ.
        is_identifier = name in ("condition", "panel", "family") or name.endswith("_id")
        matches = [
            any(format_value(value) == expected if is_identifier else matches_text(value, expected) for value in row)
            for row in column.values
        ]
        if not is_identifier and isinstance(number := parse_number(expected), float):
            numbers = np.array([parse_number(aliases[0]) if aliases else None for aliases in column.values], float)
            matches = (np.array(matches) | (restore_decimals(numbers) == number)).tolist()
        if not any(matches) and not _is_reserved_value(name, expected):
            present = format_list(list(dict.fromkeys(aliases[-1] for aliases in column.values if aliases)))
            raise UserError(
                f"--where: no row has {name} {expected!r}{f'; the input has {present}' if present else ''}. "
                "Correct or remove that value, or match it with ~ or !~ if it may be absent."
            )
        return self._expand(column, matches)


def _is_reserved_value(name: str, value: str) -> bool:
    """Return whether `--where` accepts `value` for the field `name` even if no row has that value."""
    if name == "finish_reason":
        return value in ("stop", "length", *WITHHELD)
    return not value or parse_boolean(value) is not None or (name.startswith("verdicts.") and value in STATUSES)


def _is_equal(left: Any, right: Any) -> bool:
    return left is not None and right is not None and matches_text(left, format_value(right))
