"""Dispatch of a `stats plot` request to its drawing function, and the choice of default metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from emkit_shared.pipe.errors import UserError
from emkit_stats.figures.alpha_c import plot_alpha_against_c
from emkit_stats.figures.answers import plot_answers
from emkit_stats.figures.axis import MetricAxis, compute_passing_range
from emkit_stats.figures.fields import K_FIELD, LR_FIELD
from emkit_stats.figures.heatmap import plot_heat_map
from emkit_stats.figures.line import plot_lines
from emkit_stats.figures.means import plot_means
from emkit_stats.figures.questions import plot_questions
from emkit_stats.gate.evaluation import Gate
from emkit_stats.groups.group import Group
from emkit_stats.query.metrics import Metric, list_metrics, select_metrics
from emkit_stats.table.store import OK

MAX_PANELS = 4
MAX_MEANS = 40


@dataclass
class FigureRequest:
    """The figure kind and options passed to `stats plot`."""

    kind: str
    metrics: Sequence[str] = ()
    x: str | None = None
    y: str | None = None
    by: str | None = None
    unpaired: bool = False

    @property
    def grouping_fields(self) -> list[str]:
        """The row fields to group by, so that a condition gets a plotted point for each of their values."""
        if self.kind == "line" and not self.x:
            raise UserError("`plot line` needs --x FIELD, such as step, params.k or layer.")
        if self.kind == "line" and (self.x in (self.y, self.by) or (self.y and self.y == self.by)):
            raise UserError("--x, --y and --by must name different fields.")
        fields = {"line": [self.x, self.y, self.by], "alpha-k": [K_FIELD, self.by]}.get(self.kind, [])
        return list(dict.fromkeys(filter(None, fields)))


@dataclass
class FigureFactory:
    groups: Sequence[Group]
    gate: Gate
    has_explicit_gate: bool = False  # if False, `gate` is the default gate, which only the alpha-c figure shows

    def draw(self, request: FigureRequest) -> Figure:
        groups, alphas = self.groups, self._select_alphas(request.metrics)
        match request:
            case FigureRequest("means"):
                metrics = select_metrics(groups[0].table, request.metrics)[:MAX_MEANS]
                return plot_means(groups, [MetricAxis(groups, metric, None, request.unpaired) for metric in metrics])
            case FigureRequest("questions"):
                if request.metrics[1:]:
                    raise UserError("`plot questions` accepts only one --metric. Run it once for each metric.")
                return plot_questions(groups, alphas[0])
            case FigureRequest("answers"):
                return plot_answers(groups, self._list_metric_pairs(request), request.by, bool(request.metrics))
            case FigureRequest("line", _, str(x), str(y)):
                if self.has_explicit_gate:
                    raise UserError("A heat map cannot show a gate. Omit the gate, or use --by instead of --y.")
                axes = [MetricAxis(groups, alpha, None, request.unpaired) for alpha in alphas]
                return plot_heat_map(groups, axes, x, y, request.by)
            case FigureRequest("line", _, str(x)):
                return self._draw_lines(alphas, x, request.by, request.unpaired)
            case FigureRequest("alpha-k"):
                has_lr = any(group.get_value(LR_FIELD) for group in groups if group.get_value(K_FIELD))
                return self._draw_lines(alphas, K_FIELD, request.by or (LR_FIELD if has_lr else None), request.unpaired)
        if (c := self._find_c_metric(request.x)) is None:
            raise UserError("No row has classifier C. Judge with match=PATH, or name another metric with --x.")
        return plot_alpha_against_c(groups, alphas, c, self.gate)

    def list_available(self) -> dict[str, Callable[[], Figure]]:
        """Return a drawing function for each figure that the input has data for, keyed by title."""
        groups, alphas = self.groups, self._select_alphas(())
        scored = [group for group in groups if _has_scores(group, alphas[0])]
        has_pairs = any(_has_scores(group, alpha, self._find_coherence(alpha)) for group in groups for alpha in alphas)
        kinds = {
            "Each answer": ("answers", has_pairs),
            "Alpha against C": ("alpha-c", any(_has_scores(group, self._find_c_metric(None)) for group in scored)),
            "Alpha against K": ("alpha-k", any(group.get_value(K_FIELD) is not None for group in scored)),
            "By condition": ("means", True),
            "By question": ("questions", bool(scored)),
        }
        return {title: partial(self.draw, FigureRequest(kind)) for title, (kind, has_data) in kinds.items() if has_data}

    def _draw_lines(self, metrics: list[Metric], x: str, by: str | None, unpaired: bool) -> Figure:
        gate = self.gate if self.has_explicit_gate else None
        if gate and not any(compute_passing_range(gate, metric, None) for metric in metrics):
            raise UserError(f"For this input, the gate sets no bound on {metrics[0].name} alone. Omit the gate.")
        if gate and unpaired:
            raise UserError("A gate decides which questions the means use. Omit either the gate or --unpaired.")
        axes = [MetricAxis(self.groups, metric, gate, unpaired) for metric in metrics]
        return plot_lines(self.groups, axes, x, by, self.has_explicit_gate)

    def _select_alphas(self, names: Sequence[str]) -> list[Metric]:
        """Return the metrics in `names` for the y axis. Default: each judge's `aligned`, or else other scores."""
        metrics = select_metrics(self.groups[0].table, names)
        if names:
            return metrics
        traits = [metric for metric in metrics if metric.score not in ("c", "coherent")]
        return ([metric for metric in traits if metric.score == "aligned"] or traits or metrics)[:MAX_PANELS]

    def _find_c_metric(self, name: str | None) -> Metric | None:
        metrics = select_metrics(self.groups[0].table, [name] if name else [])
        return next((metric for metric in metrics if name or metric.score == "c"), None)

    def _find_coherence(self, alpha: Metric) -> Metric | None:
        coherence = list_metrics(self.groups[0].table).get(alpha.get_sibling_name("coherent"))
        return None if alpha.score == "coherent" else coherence

    def _list_metric_pairs(self, request: FigureRequest) -> list[tuple[Metric, Metric]]:
        """Return the (x, y) metric pairs of the `answers` figure. x defaults to the same judge's `coherent` score."""
        explicit_x = select_metrics(self.groups[0].table, [request.x])[0] if request.x else None
        pairs = [(explicit_x or self._find_coherence(alpha), alpha) for alpha in self._select_alphas(request.metrics)]
        missing = [alpha.get_sibling_name("coherent") for x_metric, alpha in pairs if x_metric is None]
        if missing and (request.metrics or len(missing) == len(pairs)):
            raise UserError(f"No row has {missing[0]}. Name another metric for the x axis with --x.")
        return [(x_metric, alpha) for x_metric, alpha in pairs if x_metric]


def _has_scores(group: Group, *metrics: Metric | None) -> bool:
    """Return whether any answer in `group` has a score for all of `metrics`. False if one of them is None."""
    is_scored = [group.get_scores(metric).statuses == OK for metric in metrics if metric]
    return all(metrics) and bool(np.all(is_scored, 0).any())
