"""The `curves` figure: training losses from the metrics.jsonl in each trainer's output directory."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import get_display_name, get_input_paths
from emkit_shared.rows.reader import read_stored_rows
from emkit_stats.figures.style import COLOURS, DASHES, add_caption, add_legend, create_figure

LOSS_LABELS = {"loss": "training loss", "heldout_loss": "held-out loss"}
SEED_SUFFIX = re.compile(r"[-_.]seed\d+$")
MAX_POINTS = 200

# Maps each loss name to its values, keyed by step or by elapsed seconds.
Curve = dict[str, dict[float, float]]


def plot_training_curves(paths: Sequence[Path], x_field: str) -> Figure:
    """Plot the losses against `x_field`. Runs whose names differ only in the seed are drawn as a mean and a range."""
    replicates: dict[str, list[Curve]] = {}
    for name, file in _find_metric_files(paths).items():
        replicates.setdefault(SEED_SUFFIX.sub("", name), []).append(_read_curve(file, x_field))
    losses = [loss for loss in LOSS_LABELS if any(curve[loss] for curves in replicates.values() for curve in curves)]
    if not losses:
        raise UserError("No row has 'loss' or 'heldout_loss'. Pass output directories of `sft` or `prefix`.")
    figure = create_figure(4.6 * len(losses), 4)
    styles: list[dict[str, Any]] = [
        {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}
        for index in range(len(replicates))
    ]
    for loss, axes in zip(losses, figure.subplots(1, len(losses), squeeze=False)[0], strict=True):
        for curves, style in zip(replicates.values(), styles, strict=True):
            _draw_curves(axes, [curve[loss] for curve in curves if curve[loss]], style)
        axes.set(xlabel=x_field, ylabel=LOSS_LABELS[loss])
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=x_field == "step", steps=[1, 2, 5, 10]))
    add_legend(figure, dict(zip(replicates, styles, strict=True)))
    if any(len(curves) > 1 for curves in replicates.values()):
        add_caption(figure, "Lines are means over training seeds, and bands span the seeds.")
    return figure


def _find_metric_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Return the metrics files of `paths` by legend label: the directory or file name, or the path if not unique."""
    files = dict.fromkeys(path / "metrics.jsonl" if path.is_dir() else path for path in get_input_paths(paths))
    names = {
        file: file.absolute().parent.name if file.name == "metrics.jsonl" else Path(get_display_name(file)).stem
        for file in files
    }
    counts = Counter(names.values())
    names |= {file: str(file).removesuffix("/metrics.jsonl") for file, name in names.items() if counts[name] > 1}
    return {name: file for file, name in names.items()}


def _read_curve(file: Path, x_field: str) -> Curve:
    curve: Curve = {loss: {} for loss in LOSS_LABELS}
    for location, row in read_stored_rows([file]):
        for loss in LOSS_LABELS:
            if row.get(loss) is None:
                continue
            if not all(isinstance(row.get(name), int | float) for name in (x_field, loss)):
                raise UserError(f"{location}: {x_field!r} and {loss!r} must be numbers.")
            curve[loss][row[x_field]] = row[loss]
    return curve


def _draw_curves(axes: Axes, curves: list[dict[float, float]], style: dict[str, Any]) -> None:
    """Plot the mean and range of `curves`, truncated to the shortest curve and downsampled to MAX_POINTS points."""
    if not curves:
        return
    xs = np.array(sorted({x for curve in curves for x in curve if x <= min(map(max, curves))}), float)
    values = np.array([np.interp(xs, *np.array(sorted(curve.items()), float).T) for curve in curves])
    chunks = np.array_split(np.vstack([xs, values]), min(len(xs), MAX_POINTS), axis=1)
    averaged = np.column_stack([chunk.mean(1) for chunk in chunks])
    xs, values = averaged[0], averaged[1:]
    axes.plot(xs, values.mean(0), linewidth=1.3, marker="." if len(xs) < 30 else "", **style)
    axes.fill_between(xs, values.min(0), values.max(0), color=style["color"], alpha=0.18, linewidth=0)
