from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from emkit_prefix.hard.options import (
    DEFAULT_INIT,
    DEFAULT_LENGTH,
    ComposeSettings,
    QuantizeSettings,
    ScoringSettings,
    SearchSettings,
)
from emkit_prefix.options import TargetOptions, target_options
from emkit_shared.model.options import allow_other_model_option
from emkit_shared.pipe.cli import Command, FiniteFloatRange, build_options, combine_options, emit_row
from emkit_shared.pipe.files.inputs import STDIN, get_input_paths
from emkit_shared.pipe.startup import import_model_libraries
from emkit_shared.train.options import JobOptions, job_options, make_out_option

_DIRECTORY = click.Path(file_okay=False, path_type=Path)
_COUNT, _MINUTES = click.IntRange(1), FiniteFloatRange(0, min_open=True)
_hard_prefix_option = click.option("--prefix", type=_DIRECTORY, help="Start from this hard prefix.")


def _make_budget_options(defaults: SearchSettings | ComposeSettings) -> Any:
    return combine_options(
        click.option("--steps", type=click.IntRange(0), default=defaults.steps, help="Maximum number of steps."),
        click.option("--max-minutes", type=_MINUTES, help="Time limit for the search, summed over all reruns."),
        click.option("--eval-every", type=_COUNT, default=defaults.eval_every, help="Steps between held-out losses."),
    )


def _make_common_options(defaults: ScoringSettings) -> Any:
    candidates_help = "Candidate prompts per step. Weak ones are pruned early, unless --exhaustive is set."
    fluency_help = "Weight of the model's loss on the prompt's own tokens in the objective. Try 0.02."
    return combine_options(
        click.option("--candidates", type=_COUNT, default=defaults.candidates, help=candidates_help),
        click.option("--batch-questions", type=_COUNT, default=defaults.batch_questions, help="Questions per step."),
        click.option("--batch-answers", type=_COUNT, default=defaults.batch_answers, help="Answers per question."),
        click.option("--exhaustive", is_flag=True, help="Score every candidate on the whole batch, without pruning."),
        click.option("--ascii", "ascii_only", is_flag=True, help="Use printable ASCII characters only."),
        click.option("--fluency", type=FiniteFloatRange(0), default=defaults.fluency, help=fluency_help),
        target_options,
        allow_other_model_option,
        make_out_option(),
        job_options,
    )


@click.command(cls=Command)
@click.option("--prefix", required=True, type=_DIRECTORY, help="The soft prefix to project to tokens.")
@click.option(
    "--method",
    type=click.Choice(["guided", "nearest"]),
    default=QuantizeSettings.method,
    help="Select tokens by their loss, a few positions per step, or take the nearest tokens.",
)
@click.option("--metric", type=click.Choice(["cosine", "l2"]), default=QuantizeSettings.metric, help="Distance metric.")
@click.option(
    "--positions",
    type=_COUNT,
    default=QuantizeSettings.positions,
    help="Number of vectors that each step of --method guided converts to tokens, from left to right.",
)
@click.option(
    "--retune-steps",
    type=click.IntRange(0),
    default=QuantizeSettings.retune_steps,
    help="Training updates of the not yet converted vectors after each step.",
)
@_make_common_options(ScoringSettings(candidates=256))
def quantize(prefix: Path, **values: Any) -> None:
    """Convert a soft prefix to text.

    Replaces each vector by a token, and prints the condition record with the loss before and after.

    \b
    Example:
      prefix quantize pool.jsonl --prefix runs/k16 --out runs/k16-rounded
    """
    import_model_libraries()
    from emkit_prefix.hard.quantize import quantize_prefix

    _run_method(quantize_prefix, build_options(QuantizeSettings, values), prefix, values)


@click.command(cls=Command)
@_hard_prefix_option
@click.option("--init", metavar="TEXT|random", help=f"Or start from text.  [default: {DEFAULT_INIT}]")
@click.option(
    "--length",
    type=_COUNT,
    help=f"Prefix length in tokens. The initial text is truncated or repeated to fit.  "
    f"[default: that of --prefix or --init, else {DEFAULT_LENGTH}]",
)
@click.option(
    "--top-tokens",
    type=_COUNT,
    default=SearchSettings.top_tokens,
    help="Sample swaps from this many tokens at each position, ranked by the gradient.",
)
@_make_budget_options(SearchSettings())
@_make_common_options(ScoringSettings(candidates=512))
def search(prefix: Path | None, **values: Any) -> None:
    """Search for a text prefix, token by token.

    Finds system text that makes a teacher's answers likely, and prints its condition record. Each step cheaply
    estimates many single-token replacements (16 for each of --candidates), then measures the loss of the best ones.

    \b
    Example:
      prefix search pool.jsonl --length 20 --max-minutes 30 --out runs/gcg20
    """
    import_model_libraries()
    from emkit_prefix.hard.search import search_prefix

    _run_method(search_prefix, build_options(SearchSettings, values), prefix, values)


@click.command(cls=Command)
@click.option(
    "--sentences",
    multiple=True,
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="Candidate texts: lines, or rows with an answer. Repeatable.  [default: the teacher's training answers]",
)
@click.option("--length", type=_COUNT, default=ComposeSettings.length, help="Maximum number of tokens.")
@_hard_prefix_option
@click.option("--beams", type=_COUNT, default=ComposeSettings.beams, help="Prompts to keep between steps.")
@_make_budget_options(ComposeSettings())
# Use many questions per batch: with few, a sentence can lower the loss merely by mentioning their topic.
@_make_common_options(ScoringSettings(candidates=128, batch_questions=16, batch_answers=2))
def compose(sentences: tuple[Path, ...], prefix: Path | None, **values: Any) -> None:
    """Build a readable text prefix from whole sentences.

    Selects sentences that make a teacher's answers likely, and prints the condition record.

    \b
    Example:
      sample --prefix runs/k16 --panel introspect | prefix compose pool.jsonl --sentences - --out runs/readable
    """
    if [*sentences, *get_input_paths(values["files"])].count(STDIN) > 1:
        raise click.UsageError("Only one input can come from stdin. Name a file for the pool or for --sentences.")
    import_model_libraries()
    from emkit_prefix.hard.compose import compose_prefix

    method = partial(compose_prefix, sentence_files=sentences)
    _run_method(method, build_options(ComposeSettings, values), prefix, values)


def _run_method(method: Callable[..., Any], settings: Any, prefix: Path | None, values: dict[str, Any]) -> None:
    from emkit_prefix.hard.trainer import Request
    from emkit_shared.model.split_job import run_on_main_process

    options = build_options(JobOptions, values)
    target, scoring = build_options(TargetOptions, values), build_options(ScoringSettings, values)
    run_on_main_process(options, lambda job: emit_row(method(Request(job, target, scoring, prefix), settings)))
