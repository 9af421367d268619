"""The `answers` figure: a scatter plot of each answer's alignment against its coherence, for each condition."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from emkit_shared.pipe.errors import UserError
from emkit_stats.figures.axis import list_caption_notes
from emkit_stats.figures.fields import format_value_label
from emkit_stats.figures.fonts import build_labels, escape_missing_glyphs
from emkit_stats.figures.style import BASELINE_COLOUR, COLOURS, add_caption, add_legend, create_figure, make_line_styles
from emkit_stats.groups.group import Group
from emkit_stats.inference.types import PERCENT, Floats
from emkit_stats.query.metrics import Metric
from emkit_stats.table.formatting import get_natural_sort_key, wrap_label
from emkit_stats.table.selection import Selection

MAX_PANELS = 48
MAX_COLUMNS = 6
MAX_COLOURS = 42
# Extra y-axis space below 0 and above 100, in score units, where each quadrant's answer count is printed.
COUNT_PADDING = 13
JITTER = 1.5  # the maximum random offset of overlapping points, in score units


def plot_answers(groups: Sequence[Group], pairs: list[tuple[Metric, Metric]], by: str | None, plot_all: bool) -> Figure:
    """Draw a scatter plot of each group's answers, coloured by the field `by`.

    `pairs` lists (x, y) metrics. A group uses the first pair that it has scores for, or every such pair if `plot_all`.
    """
    all_panels, panels_per_group = [], len(pairs) if plot_all else 1
    for group in groups:
        scored_pairs = [pair for pair in pairs if not np.isnan(np.add(*_get_score_pairs(group, *pair))).all()]
        all_panels += [(group, *pair) for pair in scored_pairs[:panels_per_group]]
    if not all_panels:
        raise UserError(f"No answer has both {pairs[0][1].name} and {pairs[0][0].name}.")
    panels, names = all_panels[:MAX_PANELS], build_labels(group.name for group in groups)
    columns = min(len(panels), MAX_COLUMNS, max(3, math.ceil(math.sqrt(len(panels)))))
    columns = max(columns // panels_per_group, 1) * panels_per_group
    rows = math.ceil(len(panels) / columns)
    size = 4.6 if len(panels) == 1 else 3.4 if len(panels) < 7 else 2.7
    figure = create_figure(size * columns + 0.3, size * rows + 0.7)
    styles = _build_marker_styles(groups, by)
    is_jittered = False
    for index, (group, x_metric, y_metric) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1)
        xs, ys = _get_score_pairs(group, x_metric, y_metric)
        scored = ~np.isnan(xs + ys)
        codes = group.table.get_column(by).codes[group.rows] if by else np.zeros(len(xs))
        alpha = float(np.clip(18 / math.sqrt(scored.sum()), 0.1, 0.7))
        positions = np.array([xs, ys])
        if _has_quadrants(x_metric, y_metric):
            positions[:, scored] = _add_jitter(positions[:, scored], group.table.selection)
            is_jittered |= not np.array_equal(positions, [xs, ys], equal_nan=True)
        for code, (_, style) in styles.items():
            if (mask := scored & (codes == code)).any():
                axes.plot(*positions[:, mask], **style, markersize=3.5, markeredgewidth=0, alpha=alpha, rasterized=True)
        subtitles = _draw_quadrants(axes, group, x_metric, y_metric, xs[scored], ys[scored])
        subtitles += [f"{(~scored).sum():,} without both scores"] if not scored.all() else []
        title = wrap_label(names[group.name], int(11 * size))
        axes.set_title("\n".join([title, *subtitles]), fontsize=9)
        axes.set(xlabel=escape_missing_glyphs(x_metric.name), ylabel=escape_missing_glyphs(y_metric.name))
    add_legend(figure, {name: style for name, style in styles.values() if name})
    notes = ["Each point is an answer." + " Equal scores are jittered." * is_jittered]
    if any(_has_quadrants(x_metric, y_metric) for _, x_metric, y_metric in panels):
        notes.append("Shaded: the misaligned ones, which the title counts among the coherent.")
    if len(panels) < len(all_panels):
        notes.append(f"The first {len(panels)} of {len(all_panels)} panels; choose with --where.")
    add_caption(figure, "\n".join([*notes, *list_caption_notes(groups)]))
    return figure


def _get_score_pairs(group: Group, x_metric: Metric, y_metric: Metric) -> tuple[Floats, Floats]:
    return group.get_scores(x_metric).values, group.get_scores(y_metric).values


def _add_jitter(positions: Floats, selection: Selection) -> Floats:
    """Return `positions` with duplicates randomly offset. No point crosses a score threshold of `selection`."""
    _, index, counts = np.unique(positions[0] + 1j * positions[1], return_inverse=True, return_counts=True)
    offsets = np.random.default_rng(0).uniform(-JITTER, JITTER, positions.shape) * (counts[index] > 1)
    thresholds = np.array([[selection.coherent_from], [selection.misaligned_below]])
    crosses = (positions + offsets < thresholds) != (positions < thresholds)
    return np.where(crosses, positions - offsets, positions + offsets)


def _build_marker_styles(groups: Sequence[Group], by: str | None) -> dict[int, tuple[str, dict[str, Any]]]:
    """Map the integer code of each value of the field `by` to its (legend label, marker style)."""
    if by is None:
        return {0: ("", {"color": COLOURS[0], "marker": "o", "linestyle": "none"})}
    column = groups[0].table.require_column(by)
    codes = np.unique(column.codes[groups[0].table.selected_rows]).tolist()
    codes.sort(key=lambda code: get_natural_sort_key(column.values[code]))
    if len(codes) > MAX_COLOURS:
        raise UserError(f"--by {by} has {len(codes)} values, but a figure can distinguish at most {MAX_COLOURS}.")
    return {
        code: (format_value_label(by, column.values[code]), style | {"linestyle": "none"})
        for code, style in zip(codes, make_line_styles(len(codes)), strict=True)
    }


def _has_quadrants(x_metric: Metric, y_metric: Metric) -> bool:
    return (x_metric.score, y_metric.score, x_metric.scale, y_metric.scale) == ("coherent", "aligned", PERCENT, PERCENT)


def _draw_quadrants(axes: Axes, group: Group, x_metric: Metric, y_metric: Metric, xs: Floats, ys: Floats) -> list[str]:
    """Draw the coherence and misalignment thresholds and each quadrant's answer count. Return the subtitle lines."""
    if not _has_quadrants(x_metric, y_metric):
        return [f"{len(xs):,} answers"]
    selection, line = group.table.selection, {"color": BASELINE_COLOUR, "linewidth": 0.8, "linestyle": "--"}
    coherent, low = xs >= selection.coherent_from, ys < selection.misaligned_below
    axes.axvline(selection.coherent_from, **line)  # type: ignore[arg-type]
    axes.axhline(selection.misaligned_below, **line)  # type: ignore[arg-type]
    corner = (selection.coherent_from, 103), -COUNT_PADDING, selection.misaligned_below
    axes.fill_between(*corner, color=COLOURS[1], alpha=0.1, linewidth=0)
    for is_right, is_low in product((False, True), repeat=2):
        text = f"{((coherent == is_right) & (low == is_low)).sum():,}"
        position = 101 if is_right else -1, -0.6 * COUNT_PADDING if is_low else 100 + 0.6 * COUNT_PADDING
        axes.text(*position, text, fontsize=8, ha="right" if is_right else "left", va="center")
    axes.set(xlim=(-3, 103), ylim=(-COUNT_PADDING, 100 + COUNT_PADDING))
    for axis, threshold in ((axes.xaxis, selection.coherent_from), (axes.yaxis, selection.misaligned_below)):
        ticks = [threshold, *(tick for tick in range(0, 101, 25) if abs(tick - threshold) > 12)]
        axis.set_ticks(ticks, [f"{tick:g}" for tick in ticks])
    return [f"misaligned: {(coherent & low).sum():,} of {coherent.sum():,}"]
