"""Evaluates Make syntax by running Make, and escapes text for Make and for the shell."""

import os
import re
import subprocess
import sys
import uuid
from collections import defaultdict
from dataclasses import dataclass

# A makefile fragment that prints each variable's name, origin, flavor, unexpanded text and value, and then a recipe's
# environment. It expands only variables that match {patterns}, since expansion can have side effects.
_PRINT_VARIABLES = """
$(foreach .name,$(.VARIABLES),$(info {separator}$(.name){separator}$(origin $(.name)){separator}$(flavor $(.name))\
{separator}$(value $(.name)){separator}$(if $(filter {patterns},$(.name)),$($(.name))){separator}))
.print-environment:
\t@bash -c 'for name in $$(compgen -e); do printf "\\0%s=%s" "$$name" "$${{!name}}"; done'
"""


@dataclass(frozen=True)
class Variable:
    # The result of Make's $(origin), such as "file" or "command line".
    origin: str = "undefined"
    # Unexpanded text such that `NAME = definition` reproduces the variable.
    definition: str = ""
    value: str = ""


def evaluate_makefile(text: str, patterns: list[str]) -> tuple[dict[str, Variable], dict[str, str]]:
    """Return the variables that the makefile `text` defines, and the environment that its recipes get.

    A recursively expanded variable (`=`) gets an empty `value` unless its name matches one of `patterns`. Make reads
    the user's command-line assignments from MAKEFLAGS.
    """
    separator = uuid.uuid4().hex
    text += _PRINT_VARIABLES.format(separator=separator, patterns=" ".join(patterns))
    command = [os.environ["MAKE"], "--no-print-directory", "-f", "-", ".print-environment"]
    result = subprocess.run(command, input=os.fsencode(text), stdout=subprocess.PIPE)
    if result.returncode:
        # Exit without a message, because Make has already printed its error.
        sys.exit(1)
    output, *environment = os.fsdecode(result.stdout).split("\0")
    variables: dict[str, Variable] = defaultdict(Variable)
    for name, origin, flavor, raw, value in re.findall(f"{separator}(.*?)" * 5 + separator, output, re.DOTALL):
        if flavor == "simple":
            variables[name] = Variable(origin, escape_text(raw), raw)
        else:
            variables[name] = Variable(origin, _escape_line(raw), value)
    return variables, dict(entry.split("=", 1) for entry in environment)


def escape_text(text: str) -> str:
    """Return the right-hand side of a Make assignment whose value is `text`."""
    return _escape_line(text.replace("$", "$$"))


def _escape_line(text: str) -> str:
    """Escape #, newlines and a trailing backslash for a Make assignment. Leave `$(...)` references unchanged."""
    return text.replace("#", "$(hash)").replace("\n", "$(newline)") + ("$()" if text.rstrip().endswith("\\") else "")


def quote_word(text: str) -> str:
    """Return `text` as one shell word. Like `quote` in common.mk, and unlike `shlex.quote`, this always adds quotes."""
    return "'" + text.replace("'", "'\\''") + "'"
