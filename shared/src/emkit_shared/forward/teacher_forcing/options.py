"""Options and output shared by `logprob` and `probe`. This module does not import torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import click

from emkit_shared.model import options as model
from emkit_shared.pipe.cli import allow_incomplete_option, combine_options, emit_row, input_files
from emkit_shared.pipe.files.jsonl import Row

mix_conditions_option = click.option("--mix-conditions", is_flag=True, help="Accept answers from several conditions.")
common_options = combine_options(
    input_files,
    model.model_options,
    model.rendering_options,
    model.allow_other_model_option,
    model.compile_option,
    model.split_model_option,
    allow_incomplete_option,
)


@dataclass(frozen=True)
class TeacherForcingOptions(model.ModelOptions):
    files: tuple[Path, ...] = ()
    conditions: tuple[Path, ...] = ()
    allow_incomplete: bool = False
    mix_conditions: bool = True
    compiled: bool | None = None


def print_job_rows[T: TeacherForcingOptions](options: T, compute_rows: Callable[[T], Iterable[Row]]) -> None:
    """Print the rows that `compute_rows(options)` yields. With --split-model, only rank 0 computes and prints."""
    from emkit_shared.model.split_job import run_on_main_process

    def print_rows(resolved_options: T) -> None:
        for row in compute_rows(resolved_options):
            emit_row(row)

    run_on_main_process(options, print_rows)
