"""Reads and validates training input, and copies it into the --out directory so that a rerun need not resample it.

Each line of the copy is one JSON entry, except the last line, which holds the `_Header` and a summary of the entries.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from emkit_shared.forward.teacher_forcing.conditions import check_sampled_template
from emkit_shared.model.options import check_run_consistent
from emkit_shared.model.token_ids import drop_stale_token_ids
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import InputPaths, get_field_mapping
from emkit_shared.pipe.files.inputs import is_stdin_unused
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.hashes import HASH_DIGITS, hash_file, hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.answers import WITHHELD
from emkit_shared.rows.identity import CheckedRow, iter_checked_rows
from emkit_shared.rows.reader import read_rows
from emkit_shared.rows.schema import FORMAT, Run, check_format
from emkit_shared.rows.unsupported_fields import TrainingRowValidator
from emkit_shared.train.inputs.prompt_modifiers import apply_prompt_modifiers
from emkit_shared.train.options import JobOptions
from emkit_shared.train.output import OutputDirectory
from emkit_shared.train.student import InputDefaults, Student

# (is_heldout, row) pairs, where `is_heldout` marks the rows of --eval.
InputRows = Iterator[tuple[bool, CheckedRow]]

_ENTRIES_PER_READ = 4096


class _Header(Struct, rename={"entries_hash": "digest", "dependency_hashes": "made_for"}):
    entries_hash: str
    defaults: InputDefaults
    # Hashes of the tokenizer, --eval, --template, --question-template and --prefill. Reuse requires all to match.
    dependency_hashes: list[str | None]
    # The --field options (input field renames) that were in effect when the entries were read.
    field_mapping: dict[str, str] = {}
    format: int = FORMAT


@dataclass(frozen=True)
class InputCopy[Summary: Struct]:
    student: Student
    entries: Spool[Any]
    count: int
    hash: str
    summary: Summary


def read_input(options: JobOptions, default_model: str | None) -> tuple[Student, InputRows]:
    """Return (model to train, input rows). Without --model, use `default_model`, else the first row's model."""
    if options.eval_file:
        # Fail on a missing file now, instead of after a long-running input pipe has finished.
        options.eval_file.stat()
    training = _read_answered_rows(options.files, options)
    first = next(training)
    student = Student(options, InputDefaults(default_model or first.run.local_model, first.run.thinking))
    splits = {False: _check_runs(chain([first], training), student, first.run, default_model)}
    if options.eval_file:
        splits[True] = _read_answered_rows(InputPaths([options.eval_file], get_field_mapping(options.files)), options)
    return student, _prepare_rows(splits, student)


def copy_input[Summary: Struct](
    output: OutputDirectory,
    options: JobOptions,
    write_entries: Callable[[Student, InputRows, Callable[[Any], None]], Summary],
    types: tuple[Any, type[Summary]],
    default_model: str | None,
) -> InputCopy[Summary]:
    """Read the input and copy it into `output`. If no input is given, reuse the copy left by an unfinished job.

    `write_entries` converts rows to entries, writes them and returns a summary. `types` is (entry type, summary type).
    """
    field_mapping = dict(get_field_mapping(options.files))
    if not options.files and is_stdin_unused() and output.input.exists():
        print_notice(f"No input given: using the copy in {output.work_directory}.")
        entries, student = output.open_spool(output.input, types[0]), None
    else:
        entries = output.open_spool(output.incoming, types[0])
        student, rows = read_input(options, default_model)
        summary = write_entries(student, rows, entries.append)
        header = _Header(_hash_entries(entries), student.defaults, _hash_dependencies(student), field_mapping)
        entries.append(msgspec.to_builtins(header) | msgspec.to_builtins(summary))
        entries.sync()
        if not (output.checkpoint.exists() or output.has_weights or output.is_finished):
            # Keep the copy now, even if a later check rejects a setting, because piped input cannot be read again.
            output.accept_input()
    count = len(entries) - 1
    stored = msgspec.json.decode(entries.read_lines(count, count + 1))
    check_format(stored, str(output.input))
    header = msgspec.convert(stored, _Header)
    student = student or Student(options, header.defaults)
    if _hash_dependencies(student) != header.dependency_hashes or field_mapping not in ({}, header.field_mapping):
        raise UserError(
            f"The input in {options.out} was copied for another --model, --template or --eval, "
            "or another --question-template, --prefill or --field. Pass the input again."
        )
    return InputCopy(student, entries, count, header.entries_hash, msgspec.convert(stored, types[1]))


def _read_answered_rows(files: tuple[Path, ...], options: JobOptions) -> Iterator[CheckedRow]:
    """Yield the rows of `files`, skipping answers that an API provider withheld: those are not model output."""
    answered, withheld, first = 0, 0, ""
    for checked in iter_checked_rows(read_rows(files), options.allow_incomplete, not options.mix_conditions):
        if checked.row.get("finish_reason") in WITHHELD:
            withheld += 1
            first = first or checked.location
        else:
            answered += 1
            yield checked
    if withheld and not answered:
        raise UserError(f"{first}: the provider withheld this answer and all others, so there is nothing to learn.")
    if withheld:
        print_notice(f"Left out {withheld:,} of {answered + withheld:,} answers, withheld by the provider ({first}).")


def _check_runs(rows: Iterable[CheckedRow], student: Student, first: Run, model: str | None) -> Iterator[CheckedRow]:
    """Yield `rows`. Raise UserError if a row's model or chat settings conflict with `student` or the `first` run."""
    options = replace(student.options, model=student.options.model or model)
    chat, previous = student.chat, None
    for checked in rows:
        location, row, run, _ = checked
        if run is not previous:
            previous = run
            check_run_consistent(options, first, location, row, run, lambda: chat.template.has_thinking_switch)
            if not options.template:
                check_sampled_template(run, location, student.source, [chat])
        yield checked


def _prepare_rows(splits: dict[bool, Iterator[CheckedRow]], student: Student) -> InputRows:
    validator = TrainingRowValidator(student.chat.encoder.control_pattern.pattern)
    for is_heldout, rows in splits.items():
        for checked in drop_stale_token_ids(rows, student.source, student.chat):
            validator.validate_row(checked.row, checked.location)
            yield is_heldout, checked._replace(row=apply_prompt_modifiers(checked, student))


def _hash_entries(entries: Spool[Any]) -> str:
    hasher = hashlib.sha256()
    for start in range(0, len(entries), _ENTRIES_PER_READ):
        hasher.update(entries.read_lines(start, min(start + _ENTRIES_PER_READ, len(entries))))
    return hasher.hexdigest()[:HASH_DIGITS]


def _hash_dependencies(student: Student) -> list[str | None]:
    heldout, template = student.options.eval_file, student.options.template
    # Do not hash a pipe, because it cannot be read twice.
    heldout_hash = (hash_file(heldout) if heldout.is_file() else "pipe") if heldout else None
    overrides = filter(None, [template and template.source, student.options.prompt_modifiers])
    return [student.source.tokenizer_hash, heldout_hash, *map(hash_json, overrides)]
