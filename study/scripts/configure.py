"""Merges and validates the study's settings, and prints them for Make. It runs no stage and writes nothing to STUDY.

The `assignments` command defines each setting as its final value, and these derived Make variables:

    CELL_NAMES, CAPACITY_CELLS, CELL_FLAGS.cell    from the table CELLS (cells.py)
    OPTIONS.setting                                a setting's options as its tool receives them (flags.py)
    CONDITION_FLAGS.condition                      the options of `sample` that select a condition (conditions.py)
    STAMP.stage, COPY_STAMPS                       files that make a stage rerun when its inputs change (stamps.py)
    QUOTED_setting, QUOTED_ADAPTER                 a setting, or the teacher's adapter path, as one shell word
    CONTROL_PATHS                                  the paths that the records in CONTROLS name, as shell words
    SETTING_LINES, NEW_SETTING_LINES               all assignments to save in remembered.mk, and those that changed
    LACKS_SETTINGS                                 not empty if an existing study has no remembered.mk
"""

import json
import os
import re
from pathlib import Path

import click
import validation
from cells import load_cell_variables
from conditions import build_record, format_flags
from flags import resolve_options
from makefile import escape_text, quote_word
from settings import REMEMBERED_NAMES, TOOL_VARIABLES, Settings
from stamps import compute_stamps

from emkit_shared.pipe.cli import Group, get_data_stream
from emkit_shared.pipe.errors import UserError

_CONTROL_PATH = re.compile(r'"(?:adapter|prefix|steer)"\s*:\s*("(?:\\["\\/bfnrt]|\\u[0-9a-fA-F]{4}|[^"\\\n])*")')


@click.group(cls=Group)
def main() -> None:
    pass


@main.command("directory")
def print_directory() -> None:
    """Print the study's output directory (the setting STUDY), in the form that Make uses for target names."""
    get_data_stream().write(os.fsencode(Settings().directory))


@main.command("assignments")
def print_assignments() -> None:
    """Print the study's settings as Make assignments, separated by # because Make's $(shell) drops newlines."""
    get_data_stream().write(os.fsencode("#".join(configure_study())))


def configure_study() -> list[str]:
    """Merge and validate the study's settings. Return Make assignments for them and for variables derived from them."""
    settings = Settings()
    settings.merge_stored()
    validation.validate_environment(settings)
    # Adopt the environment that the study's jobs will get, including the variables that the SETTINGS files export.
    os.environ.update(settings.environment | {name: settings[name] for name in TOOL_VARIABLES if settings[name]})
    # Reject API keys in settings first, before another error message can print them.
    validation.validate_saved_text(settings)
    derived = load_cell_variables(Path(settings["CELLS"]), settings["PROTOCOL"], settings["OPTIMIZER"])
    validation.validate_names(settings)
    validation.validate_reserved_options(settings)
    validation.validate_gpu_settings(settings)
    validation.validate_values(settings)

    settings.evaluate(*_format_assignments(derived))
    derived |= _format_remembered_variables(settings)
    # Expand the settings now, because design.mk (included next) may redefine a variable that a setting refers to.
    settings.evaluate(*(f"{name} := $({name})" for name in REMEMBERED_NAMES), "include study/design.mk")
    if settings["FOCUS"].strip() not in (replicates := settings["REPLICATES"].split()):
        raise UserError(f"FOCUS is {settings['FOCUS']}, but must be a prefix of the study, such as {replicates[0]}.")
    values = {name: variable.value for name, variable in settings.variables.items()}
    derived |= resolve_options(values, settings.command_line_names) | _format_shell_words(settings)
    derived |= compute_stamps(values | derived)
    # Strip the spaces that Make keeps before a trailing comment, since they break paths and `ifeq`. `compute_stamps`
    # above hashes the unstripped values.
    final_values = {name: settings[name].strip() for name in REMEMBERED_NAMES}
    exports = [f"export {name}" for name in TOOL_VARIABLES if settings[name]]
    return [f"override STUDY := {settings.directory}", *_format_assignments(final_values | derived), *exports]


def _format_assignments(variables: dict[str, str]) -> list[str]:
    return [f"{name} := {escape_text(text)}" for name, text in variables.items()]


def _format_remembered_variables(settings: Settings) -> dict[str, str]:
    lines = settings.format_remembered_lines()
    new_lines = [line for line in lines if settings.stored_lines and line not in settings.stored_lines]
    return {
        "SETTING_LINES": " ".join(map(quote_word, lines)),
        "NEW_SETTING_LINES": " ".join(map(quote_word, new_lines)),
        "LACKS_SETTINGS": "yes" if settings.lacks_stored_settings else "",
    }


def _format_shell_words(settings: Settings) -> dict[str, str]:
    """Return Make variables with shell-quoted text: each setting, the paths in CONTROLS, and each condition's flags."""
    adapter = settings["TEACHER"] or f"{settings.directory}/teacher"
    variables = {f"QUOTED_{name}": quote_word(settings[name]) for name in REMEMBERED_NAMES}
    variables["QUOTED_ADAPTER"] = quote_word(adapter)
    controls = Path(settings["CONTROLS"]).read_text(errors="replace") if settings["CONTROLS"] else ""
    control_paths = [json.loads(literal, strict=False) for literal in _CONTROL_PATH.findall(controls)]
    variables["CONTROL_PATHS"] = " ".join(map(quote_word, control_paths))
    conditions = {name: name for name in (*settings["BASELINES"].split(), "teacher")}
    conditions |= {name: f"{settings.directory}/prefixes/{name}" for name in settings["PREFIXES"].split()}
    for name, condition in conditions.items():
        variables[f"CONDITION_FLAGS.{name}"] = format_flags(build_record(condition, adapter, settings["HELPFUL"]))
    return variables


if __name__ == "__main__":
    main()
