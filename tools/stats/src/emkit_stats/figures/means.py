"""The `means` figure: one subplot per metric, with each condition's mean and confidence interval."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from rich.cells import cell_len

from emkit_stats.figures.axis import MetricAxis, build_caption, set_rate_formatter
from emkit_stats.figures.fonts import build_labels
from emkit_stats.figures.style import COLOURS, add_caption, create_figure
from emkit_stats.groups.group import Group

MAX_COLUMNS = 5


def plot_means(groups: Sequence[Group], metrics: Sequence[MetricAxis]) -> Figure:
    rows = math.ceil(len(metrics) / MAX_COLUMNS)
    columns = math.ceil(len(metrics) / rows)
    names = list(build_labels(group.name for group in groups).values())
    titles = build_labels((axis.metric.name for axis in metrics), 30)
    width = max(0.6 + 0.07 * max(map(cell_len, names)) + 2.1 * columns, 5)
    figure = create_figure(width, min(rows * (0.8 + 0.25 * len(groups)) + 0.5, 60))
    grid = figure.subplots(rows, columns, squeeze=False, sharey=True).ravel()
    for axis, axes in zip(metrics, grid, strict=False):
        for index, group in enumerate(groups):
            mean, interval = axis.estimate_mean(group)
            axes.plot(interval, [index, index], color=COLOURS[0], linewidth=1.2)
            axes.plot(mean, index, "o", color=COLOURS[0], markersize=4)
        axes.set_yticks(range(len(groups)), names)
        axes.set(xlabel=titles[axis.metric.name], ylim=(len(groups) - 0.5, -0.5))
        set_rate_formatter(axes.xaxis, axis.metric)
        axes.grid(axis="y", color="#eeeeee")
    for axes in grid[len(metrics) :]:
        axes.remove()
    add_caption(figure, build_caption(groups, metrics))
    return figure
