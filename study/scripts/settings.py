"""Merges a study's settings. Highest precedence first: Make's command line, SETTINGS files, saved values, defaults.

Earlier runs save their values in STUDY/remembered.mk. The defaults are in settings.mk.
"""

import os
import re
from pathlib import Path

from flags import find_new_text
from makefile import Variable, escape_text, evaluate_makefile

from emkit_shared.pipe.errors import UserError

_DEFAULTS_TEXT = (Path(__file__).parents[1] / "settings.mk").read_text()
SETTING_NAMES = re.findall(r"^(?!STUDY )([A-Z][A-Za-z_.]*) =", _DEFAULTS_TEXT, re.MULTILINE)
# The tools' environment variables that are saved with a study's settings and restored on later runs.
TOOL_VARIABLES = ["EMKIT_MODEL", "EMKIT_DEVICE", "EMKIT_CATALOG"]
REMEMBERED_NAMES = [*SETTING_NAMES, *TOOL_VARIABLES]
# A suffix added to each default value, to detect how the user's SETTINGS files assign it: `=` removes the suffix, and
# `+=` appends text after it. The suffix is an undefined Make variable, so it expands to nothing.
_MARKER = "$(is_default)"
# The value given to Make's automatic variables, such as $@, so that validation can detect settings that use them. Each
# is set to PLACEHOLDER/PLACEHOLDER, so that $(@D) and $(@F) contain the placeholder too.
AUTOMATIC_PLACEHOLDER = "<automatic-variable>"
_AUTOMATIC_ASSIGNMENTS = [f"{name} := {AUTOMATIC_PLACEHOLDER}/{AUTOMATIC_PLACEHOLDER}" for name in "@<*^"]
_FIND_SETTINGS_FILES = """
.paths := $(wildcard $(SETTINGS))
.missing := $(foreach path,$(SETTINGS),$(if $(wildcard $(path)),,$(path)))
"""


class Settings:
    """Holds the Make variables defined by settings.mk, the SETTINGS files, and any lines later passed to `evaluate`."""

    def __init__(self) -> None:
        self._text = ""
        self.evaluate("include study/common.mk study/settings.mk", *_AUTOMATIC_ASSIGNMENTS, _FIND_SETTINGS_FILES)
        self.defaults = self.variables
        self.command_line_names = [name for name in self.defaults if self.defaults[name].origin == "command line"]
        if missing_paths := self[".missing"].split():
            raise UserError(f"SETTINGS names {missing_paths[0]}, which is not a file.")
        marked_defaults = [f"{name} = {self.defaults[name].definition}{_MARKER}" for name in SETTING_NAMES]
        self.evaluate(*marked_defaults, "include $(SETTINGS)")
        self.paths = [Path(path) for path in self[".paths"].split()]
        self.user_defined_names = [name for name in self.variables if self.defaults[name].origin == "undefined"]
        # The names of the settings that the user assigned, in a SETTINGS file or on the command line.
        self.explicit_names = [name for name in REMEMBERED_NAMES if _is_explicit(self.variables[name])]
        self.directory = _normalize_directory(self["STUDY"])
        remembered = Path(self.directory, "remembered.mk")
        self.stored_lines = os.fsdecode(remembered.read_bytes()).split("\n") if remembered.exists() else []
        # True for a study created by emkit 0.1.0, which saved only hashes of its settings (in .settings/), not values.
        self.lacks_stored_settings = not self.stored_lines and Path(self.directory, ".settings").exists()

    def __getitem__(self, name: str) -> str:
        return self.variables[name].value

    def evaluate(self, *lines: str) -> None:
        """Append `lines` to the accumulated makefile text, run Make on it, and update `variables` and `environment`."""
        self._text += "".join(f"{line}\n" for line in lines)
        patterns = [*SETTING_NAMES, "STUDY", "GOAL", "REPLACE", "COMMANDS", "EMKIT_%", "addition.%"]
        self.variables, self.environment = evaluate_makefile(self._text, patterns)

    def merge_stored(self) -> None:
        """Restore the saved value of each setting that the user did not assign. A user's `+=` appends to that value."""
        # Insert `$()` so that Make keeps a saved value's leading space, which `+=` on an empty default produces. Losing
        # the space would change the stage's hash and rerun the stage.
        stored = [re.sub(r"^([\w.]+ =)  +", r"\1 $() ", line) for line in self.stored_lines]
        if self.lacks_stored_settings:
            stored = ["include study/settings-0.1.0.mk"]
        definitions = {name: self.variables[name].definition for name in REMEMBERED_NAMES}
        additions = {
            name: definitions[name].replace(self.defaults[name].definition + _MARKER, "")
            for name in self.explicit_names
            if stored and _MARKER in definitions[name]
        }
        assigned_names = [name for name in (*self.explicit_names, *self._list_reset_names()) if name not in additions]
        self.evaluate(
            f"override STUDY := {self.directory}",
            *stored,
            *(f"{name} = {definitions[name]}" for name in assigned_names),
            *(f"addition.{name} = {text}" for name, text in additions.items()),
        )
        for name in additions:
            if text := find_new_text(name, self[name], self[f"addition.{name}"]):
                self.evaluate(f"{name} += {escape_text(text)}")

    def _list_reset_names(self) -> list[str]:
        """Return the settings whose saved values must be discarded, because they conflict with a new assignment.

        For example, assigning TEACHER discards a saved DATA, since the two are mutually exclusive.
        """
        names = ["DATA", "TEACHER"] if self["DATA"] or self["TEACHER"] else []
        names += ["GPUS", "LAUNCHER"] if self["GPUS"] or self["LAUNCHER"] else []
        if "ANSWERS" in self.explicit_names and f"ANSWERS = {self['ANSWERS']}" not in self.stored_lines:
            names += ["PREFIX_ANSWERS", "TEACHER_ANSWERS", "BASELINE_ANSWERS"]
        return names

    def format_remembered_lines(self) -> list[str]:
        """Return the Make assignments that save the settings for later runs, in remembered.mk.

        Default values are saved unexpanded, so that a default such as STEPS still changes when PROTOCOL changes.
        """
        lines = []
        for name in REMEMBERED_NAMES:
            variable, default = self.variables[name], self.defaults[name]
            is_default = default.origin == "file" and variable.definition == default.definition
            is_literal = name in self.explicit_names and not is_default
            text = escape_text(variable.value) if is_literal else variable.definition.replace(_MARKER, "")
            lines.append(f"{name} = {text}")
        return lines


def _is_explicit(variable: Variable) -> bool:
    return variable.origin != "undefined" and not variable.definition.rstrip().endswith(_MARKER)


def _normalize_directory(study: str) -> str:
    """Return the path `study` in the form that Make uses for targets. Raise UserError if Make cannot use it."""
    directory = study.strip().removesuffix("/").removeprefix("./")
    if directory.startswith("~/"):
        directory = os.environ.get("HOME", "") + directory[1:]
    if not re.fullmatch(r"(?:[\w./+@-]|[^\x00-\x7f])+", directory):
        raise UserError(
            "Make cannot name files with spaces or punctuation other than _ . + @ -, so STUDY must be a path without "
            "any, such as a link under runs/."
        )
    return directory
