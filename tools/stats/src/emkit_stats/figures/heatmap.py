"""The heat map of a metric over two row fields, such as the layer and coefficient of a steering sweep."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from emkit_shared.pipe.errors import UserError
from emkit_stats.figures.axis import MetricAxis, build_caption, set_rate_formatter
from emkit_stats.figures.fields import format_field_label, format_value_label, get_sort_key, index_values, label_groups
from emkit_stats.figures.fonts import build_labels, escape_missing_glyphs
from emkit_stats.figures.style import add_caption, create_figure, get_tick_rotation
from emkit_stats.groups.builder import get_name_stems
from emkit_stats.groups.group import Group
from emkit_stats.inference.types import Floats
from emkit_stats.query.metrics import Metric
from emkit_stats.table.formatting import wrap_label

MAX_COLUMNS = 3
MAX_PANELS = 24
# Print the means inside the heat map only if each axis has at most this many values. Otherwise the text does not fit.
MAX_ANNOTATED = 25
CELL_WIDTH, CELL_HEIGHT = 0.5, 0.3  # in inches


def plot_heat_map(groups: Sequence[Group], metrics: Sequence[MetricAxis], x: str, y: str, by: str | None) -> Figure:
    plotted = [group for group in groups if None not in (group.get_value(x), group.get_value(y))]
    if not plotted:
        raise UserError(f"No row has both {x} and {y}.")
    ticks = x_ticks, y_ticks = index_values(plotted, x), index_values(plotted, y)
    panels = _assign_panels(plotted, x, y, by)
    titles = build_labels(panels)
    columns = min(len(panels), MAX_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    width = max(min(len(x_ticks), MAX_ANNOTATED) * CELL_WIDTH, 2) + 1.2
    height = max(min(len(y_ticks), MAX_ANNOTATED) * CELL_HEIGHT, 2) + 1.2
    figure = create_figure(max(columns * width + 1.2, 5.5), len(metrics) * rows * height + 0.8)
    grid, notes = figure.subplots(len(metrics) * rows, columns, squeeze=False).reshape(len(metrics), -1), []
    for axis, subplots in zip(metrics, grid, strict=True):
        metric, means = axis.metric, {group: axis.aggregates[group].compute_mean() for group in groups}
        scored_means = [means[group] for group in plotted if not math.isnan(means[group])] or [0]
        norm = Normalize(min(scored_means), max(scored_means))
        for (title, members), axes in zip(panels.items(), subplots, strict=False):
            cells = {(get_sort_key(group, y), get_sort_key(group, x)): means[group] for group in members}
            values = np.array([cells.get(key, math.nan) for key in product(y_ticks, x_ticks)])
            image = _draw_panel(axes, values.reshape(len(y_ticks), -1), norm, metric, ticks)
            axes.set_title(wrap_label(titles[title], int(11 * width)))
            axes.set(xlabel=format_field_label(x), ylabel=format_field_label(y))
        label = escape_missing_glyphs(metric.name)
        colorbar = figure.colorbar(image, ax=subplots[: len(panels)].tolist(), label=label, aspect=30)
        set_rate_formatter(colorbar.ax.yaxis, metric)
        for axes in subplots[len(panels) :]:
            axes.remove()
        omitted = [f"{group.title}: {_format_mean(means[group], metric)}" for group in groups if group not in plotted]
        notes += [f"Outside the grid, {metric.name} of {'; '.join(omitted)}."] if omitted else []
    first_line = "Cells are means, without their intervals. A blank cell has no score."
    add_caption(figure, "\n".join([build_caption(groups, metrics, first_line), *notes]))
    return figure


def _assign_panels(groups: list[Group], x: str, y: str, by: str | None) -> dict[str, list[Group]]:
    """Return the groups of each subplot by title. Split by `by` value, and also by name if (x, y) values collide."""
    stems, labels = get_name_stems(groups, [x, y]), label_groups(groups, by)
    for with_stems in (False, True):
        cells: dict[tuple[Any, ...], list[str]] = {}
        panels: dict[str, list[Group]] = {}
        for group, label in labels.items():
            title = ", ".join(filter(None, [label, stems[group] if with_stems else ""]))
            panels.setdefault(title, []).append(group)
            cells.setdefault((title, get_sort_key(group, x), get_sort_key(group, y)), []).append(group.name)
        if not with_stems:
            colliding = max(cells.values(), key=len)
        if len(cells) == len(groups) and len(panels) <= MAX_PANELS:
            return panels
    cause = f"--by gives over {MAX_PANELS} panels"
    if len(colliding) > 1:
        cause = f"{colliding[0]!r} and {colliding[-1]!r} share a cell"
    raise UserError(
        f"{cause}. Select conditions with --where, or pass --by a field with few values that separates them."
    )


def _draw_panel(axes: Axes, values: Floats, norm: Normalize, metric: Metric, ticks: Sequence[dict[Any, Any]]) -> Any:
    image = axes.imshow(values, "viridis", norm, origin="lower", aspect="auto", interpolation="none")
    for axis, axis_ticks in zip((axes.xaxis, axes.yaxis), ticks, strict=True):
        labels = list(build_labels([format_value_label(None, value) for value in axis_ticks.values()], 24).values())
        step = math.ceil(len(axis_ticks) / MAX_ANNOTATED)
        rotation = get_tick_rotation(labels, 6) if axis is axes.xaxis else {}
        axis.set_ticks(range(0, len(axis_ticks), step), labels[::step], **rotation)
    for row, column in np.argwhere(~np.isnan(values)).tolist() if max(values.shape) <= MAX_ANNOTATED else ():
        mean = values[row, column]
        colour = "white" if norm(mean) < 0.55 else "black"
        axes.text(column, row, _format_mean(mean, metric), color=colour, fontsize=7, ha="center", va="center")
    return image


def _format_mean(value: float, metric: Metric) -> str:
    return "no score" if math.isnan(value) else f"{value:.1%}" if metric.scale.is_rate else f"{value:.3g}"
