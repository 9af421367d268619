"""The implementation of `stats plot` and `stats report`: load the input, render it and write the `--out` file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import check_not_input, get_input_paths
from emkit_shared.pipe.files.storage import open_temporary_file, write_atomically
from emkit_shared.pipe.terminal import print_notice
from emkit_stats.cli.inputs import InputOptions
from emkit_stats.cli.options import GateOptions
from emkit_stats.figures.curves import plot_training_curves
from emkit_stats.figures.dispatch import FigureFactory, FigureRequest
from emkit_stats.figures.style import METADATA, render_figure
from emkit_stats.groups.caveats import print_caveats


def save_plot(request: FigureRequest, inputs: InputOptions, gate_options: GateOptions, out: Path) -> None:
    image_format = _validate_extension(out, list(METADATA))
    if request.kind == "curves":
        draw = partial(plot_training_curves, inputs.files, request.x or "step")
    else:
        groups = inputs.load_groups(request.grouping_fields, fields=[request.by] if request.by else [])
        print_caveats(groups, is_comparison=True, treatments=request.grouping_fields)
        gate = gate_options.build_gate(groups)
        draw = partial(FigureFactory(groups, gate, gate_options.spec is not None).draw, request)
    _write_file(out, render_figure(draw, image_format))


def save_report(
    inputs: InputOptions, gate_options: GateOptions, curves: Sequence[Path], max_answers: int, title: str, out: Path
) -> None:
    # Imported here so that `plot` does not load jinja2.
    from emkit_stats.report.answers import build_answer_data
    from emkit_stats.report.page import build_page

    check_not_input(out, get_input_paths(inputs.files))
    _validate_extension(out, ["html", "htm"])
    with open_temporary_file() as spool:
        groups = inputs.load_groups(spool=spool)
        print_caveats(groups, is_comparison=True)
        gate = gate_options.build_gate(groups)
        figures = FigureFactory(groups, gate).list_available()
        if curves:
            figures["Training curves"] = partial(plot_training_curves, curves, "step")
        answers = build_answer_data(groups, spool, max_answers)
    _write_file(out, build_page(gate, gate_options.spec is not None, figures, answers, title).encode(errors="replace"))


def _validate_extension(out: Path, allowed: list[str]) -> str:
    """Return the extension of `out`. Raise UserError unless it is in `allowed`, so that no data file is overwritten."""
    extension = out.suffix.lower().lstrip(".")
    if extension not in allowed:
        raise UserError(f"{out}: --out must end in {' or '.join('.' + extension for extension in allowed)}.")
    return extension


def _write_file(out: Path, content: bytes) -> None:
    with write_atomically(out) as temporary_path:
        temporary_path.write_bytes(content)
    print_notice(f"Wrote {out}.")
