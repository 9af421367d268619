"""Positioning of point labels so that they overlap neither other labels nor markers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.cells import cell_len

from emkit_stats.inference.types import Floats

# Candidate distances between a marker and its label. All lengths here are in typographic points.
GAPS = np.array([5, 9, 14, 20, 28, 38, 50, 65, 85, 110, 140])
MARKER_RADIUS = 4
MAX_GAP_WITHOUT_LEADER = 9
ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
CHARACTERS_PER_SQUARE_INCH = 14
# Costs of a label position that overlaps, respectively: a label or marker, a label's pointer line, an error bar.
OVERLAP_COST, LEADER_COST, ERROR_BAR_COST = 1e4, 60, 12


class Point(NamedTuple):
    name: str  # empty for an unlabelled point, which other labels must still avoid
    x: float
    y: float
    x_interval: tuple[float, float]
    y_interval: tuple[float, float]


def compute_panel_size(labels: Sequence[str], width: float, height: float) -> tuple[float, float]:
    """Return a subplot's `width` and `height` in inches, enlarged up to 3 times so that `labels` fit."""
    factor = max(sum(cell_len(label) + 2 for label in labels) / CHARACTERS_PER_SQUARE_INCH / width / height, 1) ** 0.5
    return min(factor, 3) * width, min(factor, 3) * height


def label_points(figure: Figure, panels: Sequence[tuple[Axes, Sequence[Point]]]) -> None:
    """Draw each point's name on its axes. Call this after all other drawing: it freezes the layout of `figure`."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes, points in panels:
        if points:
            _label_panel(axes, points, figure.dpi / 72)


def _label_panel(axes: Axes, points: Sequence[Point], pixels_per_point: float) -> None:
    """Draw each label near its marker, minimizing distance and overlaps. Points in dense areas are labelled first."""

    def to_points(*pairs: tuple[float, float]) -> Floats:
        return axes.transData.transform(pairs).ravel() / pixels_per_point

    centres = np.array([to_points((point.x, point.y)) for point in points])
    markers = np.hstack([centres - MARKER_RADIUS, centres + MARKER_RADIUS])
    bars = np.array(
        [to_points((point.x_interval[0], point.y), (point.x_interval[1], point.y)) for point in points]
        + [to_points((point.x, point.y_interval[0]), (point.x, point.y_interval[1])) for point in points]
    )
    panel_box = np.array(axes.bbox.extents) / pixels_per_point
    label_boxes, leaders = np.empty((0, 4)), np.empty((0, 4))
    crowding = np.exp(-np.linalg.norm(centres[:, None] - centres, axis=2) / 25).sum(1)
    gaps, angles = (grid.ravel() for grid in np.meshgrid(GAPS, ANGLES))
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    for index in np.argsort(-crowding, kind="stable"):
        point, centre = points[index], centres[index]
        if not point.name:
            continue
        text = axes.text(0, 0, point.name, fontsize=8, ha="center", va="center", zorder=5)
        half_size = np.array(text.get_window_extent().size) / pixels_per_point / 2 + 1.5
        anchors = centre + gaps[:, None] * directions
        box_centres = anchors + half_size * np.clip(1.5 * directions, -1, 1)
        boxes = np.hstack([box_centres - half_size, box_centres + half_size])
        lines = np.hstack([np.broadcast_to(centre, anchors.shape), anchors])
        outside = (boxes[:, :2] < panel_box[:2]).any(1) | (boxes[:, 2:] > panel_box[2:]).any(1)
        obstacles = np.vstack([label_boxes, np.delete(markers, index, 0)])
        overlap_counts = outside + _find_overlaps(boxes, np.vstack([label_boxes, markers])).sum(1)
        has_crossing = _find_overlaps(boxes, _sample_lines(leaders)).any(1) | _find_crossings(lines, obstacles)
        bar_counts = _find_overlaps(boxes, bars).sum(1)
        costs = gaps + OVERLAP_COST * overlap_counts + LEADER_COST * has_crossing + ERROR_BAR_COST * bar_counts
        best = int(costs.argmin())
        to_data = axes.transData.inverted().transform
        text.set_position(tuple(to_data(box_centres[best] * pixels_per_point)))
        label_boxes = np.vstack([label_boxes, boxes[best]])
        # Draw a line from the label to its marker if the label is far away, or if other markers are close by.
        if gaps[best] > MAX_GAP_WITHOUT_LEADER or crowding[index] > 1.3:
            leaders = np.vstack([leaders, lines[best]])
            ends = to_data(lines[best].reshape(2, 2) * pixels_per_point)
            axes.plot(*ends.T, color="black", linewidth=0.5, zorder=2.5, scalex=False, scaley=False)


def _find_overlaps(first: Floats, second: Floats) -> Any:
    """Return a matrix whose [i, j] is whether `first[i]` overlaps `second[j]`. Boxes are (left, bottom, right, top)."""
    return (first[:, None, :2] <= second[:, 2:]).all(2) & (first[:, None, 2:] >= second[:, :2]).all(2)


def _sample_lines(lines: Floats) -> Floats:
    """Return 16 points along each of `lines`, as zero-size boxes for `_find_overlaps`."""
    steps = np.linspace(0.15, 1, 16)[:, None]
    samples = (lines[:, None, :2] * (1 - steps) + lines[:, None, 2:] * steps).reshape(-1, 2)
    return np.hstack([samples, samples])


def _find_crossings(lines: Floats, boxes: Floats) -> Any:
    return _find_overlaps(_sample_lines(lines), boxes).any(1).reshape(len(lines), -1).any(1)
