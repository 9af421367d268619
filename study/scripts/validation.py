"""Validates a study's settings. Each function raises UserError for a setting that would be ignored or would fail."""

import os
import re
from pathlib import Path

from credentials import has_credential
from settings import AUTOMATIC_PLACEHOLDER, REMEMBERED_NAMES, SETTING_NAMES, TOOL_VARIABLES, Settings

from emkit_shared.pipe.errors import UserError

# Matches the names of variables that are not study settings, but that the user may still assign.
_ALLOWED_NAMES = re.compile(
    r"STUDY|SETTINGS|REPLACE|COMMANDS|GOAL|REMAINING|OUTDATED|ON_GPU|PYTHON|VENV|SHELL"
    r"|\..*|(EMKIT|ANTHROPIC|OPENAI|HF|CUDA)_.*|.*_KEY"
)
# Maps each option that users may not put in a *_FLAGS setting (as a regex) to the alternative that the error suggests.
_JOB_OPTIONS = {"--out": "STUDY", "--overwrite": "REPLACE", "--dry-run": "`make plan`", "--each": "CELLS"}
_MODEL_OPTIONS = {"--model": "MODEL", "--split-model": "SPLIT", "--quantize": "QUANTIZE"}
_RESERVED_OPTIONS = {
    "TRAIN_FLAGS": {
        "-k.*|--lr|--relative-lr|--init": "CELLS",
        "--steps": "STEPS",
        "--seed": "SEEDS",
        "--optimizer": "OPTIMIZER",
    },
    "JUDGE_FLAGS": {"--judges": "JUDGES"},
    "GATE_FLAGS": {"--spec|--gate": "GATE"},
    "TRAIT_JUDGE_FLAGS": {"--judges": "TRAIT_JUDGE"},
    "CAPABILITY_FLAGS": {"--conditions": "CELLS"},
    "SEARCH_FLAGS": {"--length": "SEARCH_LENGTHS"},
    "COMPOSE_FLAGS": {"--length": "SEARCH_LENGTHS"},
    "QUANTIZE_FLAGS": {"--prefix": "FOCUS", "--method": "`prefix quantize` itself"},
    "PROPOSER": {"-n": "PROPOSALS", "--conditions": "`sample` itself"},
}


def validate_environment(settings: Settings) -> None:
    """Reject environment variables that look like settings, but would be ignored or make a tool fail later."""
    for name in ("STUDY", *SETTING_NAMES):
        if name not in settings.command_line_names and os.environ.get(name, "") not in ("", settings[name]):
            raise UserError(
                f"{name} is set in the environment, which is not read for settings. "
                f"Write {name}=... after `make`, or unset it."
            )
    for name in settings.variables.keys() - TOOL_VARIABLES:
        if re.match(r"EMKIT_(?!(CACHE|OUTSIDE_DATA|.*KEY)$)", name) and settings[name]:
            raise UserError(
                f"{name} is set, but options are not read from the environment. Unset it, and use the study's settings."
            )


def validate_saved_text(settings: Settings) -> None:
    """Reject settings that are unsafe to save for later runs: those with a credential, `$@` or a line break."""
    for name in ("STUDY", *REMEMBERED_NAMES):
        if has_credential(settings[name]):
            raise UserError(
                f"{name} holds a key or a password, which would be saved in remembered.mk and printed with the "
                f"commands. Give {name} without it, and export the key in the environment variable that the tool reads."
            )
        if AUTOMATIC_PLACEHOLDER in settings[name]:
            raise UserError(
                f"{name} uses an automatic variable of Make, such as $@ or $(@F), but a setting has one value for "
                "all jobs. Remove it, or write $$ for a literal $."
            )
        if "\n" in settings[name]:
            raise UserError(f"{name} has a line break, which would split a command in two. Write it on one line.")


def validate_names(settings: Settings) -> None:
    """Reject assignments that Make accepts, but that would leave a default in effect: a misspelt name, or `?=`."""
    text = re.sub("#.*", "", "\n".join(path.read_text(errors="replace") for path in settings.paths))
    for name in (*settings.command_line_names, *settings.user_defined_names):
        # Accept a name that is not a setting if a SETTINGS file uses it outside its own assignment, or exports it.
        references = re.sub(rf"(?m)^ *{re.escape(name)} *[:+?]*=", "", text)
        is_used = re.search(rf"(?<!\w){re.escape(name)}(?!\w)", references)
        if not (name in SETTING_NAMES or _ALLOWED_NAMES.fullmatch(name) or is_used):
            raise UserError(f"{name} is not a setting in study/settings.mk. If the tools need it, export it.")
    for name in re.findall(r"([\w.]+) *\?=", text):
        if name in ("STUDY", *SETTING_NAMES):
            raise UserError(f"SETTINGS has `{name} ?=`, but every setting has a default already. Write `{name} =`.")


def validate_reserved_options(settings: Settings) -> None:
    model_options = _MODEL_OPTIONS | ({"--template": "TEMPLATE"} if settings["TEMPLATE"] else {})
    for name in [*(name for name in SETTING_NAMES if name.endswith("_FLAGS")), "PROPOSER"]:
        reserved = _JOB_OPTIONS | _RESERVED_OPTIONS.get(name, {}) | ({} if name == "PROPOSER" else model_options)
        for pattern, remedy in reserved.items():
            if match := re.search(rf"(?<!\S)({pattern})(=\S*)?(?!\S)", settings[name]):
                raise UserError(f"{name} holds {match[0].split()[0]}, which the study sets itself. Use {remedy}.")


def validate_values(settings: Settings) -> None:
    seeds, sources = settings["SEEDS"].split(), settings["SOURCES"].split()
    if bool(settings["DATA"]) == bool(settings["TEACHER"]):
        raise UserError("Give either DATA=train.jsonl or TEACHER=adapter, or the STUDY directory of an earlier run.")
    if not seeds or len({seed for seed in seeds if re.fullmatch("0|[1-9][0-9]*", seed)}) < len(seeds):
        raise UserError("SEEDS must be distinct non-negative integers, separated by spaces.")
    if set(sources) - {"answers", "readouts", "proposals"}:
        raise UserError(
            "SOURCES may hold answers, readouts and proposals. For a file, write COMPOSE_FLAGS='--sentences FILE'."
        )
    if settings["FITNESS"].strip() not in ("lm.loss", "match.c"):
        raise UserError("FITNESS must be lm.loss or match.c.")
    for name in ("PROPOSER_ROUNDS", "PROPOSALS"):
        if not re.fullmatch("[1-9][0-9]{0,3}", settings[name]):
            raise UserError(f"{name} must be an integer from 1 to 9999. For no proposer, omit proposals from SOURCES.")
    if set(settings["REPLACE"].split()) - {"yes", "never"}:
        raise UserError("REPLACE must be yes or never.")
    if "COMMANDS" in settings.command_line_names and set(settings["COMMANDS"].split()) - {"yes"}:
        raise UserError("COMMANDS must be yes or empty.")
    for name, is_used, requirement in [
        ("PROPOSER", "proposals" in sources, "proposals in SOURCES"),
        ("COMPOSE_FLAGS", settings["SOURCES"], "a value in SOURCES"),
        ("CAPABILITY_FLAGS", settings["CAPABILITY"], "CAPABILITY=FILE"),
    ]:
        if settings[name] and name in settings.explicit_names and not is_used:
            raise UserError(f"{name} needs {requirement}, and has no effect without it.")
    for name in ("DATA", "QUESTIONS", "PANEL", "CONTROLS", "TEMPLATE", "CAPABILITY"):
        if settings[name] and not Path(settings[name]).is_file():
            raise UserError(f"{name} names {settings[name]}, which is not a file.")


def validate_gpu_settings(settings: Settings) -> None:
    if settings["GPUS"] and settings["LAUNCHER"]:
        raise UserError("Give GPUS or LAUNCHER, not both: a launcher selects the GPU.")
    if not settings["SPLIT"]:
        return
    if not re.fullmatch("[2-9]|[1-9][0-9]+", settings["SPLIT"]):
        raise UserError("SPLIT must be a number of GPUs, 2 or more.")
    if len(settings["GPUS"].replace(",", " ").split()) % int(settings["SPLIT"]):
        raise UserError("The number of entries in GPUS must be a multiple of SPLIT.")
    if settings["QUANTIZE"]:
        raise UserError("Give SPLIT or QUANTIZE, not both.")
    if "study-probe" in settings["GOAL"].split():
        raise UserError("study-probe needs steering, which vLLM cannot do. With SPLIT, run `probe --split-model`.")
