"""Shared figure styling, layout helpers and rendering to image bytes."""

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text
from rich.cells import cell_len

from emkit_shared.pipe.terminal import print_notice
from emkit_stats.figures.fonts import build_labels, escape_missing_glyphs, find_font_family
from emkit_stats.table.formatting import wrap_words

# The colour-blind-safe Okabe-Ito palette. Series also differ in marker or dash pattern.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
DASHES = ("-", "--", ":", "-.")
BASELINE_COLOUR = "#555555"
GATE_STYLE: dict[str, Any] = {"color": "#009E73", "alpha": 0.13, "linewidth": 0}
MAX_LEGEND_ROWS = 24
CAPTION_CHARACTERS_PER_INCH = 15
RC_PARAMS: dict[Any, Any] = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "legend.frameon": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "svg.hashsalt": "emkit",
    "savefig.dpi": 200,
}
# Omit timestamps, so that the same input gives a byte-identical file.
METADATA = {"png": {}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}


def create_figure(width: float, height: float) -> Figure:
    figure = Figure((width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def make_line_styles(count: int) -> list[dict[str, Any]]:
    """Return `count` line styles. When the colours repeat, they are combined with different markers and dashes."""
    return [
        {
            "color": COLOURS[index % len(COLOURS)],
            "marker": MARKERS[(index + index // len(COLOURS)) % len(MARKERS)],
            "linestyle": DASHES[index // len(COLOURS) % len(DASHES)],
        }
        for index in range(count)
    ]


def get_tick_rotation(ticks: list[str], max_width: int) -> dict[str, Any]:
    """Return text options that rotate the tick labels if any of them is wider than `max_width` characters."""
    return {"rotation": 45, "ha": "right"} if max(map(cell_len, ticks)) > max_width else {}


def add_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    """Add a legend to the right of the axes, enlarging `figure` to fit it. `styles` maps labels to line styles."""
    if styles:
        labels, columns = list(build_labels(styles).values()), math.ceil(len(styles) / MAX_LEGEND_ROWS)
        handles = [Line2D([], [], **style) for style in styles.values()]
        legend = figure.legend(handles, labels, loc="outside right upper", ncols=columns, fontsize=8)
        width, height = (pixels / figure.dpi for pixels in legend.get_window_extent().size)
        figure.set_size_inches(figure.get_figwidth() + width, max(figure.get_figheight(), height + 1))


def add_caption(figure: Figure, text: str) -> None:
    width = int(CAPTION_CHARACTERS_PER_INCH * figure.get_figwidth())
    lines = [line for paragraph in text.split("\n") for line in wrap_words(escape_missing_glyphs(paragraph), width)]
    figure.supxlabel("\n".join(lines), fontsize=8)
    figure.set_figheight(figure.get_figheight() + 0.13 * max(len(lines) - 2, 0))


def render_figure(draw: Callable[[], Figure], image_format: str) -> bytes:
    image, is_svg = io.BytesIO(), image_format == "svg"
    with matplotlib.rc_context(RC_PARAMS | {"svg.fonttype": "none" if is_svg else "path"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = draw()
        text_content = "" if is_svg else "".join(text.get_text() for text in figure.findobj(Text))
        # Redraw the figure if its text needs fallback fonts, because matplotlib picks fonts when text is created.
        families = set(map(find_font_family, set(text_content) - {"\n"}))
        if fallbacks := families - {find_font_family("a"), None}:
            matplotlib.rcParams["font.family"] = [*matplotlib.rcParams["font.family"], *sorted(map(str, fallbacks))]
            figure = draw()
        if re.search(r"\\[uU][0-9a-f]{4}", text_content):
            print_notice("Some characters are escaped, since no installed font has them. Install one, or use SVG.")
        figure.savefig(image, format=image_format, metadata=METADATA[image_format])
    return image.getvalue()
