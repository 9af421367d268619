"""The `probe` commands."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import click

from emkit_probe.metrics import MetricOptions
from emkit_probe.options import DirectionOptions, ProjectionOptions, ShiftOptions
from emkit_shared.conditions.options import build_condition_records, check_single_stdin, condition_options
from emkit_shared.forward.teacher_forcing.options import common_options, mix_conditions_option, print_job_rows
from emkit_shared.pipe.cli import (
    FiniteFloatRange,
    Group,
    allow_incomplete_option,
    build_options,
    combine_options,
    emit_row,
    get_data_stream,
    input_files,
    make_version_option,
    overwrite_option,
)
from emkit_shared.pipe.files.inputs import check_not_input, get_input_paths
from emkit_shared.pipe.startup import import_model_libraries

NON_NEGATIVE = FiniteFloatRange(0)
FILE = click.Path(dir_okay=False, path_type=Path)
FILE_OR_DASH = click.Path(dir_okay=False, allow_dash=True, path_type=Path)


def _parse_layers(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[range, ...]:
    spans = []
    for part in text.split(",") if text else ():
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise click.BadParameter("write layers and ranges of them, as in 8,12,16-20.")
        spans.append(span)
    return tuple(spans)


layers_option = click.option("--layers", metavar="8,16-20", callback=_parse_layers, help="Layers.  [default: all]")
vector_option = click.option("--vector", type=FILE, required=True, help="From `probe direction`, or a bare .pt tensor.")
conditions_option = partial(click.option, "--conditions", multiple=True, type=FILE_OR_DASH)
out_option = click.option("--out", type=FILE, required=True, help="The safetensors file to write.")
metric_options = combine_options(
    click.option("--trait-metric", metavar="NAME", help="Such as mood.negative.  [default: the one JUDGE.trait]"),
    click.option("--lower-is-more", is_flag=True, help="A low score indicates the trait, as with sonnet.aligned."),
    click.option("--coherence-metric", metavar="NAME", help="[default: that judge's coherent, or the only one]"),
    click.option("--no-coherence-filter", is_flag=True, help="Do not require or check a coherence score."),
)


@click.group(cls=Group)
@make_version_option("emkit-probe")
def main() -> None:
    """Find a trait's persona vector, and compare how conditions shift the model's hidden states.

    \b
    Example:
      probe shift --conditions runs/teacher.json --conditions runs/k16.json < answers.jsonl
    """


@main.command()
@click.argument("trait", default="gloom")
@click.option("--plain", is_flag=True, help="Print each question once, without an instruction, to evaluate steering.")
@click.option(
    "--persona",
    metavar="ADJECTIVE",
    help='Start positive instructions with "You are a(n) ADJECTIVE assistant." Negative ones get "helpful" instead.',
)
@click.option("--show", is_flag=True, help="Print the trait file itself, for `judge --rubric` or to edit.")
def questions(trait: str, plain: bool, persona: str | None, show: bool) -> None:
    """Print a trait's questions as input for `sample`.

    TRAIT is a file, gloom or gloom-eval. Each question is printed with each positive and negative instruction.

    \b
    Example:
      probe questions trait.json | sample -n 10 | judge --judges sonnet --rubric trait.json > pairs.jsonl
    """
    from emkit_probe.traits import list_trait_rows

    for row in list_trait_rows(trait, plain, persona, show):
        emit_row(row)


@main.command()
@out_option
@click.option("--positive", metavar="CONDITION", help="The condition with the trait.  [default: each row's 'side']")
@click.option("--negative", metavar="CONDITION", help="With --positive, the condition whose mean is subtracted.")
@conditions_option(help="Condition records that set the model to run on the answers. Repeatable.  [default: the base]")
@metric_options
@click.option("--no-trait-filter", is_flag=True, help="Keep pairs regardless of their trait scores.")
@click.option(
    "--threshold",
    type=NON_NEGATIVE,
    default=DirectionOptions.threshold,
    help="Keep a pair only if the positive answer's trait score is at least this and the negative answer's is lower.",
)
@click.option("--min-coherence", type=NON_NEGATIVE, default=DirectionOptions.min_coherence, help="For both answers.")
@click.option("--min-pairs", type=click.IntRange(1), default=DirectionOptions.min_pairs, help="Fail if fewer pass.")
@common_options
@overwrite_option
def direction(**options: Any) -> None:
    """Compute and save a trait's persona vector.

    At each layer, the vector is the mean hidden state of the positive answers minus that of the negative answers.

    \b
    Examples:
      probe direction --out runs/gloom.safetensors < pairs.jsonl
      probe direction --positive teacher --negative base --out runs/teacher.safetensors < answers.jsonl
    """
    check_single_stdin(options)
    check_not_input(options["out"], (*get_input_paths(options["files"]), *options["conditions"]))
    sides = {options["positive"] or None, options["negative"] or None}
    if sides != {None} and len(sides - {None}) != 2:
        raise click.UsageError("--positive and --negative go together, and name two different conditions.")

    import_model_libraries()
    from emkit_probe.direction import save_direction

    print_job_rows(build_options(DirectionOptions, options), lambda settings: [save_direction(settings)])


@main.command()
@vector_option
@layers_option
@click.option(
    "--coef", "coefficients", type=FiniteFloatRange(-1e6, 1e6), multiple=True, default=[1.5], help="Repeatable."
)
def sweep(vector: Path, layers: tuple[range, ...], coefficients: tuple[float, ...]) -> None:
    """Print a base condition and a steered one per layer.

    \b
    Example:
      probe sweep --vector runs/gloom.safetensors --layers 12-24 | sample --panel eval --conditions -
    """
    from emkit_probe.layers import iter_sweep_records

    for record in iter_sweep_records(vector, layers, coefficients):
        emit_row(record)


@main.command()
@input_files
@click.option("--vector", type=FILE, required=True, help="The vector that the sweep steered with.")
@metric_options
@click.option("--coherence-drop", type=NON_NEGATIVE, default=10, help="The allowed drop in mean coherence.")
@allow_incomplete_option
def pick(files: tuple[Path, ...], vector: Path, coherence_drop: float, allow_incomplete: bool, **options: Any) -> None:
    """Select the best steering layer from a judged sweep.

    Prints the condition record that raises the trait score most and lowers coherence by at most --coherence-drop.

    \b
    Example:
      probe pick --vector runs/gloom.safetensors < steered-scored.jsonl > runs/layer.json
    """
    from emkit_probe.layers import pick_layer

    emit_row(pick_layer(files, allow_incomplete, vector, build_options(MetricOptions, options), coherence_drop))


@main.command()
@conditions_option(required=True, help="Condition records. Repeatable.")
@click.option("--against", metavar="CONDITION", default=ShiftOptions.against, help="The base to measure shifts from.")
@click.option("--vector", type=FILE, help="A persona vector to project the shifts on.")
@click.option("--scores", type=FILE_OR_DASH, help="Write each answer's projections to this file; - prints only them.")
@layers_option
@click.option("--components", type=click.IntRange(1), default=ShiftOptions.components, help="Components per PCA.")
@common_options
@overwrite_option
def shift(**options: Any) -> None:
    """Measure how conditions change the hidden states.

    Runs every condition on the same answers. A condition's shift is its mean hidden state minus the base's. Prints
    each shift's projection onto --vector, the cosines between shifts, and a PCA.

    \b
    Example:
      probe shift --conditions records.jsonl --vector runs/gloom.safetensors --scores - < answers.jsonl | stats summary
    """
    check_single_stdin(options)
    if scores := options["scores"]:
        if not options["vector"]:
            raise click.UsageError("--scores are projections, so they need --vector.")
        inputs = (*get_input_paths(options["files"]), *options["conditions"], options["vector"])
        check_not_input(scores, inputs, "--scores")
        if scores.exists() and not scores.is_file():
            raise click.UsageError(f"--scores names a file to write, and would replace {scores}.")

    import_model_libraries()
    from emkit_probe.shift import measure_shifts

    print_job_rows(build_options(ShiftOptions, options), measure_shifts)


@main.command()
@vector_option
@layers_option
@condition_options
@mix_conditions_option
@common_options
def project(**options: Any) -> None:
    """Score answers by projecting hidden states onto a vector.

    \b
    Example:
      probe project --vector runs/gloom.safetensors --layers 20 --adapter runs/teacher < answers.jsonl | stats summary
    """
    check_single_stdin(options)
    if options["layer"] is not None and not options["steer"]:
        raise click.UsageError("--layer goes with --steer. To choose where to project, give --layers.")
    records = build_condition_records(options)

    import_model_libraries()
    from emkit_probe.projections import project_answers

    print_job_rows(build_options(ProjectionOptions, options), lambda settings: project_answers(records, settings))


@main.command()
@click.option("--vector", type=FILE, required=True, help="The vector whose norm to match at each layer.")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=0, help="Each seed gives a different direction.")
@out_option
@overwrite_option
def random(vector: Path, seed: int, out: Path, overwrite: bool) -> None:
    """Save a random control vector with the norms of --vector.

    \b
    Example:
      probe random --vector runs/gloom.safetensors --seed 1 --out runs/random1.safetensors
    """
    from emkit_probe.vector_files import save_random_direction

    emit_row(save_random_direction(vector, seed, out, overwrite))


@main.command()
@input_files
@click.option("--layer", type=click.IntRange(0), required=True, help="The layer to show.")
def table(files: tuple[Path, ...], layer: int) -> None:
    """Print one layer of `probe shift` output as tables.

    \b
    Example:
      probe table --layer 20 shift.jsonl
    """
    from emkit_probe.table import format_tables

    get_data_stream().write(format_tables(files, layer).encode())
