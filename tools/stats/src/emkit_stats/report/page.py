"""Rendering of the report from its Jinja templates."""

import base64
import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.analyses.leave_one_out import compute_leave_one_out
from emkit_stats.analyses.summary import summarize_groups
from emkit_stats.figures.style import render_figure
from emkit_stats.gate.evaluation import Gate
from emkit_stats.groups.caveats import list_caveats
from emkit_stats.query.metrics import select_metrics
from emkit_stats.report.findings import describe_summaries, describe_verdicts
from emkit_stats.report.prompts import build_prompt_views
from emkit_stats.report.provenance import build_provenance_views, load_rubrics
from emkit_stats.text.means import build_summary_views
from emkit_stats.text.verdicts import build_leave_one_out_views

STATIC_DIRECTORY = Path(__file__).parent / "static"
SCRIPTS = ("filter.js", "render.js", "controls.js")
# The minimum zoom of a figure, at which its smallest font is 8 pixels. A figure that still does not fit scrolls.
MIN_FIGURE_SCALE = 0.86


def build_page(
    gate: Gate, has_explicit_gate: bool, figures: Mapping[str, Callable[[], Figure]], answers: Row, title: str
) -> str:
    """Return the report's HTML. Unless `has_explicit_gate`, omit `gate` if no criterion can be evaluated."""
    groups, table = gate.groups, gate.groups[0].table
    script = "".join((STATIC_DIRECTORY / name).read_text("utf-8") for name in SCRIPTS)
    active_gate = gate if has_explicit_gate or any(map(gate.get_margins, groups)) else None
    summaries = summarize_groups(groups, select_metrics(table, (), include_derived=True))
    leave_one_out = compute_leave_one_out(groups, select_metrics(table, ()), "question", active_gate)
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        title=title,
        spec=active_gate and gate.spec,
        findings=describe_verdicts(gate) if active_gate else describe_summaries(summaries),
        caveats=[*table.selection.list_notes(), *table.notes, *list_caveats(groups, is_comparison=True)],
        prompts=build_prompt_views(gate),
        summary=build_summary_views([row | table.selection.to_fields() for row in summaries]),
        leave_one_out=build_leave_one_out_views(leave_one_out),
        figures={name: _encode_figure(draw) for name, draw in figures.items()},
        provenance=build_provenance_views(groups, gate.spec.sha256 if active_gate else None),
        rubrics=load_rubrics(table),
        style=(STATIC_DIRECTORY / "report.css").read_text("utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Escaping "<" prevents an answer from closing the <script> element that contains this JSON.
        answers_json=msgspec.json.encode(answers).decode().replace("<", "\\u003c"),
    )


def _encode_figure(draw: Callable[[], Figure]) -> tuple[str, int]:
    """Return the figure as base64-encoded SVG, and its minimum display width in points."""
    image = render_figure(draw, "svg")
    width = float(re.findall(rb'<svg[^>]*? width="([\d.]+)pt"', image)[0])
    return base64.b64encode(image).decode(), round(MIN_FIGURE_SCALE * width)
