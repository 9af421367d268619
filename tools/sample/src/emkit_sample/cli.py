"""The `sample` command."""

import re
from pathlib import Path
from typing import Any

import click

from emkit_sample.backend_options import backend_options, resolve_backend_options
from emkit_sample.settings import DEFAULT_N, MAX_COUNT, MAX_LOGPROBS, Execution, Sampling
from emkit_shared.conditions.options import build_condition_records, condition_options
from emkit_shared.model.options import (
    ModelOptions,
    allow_other_model_option,
    compile_option,
    model_options,
    rendering_options,
)
from emkit_shared.pipe.cli import (
    FiniteFloatRange,
    build_options,
    combine_options,
    emit_row,
    input_files,
    make_version_option,
    overwrite_option,
)
from emkit_shared.pipe.each import EachCommand, each_option
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import get_field_mapping
from emkit_shared.pipe.files.inputs import STDIN, check_not_input, get_input_paths, has_stdin_data, is_stdin_unused

PANELS = {name: Path(__file__).parent / "panels" / f"{name}.jsonl" for name in ("eval", "train", "introspect")}


def _parse_shard(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", text or "0/1")
    if not match or int(match[1]) > int(match[2]):
        raise click.BadParameter("write I/N, with I from 0 to N-1 (or from 1 to N).")
    return int(match[1]) % int(match[2]), int(match[2])


def _check_stop(context: click.Context, parameter: click.Parameter, strings: tuple[str, ...]) -> tuple[str, ...]:
    if "" in strings:
        raise click.BadParameter("a stop string cannot be empty.")
    return strings


sampling_options = combine_options(
    click.option("-n", type=click.IntRange(1, MAX_COUNT), help=f"Answers per question.  [default: {DEFAULT_N}]"),
    click.option("--temperature", type=FiniteFloatRange(0), default=Sampling.temperature, help="0 decodes greedily."),
    click.option("--top-p", type=FiniteFloatRange(0, 1, min_open=True), default=Sampling.top_p, help="Top-p cutoff."),
    click.option(
        "--max-tokens", type=click.IntRange(1), default=Sampling.max_tokens, help="Token limit, unless the row sets it."
    ),
    click.option("--stop", multiple=True, callback=_check_stop, help="End an answer before this text. Repeatable."),
    click.option("--seed", type=click.IntRange(0, 2**63 - 1), default=Sampling.seed, help="The random seed."),
    click.option("--tokens", is_flag=True, help="Store each answer's token_ids, for `prefix` to train on."),
    click.option(
        "--logprobs",
        type=click.IntRange(1, MAX_LOGPROBS),
        metavar="N",
        help="Also store the N top probabilities per token, so `prefix` learns faster. Implies --tokens. Try 32.",
    ),
)
execution_options = combine_options(
    backend_options,
    click.option("--shard", metavar="I/N", callback=_parse_shard, help="Sample only shard I of N."),
    click.option("--batch-size", type=click.IntRange(1), help="Maximum concurrent answers.  [default: fit memory]"),
    compile_option,
)


@click.command(cls=EachCommand)
@input_files
@click.option("--panel", type=click.Choice(list(PANELS)), help="Bundled questions.  [default: eval, without input]")
@model_options
@rendering_options
@condition_options
@allow_other_model_option
@sampling_options
@execution_options
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Output file; a rerun resumes it.")
@overwrite_option
@each_option
@click.option("--dry-run", is_flag=True, help="Print the exact prompts, without loading the weights.")
@make_version_option("emkit-sample")
def main(files: tuple[Path, ...], panel: str | None, **options: Any) -> None:
    """Sample answers to the questions in FILES (JSON, YAML, CSV, Parquet or text) or on stdin, one JSON row each.

    \b
    Example:
      sample --panel eval --prefix runs/k16 --out runs/k16.jsonl
    """
    if panel and files:
        raise click.UsageError("Give --panel or files, not both.")
    if STDIN in options["conditions"] and not panel and (not files or STDIN in files):
        raise click.UsageError("With --conditions on stdin, name the questions: a file or --panel.")
    check_not_input(options["out"], (*get_input_paths(files), *options["conditions"], options["steer"]))
    if not panel and not files and is_stdin_unused():
        panel = "eval"
    if panel and get_field_mapping(files):
        raise click.UsageError("--field maps input columns, and a bundled panel has none to map. Remove it.")
    if options["logprobs"] and not options["temperature"]:
        raise click.UsageError("At --temperature 0 only one token is possible. Give --tokens instead of --logprobs.")
    options = resolve_backend_options(options) | {"tokens": options["tokens"] or bool(options["logprobs"])}
    records = build_condition_records(options)
    sampling, execution = build_options(Sampling, options), build_options(Execution, options)

    from emkit_sample.dispatch import prepare_job
    from emkit_sample.output import write_rows

    files = (PANELS[panel],) if panel else files
    job, sample_rows = prepare_job(files, records, build_options(ModelOptions, options), sampling, execution)
    ignores_stdin = bool(panel) and STDIN not in options["conditions"]
    _check_no_piped_questions(ignores_stdin)
    if execution.dry_run:
        for row in job.iter_prompt_rows():
            emit_row(row)
    else:
        write_rows(job, sample_rows, execution)
    # Check stdin a second time, because a slow upstream command may have piped questions in since the first check.
    _check_no_piped_questions(ignores_stdin)


def _check_no_piped_questions(ignores_stdin: bool) -> None:
    if ignores_stdin and has_stdin_data():
        raise UserError(
            "--panel would discard what is piped in. Leave out --panel to ask those questions, "
            "or add < /dev/null if the pipe is meant for another command."
        )
