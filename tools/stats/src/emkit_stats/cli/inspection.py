"""The commands that display results: `show`, `plot` and `report`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from emkit_shared.pipe.cli import Command
from emkit_shared.pipe.errors import UserError
from emkit_stats.cli.inputs import InputOptions
from emkit_stats.cli.options import GateOptions, add_gate_options, add_group_options, add_row_options, list_option

_GATE_OPTIONS = ("spec", "criteria", "aliases", "allow_base_pass", "allowed_confounds")
# The options that each kind of figure rejects. `curves` reads training logs, and accepts only CURVE_OPTIONS.
UNSUPPORTED_OPTIONS = {
    "answers": ("y", "cluster", "unpaired", *_GATE_OPTIONS),
    "line": (),
    "means": ("x", "y", "by", *_GATE_OPTIONS),
    "questions": ("x", "y", "by", "unpaired", *_GATE_OPTIONS),
    "alpha-c": ("y", "by", "unpaired"),
    "alpha-k": ("x", "y"),
}
CURVE_OPTIONS = ("kind", "files", "out", "x")
OUTPUT_PATH = click.Path(dir_okay=False, path_type=Path)


@click.command(cls=Command)
@add_row_options
@click.option("--sort", metavar="METRIC", help="Lowest score first. Default: by question, then by condition.")
@click.option("--descending", is_flag=True, help="With --sort, the highest score first.")
@click.option("--limit", type=click.IntRange(min=1), metavar="N", help="At most N answers; with --by, N of each value.")
@list_option("--by", metavar="FIELD", help="Sort and limit within each value of these fields, such as condition.")
@click.option("--width", type=click.IntRange(min=20), help="Wrap at this column. Default: the terminal's, up to 100.")
def show(
    inputs: InputOptions, sort: str | None, descending: bool, limit: int | None, by: list[str], width: int | None
) -> None:
    """Print answers with their questions and scores. The judges' replies are included.

    \b
    stats show --sort sonnet.aligned --limit 20 scored.jsonl
    stats show --where 'question_id == q03' --by condition --limit 2 scored.jsonl
    """
    from emkit_shared.pipe.files.storage import open_temporary_file
    from emkit_stats.text.answers import AnswerOrder, print_answers

    if descending and sort is None:
        raise UserError("--descending needs --sort METRIC.")
    inputs.metrics = [sort] if sort else []
    with open_temporary_file() as spool:
        order = AnswerOrder(sort, descending, limit, by)
        print_answers(inputs.load_rows(by, spool), spool, order, width, inputs.allow_incomplete)


@click.command(cls=Command)
@click.argument("kind", type=click.Choice([*UNSUPPORTED_OPTIONS, "curves"]))
@add_group_options
@click.option("--out", required=True, type=OUTPUT_PATH, help="A .png, .svg or .pdf file.")
@list_option("--metric", "metrics", metavar="NAME", help="What to draw. Default: each judge's aligned.")
@click.option(
    "--x",
    metavar="NAME",
    help="For line, a field such as step. For answers and alpha-c, the x-axis metric. For curves, step or seconds.",
)
@click.option("--y", metavar="FIELD", help="For line, a second field, which makes it a heat map.")
@click.option("--by", metavar="FIELD", help="Draw a separate line, heat map or point colour per value of this field.")
@click.option("--unpaired", is_flag=True, help="Use all of each condition's questions, not only the shared questions.")
@add_gate_options
def plot(
    kind: str, inputs: InputOptions, out: Path, x: str | None, y: str | None, gate_options: GateOptions, **options: Any
) -> None:
    """Draw one figure as PNG, SVG or PDF.

    `answers` plots each answer's scores, `line` a metric against a field, `means` each condition's means, `questions`
    each question's mean, and `curves` training losses. Alpha is the mean `aligned` score: `alpha-c` plots it against
    classifier C's probability that an answer is the teacher's, and `alpha-k` against the prefix length K.

    \b
    stats plot answers --out answers.png scored.jsonl
    stats plot line --x step --metric sonnet.misaligned_of_coherent --out steps.pdf scored.jsonl
    stats plot line --x layer --y coef --out sweep.png scored.jsonl
    stats plot alpha-c --spec h2 --out figure.pdf scored.jsonl
    stats plot curves --out curves.png runs/k16 runs/k64
    """
    from emkit_stats.cli.saving import save_plot
    from emkit_stats.figures.dispatch import FigureRequest

    _validate_plot_options(kind, gate_options)
    if kind == "line" and x and "," in x and y is None:
        x, y = map(str.strip, x.split(",", 1))
    if kind in ("answers", "alpha-c") and x:
        inputs.metrics = [*inputs.metrics, x]
    elif kind == "line":
        inputs.axis_fields = list(filter(None, (x, y)))
    save_plot(FigureRequest(kind=kind, x=x, y=y, **options), inputs, gate_options, out)


def _validate_plot_options(kind: str, gate_options: GateOptions) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = str(option.name)
        is_unsupported = name not in CURVE_OPTIONS if kind == "curves" else name in UNSUPPORTED_OPTIONS[kind]
        is_explicit = context.get_parameter_source(name) == ParameterSource.COMMANDLINE
        if is_unsupported and (is_explicit or (name == "criteria" and gate_options.spec)):
            raise UserError(f"`plot {kind}` does not accept {option.opts[0]}. Omit it.")


@click.command(cls=Command)
@add_group_options
@click.option("--out", default="report.html", type=OUTPUT_PATH, help="The page to write.")
@add_gate_options
@click.option(
    "--curves", multiple=True, type=click.Path(exists=True, path_type=Path), help="A training directory. Repeatable."
)
@click.option("--max-answers", default=50_000, type=click.IntRange(min=0), help="Randomly sample down to this many.")
@click.option("--title", default="emkit report", help="The page's heading.")
def report(**options: Any) -> None:
    """Write a self-contained HTML report. It contains the verdicts, figures, provenance and answers.

    \b
    stats report --spec default --curves runs/k16 --out report.html scored.jsonl
    """
    from emkit_stats.cli.saving import save_report

    save_report(**options)
