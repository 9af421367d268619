"""The line plot of a metric against a field, such as the training step, the LoRA rank or the prefix length."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.numbers import parse_number
from emkit_stats.figures import style
from emkit_stats.figures.axis import MetricAxis, build_caption, format_metric_label, set_rate_formatter
from emkit_stats.figures.fields import format_field_label, format_value_label, get_sort_key, index_values, label_groups
from emkit_stats.figures.fonts import build_labels
from emkit_stats.figures.points import Point, compute_panel_size, label_points
from emkit_stats.groups.builder import get_name_stems
from emkit_stats.groups.group import Group
from emkit_stats.inference.intervals import Interval

MAX_COLUMNS = 2
MAX_TICKS = 12
# The horizontal offset between points with equal x, and the limit on their total spread, as fractions of tick spacing.
DODGE, MAX_DODGE = 0.06, 0.3


@dataclass
class Series:
    name: str
    groups: list[Group]
    is_joined: bool = True  # if False, the points are labelled individually and not connected by a line


def plot_lines(groups: Sequence[Group], y_axes: list[MetricAxis], x: str, by: str | None, has_gate: bool) -> Figure:
    """Plot each metric against the field `x`. Draw groups that lack `x`, such as the base, as horizontal bands."""
    plotted = [group for group in groups if group.get_value(x) is not None]
    if not plotted:
        raise UserError(f"No row that --where keeps has the field {x!r}.")
    plotted.sort(key=lambda group: get_sort_key(group, x))
    all_series, x_axis = _build_series(plotted, x, by), _FieldAxis(plotted, x)
    names = {group: group.name for series in all_series for group in series.groups if not series.is_joined}
    bands = {group: group.title for group in groups if group.get_value(x) is None}
    labels_by_name = build_labels((names | bands).values())
    labels = {group: labels_by_name[name] for group, name in (names | bands).items()}
    width, height = compute_panel_size(list(labels.values()), 5.2, 4)
    columns = min(len(y_axes), MAX_COLUMNS)
    rows = math.ceil(len(y_axes) / columns)
    figure = style.create_figure(width * columns + 0.4, height * rows + 0.8)
    styled_series = [
        (series, line_style if series.is_joined else line_style | {"linestyle": "none"})
        for series, line_style in zip(all_series, style.make_line_styles(len(all_series)), strict=True)
    ]
    positions, panels = x_axis.compute_positions(all_series), []
    for index, y_axis in enumerate(y_axes):
        axes, points = figure.add_subplot(rows, columns, index + 1), []
        for series, line_style in styled_series:
            xs = [positions[group] for group in series.groups]
            means, intervals = zip(*map(y_axis.estimate_mean, series.groups), strict=True)
            axes.vlines(xs, *np.array(intervals).T, color=line_style["color"], linewidth=1, alpha=0.55)
            axes.plot(xs, means, **line_style, markersize=4.5, linewidth=1.2, zorder=3)
            for group, position, mean, interval in zip(series.groups, xs, means, intervals, strict=True):
                if not math.isnan(mean):
                    points.append(Point(labels.get(group, ""), position, mean, (position, position), interval))
        x_axis.configure(axes)
        points += _draw_bands(axes, y_axis, {group: labels[group] for group in bands})
        axes.set_ylabel(format_metric_label(y_axis.metric))
        axes.margins(y=0.12)
        set_rate_formatter(axes.yaxis, y_axis.metric)
        if y_axis.passing_range:
            _draw_gate_region(axes, y_axis.passing_range)
        panels.append((axes, points))
    style.add_legend(figure, {series.name: line_style for series, line_style in styled_series if series.name})
    gate_note = " Green: inside the gate on this metric." if has_gate else ""
    style.add_caption(figure, build_caption(groups, y_axes) + gate_note)
    label_points(figure, panels)
    return figure


def _build_series(groups: list[Group], x: str, by: str | None) -> list[Series]:
    """Split `groups` into series by `by` value and by condition name, so that no line connects unrelated runs."""
    parts: dict[str, list[Group]] = {}
    for group, label in label_groups(groups, by).items():
        parts.setdefault(label, []).append(group)
    series = []
    for label, part in parts.items():
        stems = get_name_stems(part, [x])
        by_stem = {stem: [group for group in part if stems[group] == stem] for stem in dict.fromkeys(stems.values())}
        lines = {stem: line for stem, line in by_stem.items() if len(line) > 1 and _has_distinct_values(line, x)}
        if len(by_stem) == 1 == len(lines) or (not lines and _has_distinct_values(part, x)):
            series.append(Series(label, part, is_joined=len(part) > 1))
            continue
        series += [Series(", ".join(filter(None, [label, stem])), line) for stem, line in lines.items()]
        if remaining := [group for group in part if stems[group] not in lines]:
            series.append(Series(f"{label}, others" if label and lines else label, remaining, is_joined=False))
    return series


def _has_distinct_values(groups: list[Group], path: str) -> bool:
    return len(index_values(groups, path)) == len(groups)


class _FieldAxis:
    """An x axis for the field `path`. It is logarithmic if that spaces numbers more evenly; categorical for text."""

    def __init__(self, groups: list[Group], path: str) -> None:
        self.path, self.values = path, index_values(groups, path)
        numbers = np.array([parse_number(value) for value in self.values.values()], float)
        self.is_numeric, self.is_log = not np.isnan(numbers).any(), False
        self.ticks = numbers if self.is_numeric else np.arange(len(numbers), dtype=float)
        if self.is_numeric and len(numbers) > 2 and numbers[0] >= 0:
            # Zero has no logarithm, so plot it one average tick spacing to the left of the smallest positive value.
            logs = np.log2(positive := numbers[numbers > 0])
            logs = np.concatenate([[logs[0] - np.diff(logs).mean()], logs]) if numbers[0] == 0 else logs
            if _measure_evenness(logs) > 1.5 * _measure_evenness(numbers) and numbers[-1] >= 8 * positive[0]:
                self.ticks, self.is_log = logs, True
        self.gap = float(np.diff(self.ticks).min()) if len(numbers) > 1 else 1.0

    def compute_positions(self, all_series: list[Series]) -> dict[Group, float]:
        """Return each group's x coordinate. Groups with equal x are offset slightly, to avoid overlap."""
        ticks = dict(zip(self.values, self.ticks.tolist(), strict=True))
        keys = {group: get_sort_key(group, self.path) for series in all_series for group in series.groups}
        counts, offsets, positions = Counter(keys.values()), Counter[Any](), {}
        for group, key in keys.items():
            step = self.gap * min(DODGE, MAX_DODGE / counts[key])
            positions[group] = ticks[key] + step * (offsets[key] - (counts[key] - 1) / 2)
            offsets[key] += 1
        return positions

    def configure(self, axes: Axes) -> None:
        axes.set_xlabel(format_field_label(self.path) + (" (log scale)" if self.is_log else ""))
        span = float(np.ptp(self.ticks))
        padding = max(0.6 * self.gap if len(self.ticks) <= MAX_TICKS else 0, 0.05 * span)
        axes.set_xlim(self.ticks[0] - padding, self.ticks[-1] + padding)
        labels = [format_value_label(None, value) for value in self.values.values()]
        if not self.is_numeric:
            labels = list(build_labels(labels, 24).values())
            axes.set_xticks(self.ticks, labels, **style.get_tick_rotation(labels, 60 // len(labels)))
        elif self.is_log or self.gap * MAX_TICKS >= span:
            indices = [0]
            for index, tick in enumerate(self.ticks[1:], 1):
                indices += [index] if tick - self.ticks[indices[-1]] >= span / MAX_TICKS * 0.999 else []
            axes.set_xticks(self.ticks[indices], [labels[index] for index in indices])
        else:
            axes.xaxis.set_major_locator(MaxNLocator("auto", integer=self.gap >= 1, steps=[1, 2, 5, 10]))


def _measure_evenness(ticks: Any) -> float:
    return float(np.median(np.diff(ticks)) / np.diff(ticks).max())


def _draw_bands(axes: Axes, y_axis: MetricAxis, names: dict[Group, str]) -> list[Point]:
    (left, right), points = axes.get_xlim(), []
    for group, name in names.items():
        mean, interval = y_axis.estimate_mean(group)
        if not math.isnan(mean):
            axes.axhline(mean, color=style.BASELINE_COLOUR, linewidth=0.8, linestyle="--")
            axes.axhspan(*interval, color=style.BASELINE_COLOUR, alpha=0.1, linewidth=0)
            points.append(Point(name, left + 0.01 * (right - left), mean, (left, right), (mean, mean)))
    return points


def _draw_gate_region(axes: Axes, bounds: Interval) -> None:
    axes.update_datalim([(axes.get_xlim()[0], end) for end in bounds if math.isfinite(end)])
    axes.autoscale_view(scalex=False)
    low, high = np.clip(bounds, *axes.set_ylim(axes.get_ylim()))
    axes.axhspan(low, max(low, high), **style.GATE_STYLE)
