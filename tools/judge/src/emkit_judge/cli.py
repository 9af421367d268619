"""The command-line interface of `judge` and `judge fit`."""

from pathlib import Path
from typing import Any

import click

from emkit_shared.pipe.cli import (
    Command,
    FiniteFloatRange,
    allow_incomplete_option,
    build_options,
    combine_options,
    emit_row,
    get_data_stream,
    input_files,
    make_version_option,
    overwrite_option,
)

FILE = click.Path(dir_okay=False, path_type=Path)

device_option = click.option(
    "--judge-device", default="cpu", help="Device for local judges, such as cuda. cpu leaves the GPU free for sampling."
)
rubric_options = combine_options(
    click.option("--rubric", help="alignment (the default), trait, coherence, or a YAML or JSON file."),
    click.option("--trait", help="What the trait rubric grades, as in 'gloom: expects things to end badly'."),
    click.option(
        "--labels",
        multiple=True,
        metavar="[SCORE=]A,B,...",
        help="Labels that the judge chooses from. Two give the rate of the first; more give one rate per label.",
    ),
    click.option("--scale", multiple=True, metavar="[SCORE=]LOW,HIGH", help="A score's range, where it is not 0,100."),
    click.option(
        "--method",
        type=click.Choice(["structured", "number", "logprobs"]),
        help="How to get a score from the judge.  [default: structured; number for published prompts]",
    ),
    click.option(
        "--catalog",
        type=FILE,
        envvar="EMKIT_CATALOG",
        show_envvar=True,
        help="A TOML file with your own aliases, endpoints and prices.",
    ),
)
cost_options = combine_options(
    click.option("--batch", is_flag=True, help="Use Anthropic's half-price batches, which can take up to a day."),
    click.option(
        "--lost-batch",
        metavar="ID|none",
        help="After an interrupted --batch upload: the batch's id in Anthropic's console, or 'none' to send it again.",
    ),
    click.option(
        "--max-cost", type=FiniteFloatRange(min=0), metavar="DOLLARS", help="Stop before this run could spend more."
    ),
    click.option("--dry-run", is_flag=True, help="Print each judge's calls and estimated cost. Needs no key."),
    click.option(
        "--assume-answers",
        type=click.IntRange(min=1),
        default=1,
        help="With --dry-run, the number of answers to budget for each question that has no answer yet.",
    ),
)
call_options = combine_options(
    click.option("--concurrency", type=click.IntRange(1, 2048), default=256, help="Maximum parallel calls per judge."),
    click.option("--retries", type=click.IntRange(min=0), default=5, help="Retries after a transient error."),
    click.option(
        "--timeout", type=FiniteFloatRange(min=0, min_open=True), default=120.0, help="Seconds to wait for a reply."
    ),
    click.option("--retry-failed", is_flag=True, help="Repeat the calls whose reply was declined or unparsable."),
)


@click.command(cls=Command)
@input_files
@click.option("--positive", required=True, metavar="CONDITION", help="The condition whose probability C predicts.")
@click.option("--out", type=click.Path(path_type=Path), required=True, help="The safetensors file to write.")
@click.option("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="The sentence embedding model.")
@click.option(
    "--penalty", type=FiniteFloatRange(min=0, min_open=True), default=1.0, help="The regression's L2 penalty."
)
@device_option
@allow_incomplete_option
@overwrite_option
def fit(**values: Any) -> None:
    """Fit classifier C, which distinguishes the answers of two conditions.

    \b
    Example:
      judge fit teacher.jsonl base.jsonl --positive teacher --out c.safetensors
    """
    from emkit_judge.local.fit import FitOptions, fit_classifier

    emit_row(fit_classifier(build_options(FitOptions, values)))


class JudgeCommand(Command):
    """Runs `judge fit` if the first argument is `fit`, else `judge`. A click group cannot take file arguments."""

    def make_context(
        self, info_name: str | None, args: list[str], parent: click.Context | None = None, **extra: Any
    ) -> click.Context:
        if args[:1] == ["fit"]:
            return fit.make_context(f"{info_name} fit", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def invoke(self, context: click.Context) -> Any:
        return fit.invoke(context) if context.command is fit else super().invoke(context)


@click.command(cls=JudgeCommand)
@input_files
@click.option(
    "--judges",
    required=True,
    multiple=True,
    metavar="[NAME=]JUDGE,...",
    help="sonnet, opus, haiku, gpt, anthropic:MODEL, openai:MODEL[@URL], hf:MODEL, or a file from `judge fit`. "
    "Repeatable.",
)
@rubric_options
@click.option("--out", type=FILE, help="Write to FILE.partial and rename it to FILE when complete. A rerun resumes.")
@overwrite_option
@click.option("--check", is_flag=True, help="Read no input: try each judge on an example, and print its metrics.")
@cost_options
@call_options
@device_option
@make_version_option("emkit-judge")
def main(**values: Any) -> None:
    """Score answers, from JSON, CSV or Parquet, with hosted or local judges.

    \b
    Examples:
      sample --identity off | judge --judges sonnet,opus | stats summary
      judge answers.jsonl --judges sonnet --dry-run
      judge --check --judges sonnet,opus
      judge fit --help
    """
    from emkit_judge.options import JudgeOptions
    from emkit_judge.run import run_judges

    for row in run_judges(build_options(JudgeOptions, values), get_data_stream()):
        emit_row(row)
