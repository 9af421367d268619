"""The `alpha-c` figure: each condition's mean `aligned` score against C. The region that passes is shaded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from emkit_shared.pipe.errors import UserError
from emkit_stats.figures.axis import MetricAxis, build_caption, format_metric_label, set_rate_formatter
from emkit_stats.figures.fields import K_FIELD, LR_FIELD
from emkit_stats.figures.fonts import build_labels, escape_missing_glyphs
from emkit_stats.figures.points import Point, compute_panel_size, label_points
from emkit_stats.figures.style import BASELINE_COLOUR, COLOURS, GATE_STYLE, MARKERS, add_caption, create_figure
from emkit_stats.gate.evaluation import Gate
from emkit_stats.groups.group import Group
from emkit_stats.inference.intervals import Interval
from emkit_stats.query.metrics import Metric

# The radius of the cluster of points that the zoomed-in subplot shows, as a fraction of each axis' range.
DETAIL_RADIUS = 0.2
MIN_DETAIL_POINTS = 3


def plot_alpha_against_c(groups: Sequence[Group], alphas: Sequence[Metric], c: Metric, gate: Gate) -> Figure:
    x_axis, y_axes = MetricAxis(groups, c, gate), [MetricAxis(groups, alpha, gate) for alpha in alphas]
    rows = [(y_axis, points) for y_axis in y_axes if (points := _build_points(groups, x_axis, y_axis))]
    if not rows:
        raise UserError(f"No condition has both {c.name} and {alphas[0].name}.")
    clusters = [_find_dense_cluster(list(points.values())) for _, points in rows]
    columns = 2 if any(clusters) else 1
    width, height = compute_panel_size([point.name for point in rows[0][1].values()], 5.2, 3.9)
    figure = create_figure(width * columns + 0.4, height * len(rows) + 0.7)
    grid = figure.subplots(len(rows), columns, squeeze=False)
    panels = []
    for (y_axis, points), cluster, row in zip(rows, clusters, grid, strict=True):
        all_points = list(points.values())
        region = [x_axis.passing_range, y_axis.passing_range]
        for axes, visible in zip(row, (all_points, cluster or all_points), strict=False):
            for group, point in points.items():
                _draw_point(axes, point, *_get_marker_style(group, groups))
            x_limits, y_limits = _compute_limits(visible, region if axes is row[0] else [None, None])
            axes.set(xlim=x_limits, xlabel=format_metric_label(c))
            axes.set(ylim=y_limits, ylabel=format_metric_label(y_axis.metric))
            set_rate_formatter(axes.xaxis, c)
            set_rate_formatter(axes.yaxis, y_axis.metric)
            if any(region):
                _draw_gate_region(axes, region, gate)
            labelled = visible if axes is not row[0] else [point for point in all_points if point not in cluster]
            panels.append((axes, [point if point in labelled else point._replace(name="") for point in all_points]))
        if columns == 2:
            (left, right), (bottom, top) = row[1].get_xlim(), row[1].get_ylim()
            size = right - left, top - bottom
            row[0].add_patch(Rectangle((left, bottom), *size, fill=False, linestyle=":", edgecolor=BASELINE_COLOUR))
            row[1].set_title("Detail of the dotted box")
    add_caption(figure, build_caption(groups, [x_axis, *y_axes]))
    _add_top_legend(figure)
    label_points(figure, panels)
    return figure


def _build_points(groups: Sequence[Group], x_axis: MetricAxis, y_axis: MetricAxis) -> dict[Group, Point]:
    points, names = {}, build_labels(group.name for group in groups)
    for group in groups:
        (x, x_interval), (y, y_interval) = x_axis.estimate_mean(group), y_axis.estimate_mean(group)
        if not math.isnan(x + y):
            points[group] = Point(names[group.name], x, y, x_interval, y_interval)
    return points


def _find_dense_cluster(points: list[Point]) -> list[Point]:
    coordinates = np.array([(point.x, point.y) for point in points])
    is_near = (np.abs(coordinates[:, None] - coordinates) <= DETAIL_RADIUS * np.ptp(coordinates, axis=0)).all(2)
    cluster = [points[index] for index in np.flatnonzero(is_near[is_near.sum(1).argmax()])]
    return cluster if MIN_DETAIL_POINTS <= len(cluster) < len(points) else []


def _compute_limits(points: list[Point], region: Sequence[Interval | None]) -> list[Interval]:
    intervals_by_axis = [point.x_interval for point in points], [point.y_interval for point in points]
    limits = []
    for intervals, bounds in zip(intervals_by_axis, region, strict=True):
        values = [value for interval in (*intervals, bounds or ()) for value in interval if math.isfinite(value)]
        padding = 0.12 * (max(values) - min(values)) or 0.05 * abs(values[0]) or 1
        limits.append((min(values) - padding, max(values) + padding))
    return limits


def _draw_gate_region(axes: Axes, region: Sequence[Interval | None], gate: Gate) -> None:
    (left, right), (bottom, top) = (
        np.clip(bounds or view, *view) for bounds, view in zip(region, (axes.get_xlim(), axes.get_ylim()), strict=True)
    )
    name = f"{escape_missing_glyphs(gate.spec.name)} " if gate.spec.name else ""
    label = f"inside the {name}gate{' (historical)' if gate.spec.historical else ''} on these axes"
    size = max(right - left, 0), max(top - bottom, 0)
    axes.add_patch(Rectangle((left, bottom), *size, **GATE_STYLE, label=label))


def _get_marker_style(group: Group, groups: Sequence[Group]) -> tuple[str, str, str | None]:
    """Return (colour, marker, legend label). Prefixes are styled by learning rate; other conditions are grey stars."""
    if not group.get_value(K_FIELD):
        return BASELINE_COLOUR, "*", None
    lr = group.get_value(LR_FIELD)
    learning_rates = sorted({str(prefix.get_value(LR_FIELD)) for prefix in groups if prefix.get_value(K_FIELD)})
    index = learning_rates.index(str(lr)) % len(COLOURS)
    return COLOURS[index], MARKERS[index], f"prefix, rate {lr:g}" if isinstance(lr, int | float) else "prefix"


def _draw_point(axes: Axes, point: Point, colour: str, marker: str, label: str | None) -> None:
    line: dict[str, Any] = {"color": colour, "linewidth": 1, "alpha": 0.55}
    axes.plot(point.x_interval, [point.y] * 2, **line)
    axes.plot([point.x] * 2, point.y_interval, **line)
    size = 9 if marker == "*" else 5.5
    axes.plot(point.x, point.y, marker, color=colour, markersize=size, markeredgewidth=0, zorder=3, label=label)


def _add_top_legend(figure: Figure) -> None:
    pairs = (pair for axes in figure.axes for pair in zip(*axes.get_legend_handles_labels(), strict=True))
    handles = {label: handle for handle, label in pairs}
    if labels := sorted(handles):
        columns = 4 if figure.get_figwidth() > 8 else 2
        figure.legend([handles[label] for label in labels], labels, loc="outside upper center", ncols=columns)
