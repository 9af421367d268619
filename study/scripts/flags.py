"""Parses and merges study settings that hold command-line options, such as TRAIN_FLAGS.

Quotes and `$VARIABLE` references are preserved for the shell to expand.
"""

import importlib
import re
from collections import Counter
from dataclasses import dataclass

import click

from emkit_shared.pipe.errors import UserError

_SHELL_WORD = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\S)+""")
_OPTION_NAME = re.compile(r"--[a-z][\w-]*(?==|$)|-[a-z]")
# Maps each setting to the command that receives its options.
COMMANDS = {
    "SFT_FLAGS": "sft",
    "TRAIN_FLAGS": "prefix train",
    "SEARCH_FLAGS": "prefix search",
    "QUANTIZE_FLAGS": "prefix quantize",
    "COMPOSE_FLAGS": "prefix compose",
    "CAPABILITY_FLAGS": "logprob",
    "JUDGE_FLAGS": "judge",
    "TRAIT_JUDGE_FLAGS": "judge",
    "FIT_FLAGS": "judge fit",
    "DIRECTION_FLAGS": "probe direction",
    "GATE_FLAGS": "stats gate",
    "PROPOSER": "sample",
}
_LIST_SETTINGS = ("SEEDS", "GPUS", "POOL_SHARDS", "ALPHA", "SEARCH_LENGTHS", "SOURCES")


@dataclass(frozen=True)
class Option:
    # The flag without a `no-` prefix, so that `--compile` and `--no-compile` have the same name.
    name: str
    # The flag and its values, as written.
    text: str


def split_options(text: str) -> list[Option]:
    """Split `text` into options, each a flag with its values. Words before the first flag form an option named ""."""
    options: list[Option] = []
    for word in _SHELL_WORD.findall(text):
        flag = _OPTION_NAME.match(word)
        if flag or not options:
            options.append(Option(re.sub("^--no-", "--", flag[0]) if flag else "", word))
        else:
            options[-1] = Option(options[-1].name, f"{options[-1].text} {word}")
    return options


def join_options(options: list[Option]) -> str:
    return " ".join(option.text for option in options)


def load_command(words: list[str]) -> tuple[click.Command, list[str]]:
    """Return the click command that the command line `words` invokes, and the arguments after the command's name."""
    tool, *arguments = words
    module = importlib.import_module(f"emkit_{tool}.cli")
    if isinstance(module.main, click.Group):
        return module.main.commands[arguments[0]], arguments[1:]
    if (tool, *arguments[:1]) == ("judge", "fit"):
        return module.fit, arguments[1:]
    return module.main, arguments


def find_overridden_indices(setting: str, options: list[Option]) -> list[int]:
    """Return the index of each single-valued option that occurs again later in `options`."""
    names = [option.name for option in options]
    indices = [index for index, name in enumerate(names) if name in names[index + 1 :]]
    # Return early if no option repeats, because `load_command` takes 0.2 s.
    if not indices:
        return []
    command, _ = load_command(COMMANDS[setting].split())
    repeatable = {flag for parameter in command.params if parameter.multiple for flag in parameter.opts}
    return [index for index in indices if names[index] not in repeatable]


def resolve_options(settings: dict[str, str], command_line_names: list[str]) -> dict[str, str]:
    """Return a Make variable OPTIONS.<setting> for each setting in COMMANDS: its default options, then the user's.

    A repeated single-valued option takes its last value, so `TRAIN_FLAGS += --clip 2` overrides `--clip 1`. For the
    settings in `command_line_names` (assigned on Make's command line), such a repeat raises UserError instead.
    """
    prefix_defaults = f"--eval {settings['STUDY']}/pool/heldout.jsonl"
    if settings["TEACHER"] and not settings["TEMPLATE"]:
        # Force the model's default chat template: an existing pool may have been sampled with the adapter's template.
        prefix_defaults += " --template default"
    defaults = {name: prefix_defaults for name in COMMANDS if COMMANDS[name].startswith("prefix ")}
    defaults |= {"FIT_FLAGS": "--positive teacher", "PROPOSER": f"--max-tokens {settings['PROPOSAL_TOKENS']}"}
    variables = {}
    for name in COMMANDS:
        options = split_options(settings[name])
        if name in command_line_names and (indices := find_overridden_indices(name, options)):
            raise UserError(f"{name} has {options[indices[0]].name} more than once. Keep one value.")
        if name == "TRAIT_JUDGE_FLAGS":
            # Drop --rubric: the judge that scores the probe's trait uses the trait definition file as its rubric.
            options = [option for option in options if option.name != "--rubric"]
        options = [*split_options(defaults.get(name, "")), *options]
        overridden = find_overridden_indices(name, options)
        options = [option for index, option in enumerate(options) if index not in overridden]
        variables[f"OPTIONS.{name}"] = join_options(options)
    return variables


def find_new_text(setting: str, value: str, addition: str) -> str:
    """Return the part of `addition` that the current `value` of `setting` does not already contain.

    Appending only that part makes `setting += addition` idempotent across reruns.
    """
    name = setting.partition(".")[0]
    if name in _LIST_SETTINGS:
        return " ".join(word for word in addition.split() if word not in value.split())
    if name not in COMMANDS and not name.endswith("_FLAGS"):
        return "" if f" {value.strip()}".endswith(f" {addition.strip()}") else addition.strip()
    existing, added = split_options(value), split_options(addition)
    skip_counts = Counter({option.name: _count_overlap(option.name, existing, added) for option in added})
    new_options = []
    for option in added:
        skip_counts[option.name] -= 1
        if skip_counts[option.name] < 0:
            new_options.append(option)
    return join_options(new_options)


def _count_overlap(name: str, existing: list[Option], added: list[Option]) -> int:
    """Return the length of the longest suffix of `existing` that is a prefix of `added`.

    Only the options called `name` are considered in both lists.
    """
    left, right = ([option for option in options if option.name == name] for options in (existing, added))
    return max((count for count in range(1, len(right) + 1) if left[-count:] == right[:count]), default=0)
