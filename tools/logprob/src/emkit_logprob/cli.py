"""The `logprob` command."""

from pathlib import Path
from typing import Any

import click

from emkit_logprob.options import ScoringOptions
from emkit_shared.conditions.options import build_condition_records, check_single_stdin, condition_options
from emkit_shared.forward.teacher_forcing.options import common_options, mix_conditions_option, print_job_rows
from emkit_shared.pipe.cli import Command, build_options, make_version_option, overwrite_option
from emkit_shared.pipe.files.inputs import check_not_input, get_input_paths
from emkit_shared.pipe.startup import import_model_libraries


@click.command(cls=Command)
@common_options
@condition_options
@click.option("--against", metavar="CONDITION", help="Add the score lm.kl: the KL from this named condition, or base.")
@click.option("--per-token", is_flag=True, help="Rank choices by their mean log-probability.  [default: by the sum]")
@click.option("--letters", is_flag=True, help="List the choices under the question, and score their letters.")
@mix_conditions_option
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file; a rerun resumes it.")
@overwrite_option
@click.option("--dry-run", is_flag=True, help="Print the exact prompts and scored texts, without loading the weights.")
@make_version_option("emkit-logprob")
def main(**options: Any) -> None:
    """Score the answers or the choices in FILES or on stdin by their likelihood, once for each condition.

    \b
    Examples:
      logprob heldout.jsonl --conditions records.jsonl --against teacher | stats summary
      logprob mmlu.parquet --letters --prefix runs/k16 | stats summary
    """
    check_single_stdin(options)
    check_not_input(options["out"], (*get_input_paths(options["files"]), *options["conditions"], options["steer"]))
    records = build_condition_records(options)

    import_model_libraries()
    from emkit_logprob.output import score_rows

    print_job_rows(build_options(ScoringOptions, options), lambda scoring: score_rows(records, scoring))
