"""Tests that every click option is read by its command, and that every settings dataclass field has an option.

Commands forward their options as a dict keyed by parameter name. Renaming only the option or only the field would
silently disable the option. These tests parse the source of each callback and of each function that receives the dict.
"""

import ast
import importlib
import inspect
import textwrap
from dataclasses import dataclass, field, fields, is_dataclass

import click
import pytest

from emkit_shared.pipe.cli import build_options

TOOLS = ("sft", "prefix", "sample", "judge", "stats", "probe", "logprob")
# Maps each command to the settings fields that intentionally have no option, and so keep their defaults.
DEFAULTED_FIELDS = {
    "prefix train": {"allow_other_model"},
    "sample": {"split_model"},
    "probe direction": {"mix_conditions"},
    "probe shift": {"mix_conditions"},
    **{f"stats {name}": {"axis_fields"} for name in ("summary", "loo", "compare", "plot")},
    **{f"stats {name}": {"axis_fields", "metrics"} for name in ("gate", "report")},
    "stats agree": {"axis_fields", "separate_seeds"},
    "stats show": {"axis_fields", "metrics", "separate_seeds", "cluster"},
}


def list_commands():
    """Return a mapping from each command's full name, such as `prefix train`, to its click command."""
    commands = {"judge fit": importlib.import_module("emkit_judge.cli").fit}
    for tool in TOOLS:
        main = importlib.import_module(f"emkit_{tool}.cli").main
        subcommands = main.commands if isinstance(main, click.Group) else {}
        commands |= {f"{tool} {name}": command for name, command in subcommands.items()} or {tool: main}
    return commands


COMMANDS = list_commands()


@dataclass
class Bindings:
    """The option names that a command reads, grouped by how: as a parameter, a dataclass field or a dict key."""

    parameters: set[str] = field(default_factory=set)
    dataclass_fields: set[str] = field(default_factory=set)
    # Keys that are read from the options dict, either directly as in `options["out"]` or by looping over a tuple.
    keys: set[str] = field(default_factory=set)


def resolve_name(node, function, tree):
    """Return the object that the AST `node` refers to in `function`, or None if the name cannot be resolved.

    If an import statement in `tree` (the function's body) defines the name, import that module.
    """
    if isinstance(node, ast.Attribute):
        return getattr(resolve_name(node.value, function, tree), node.attr, None)
    if not isinstance(node, ast.Name):
        return None
    for statement in ast.walk(tree):
        for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
            if (alias.asname or alias.name) == node.id:
                return getattr(importlib.import_module(statement.module), alias.name)
    return (function.__globals__ | inspect.getclosurevars(function).nonlocals).get(node.id)


def is_options_dict(node, dict_name):
    """Return whether the expression `node` is the variable `dict_name`, or a union such as `options | {...}`."""
    if isinstance(node, ast.BinOp):
        return is_options_dict(node.left, dict_name) or is_options_dict(node.right, dict_name)
    return isinstance(node, ast.Name) and node.id == dict_name


def collect_bindings(function, dict_name, bindings):
    """Add to `bindings` the option names that `function` and its callees read from the dict variable `dict_name`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    tree = ast.Module(definition.body, [])
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(ast.Name(name), ast.Constant(key)) if name == dict_name:
                bindings.keys.add(key)
            case ast.Call(ast.Attribute(ast.Name(name), "get" | "pop"), [ast.Constant(key), *_]) if name == dict_name:
                bindings.keys.add(key)
            case ast.comprehension(iter=ast.Tuple(elements)):
                bindings.keys.update(element.value for element in elements if isinstance(element, ast.Constant))
            case ast.comprehension(iter=ast.Name() as constant):
                if isinstance(keys := resolve_name(constant, function, tree), tuple):
                    bindings.keys.update(keys)
            case ast.Call():
                collect_call_bindings(node, dict_name, lambda name: resolve_name(name, function, tree), bindings)


def collect_call_bindings(call, dict_name, resolve, bindings):
    """Add to `bindings` the option names that the AST node `call` reads from the options dict named `dict_name`.

    A call that builds a dataclass reads its fields. A function that receives the dict is searched recursively.
    """
    positions = [index for index, argument in enumerate(call.args) if is_options_dict(argument, dict_name)]
    keywords = [keyword.arg for keyword in call.keywords if is_options_dict(keyword.value, dict_name)]
    if not positions and not keywords and getattr(call.func, "id", None) != "fields":
        return
    callee = resolve(call.func)
    if callee in (build_options, fields):
        bindings.dataclass_fields.update(entry.name for entry in fields(resolve(call.args[0])) if entry.init)
    elif is_dataclass(callee) and None in keywords:
        bindings.dataclass_fields.update(inspect.signature(callee).parameters)
    elif inspect.isfunction(callee) or inspect.ismethod(callee):
        parameters = list(inspect.signature(callee).parameters)
        for name in [*(parameters[index] for index in positions), *keywords]:
            if name is None:
                collect_callback_bindings(callee, bindings)
            else:
                collect_bindings(inspect.unwrap(getattr(callee, "__func__", callee)), name, bindings)


def collect_callback_bindings(callback, bindings):
    """Add to `bindings` the option names that `callback` reads. If it is a wrapper, include the wrapped function."""
    for name, parameter in inspect.signature(callback, follow_wrapped=False).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            collect_bindings(callback, name, bindings)
        else:
            bindings.parameters.add(name)
    if hasattr(callback, "__wrapped__"):
        collect_callback_bindings(callback.__wrapped__, bindings)


def find_mismatches(command):
    """Return the options of `command` that nothing reads, and the dataclass fields that no option sets."""
    bindings = Bindings()
    collect_callback_bindings(command.callback, bindings)
    # Exclude `field_mapping`: the click callback of the FILES argument reads it and stores it in `files`.
    options = {parameter.name for parameter in command.params if parameter.expose_value} - {"field_mapping"}
    unread_options = options - bindings.parameters - bindings.dataclass_fields - bindings.keys
    return unread_options, bindings.dataclass_fields - options


@pytest.mark.parametrize("name", COMMANDS)
def test_every_cli_option_is_read_and_every_settings_field_has_an_option(name):
    unread_options, unset_fields = find_mismatches(COMMANDS[name])
    assert not unread_options, f"`{name}` reads none of these options."
    assert unset_fields == DEFAULTED_FIELDS.get(name, set()), f"`{name}` has no option for these fields."


def test_binding_check_reports_a_cli_option_whose_name_differs_from_its_dataclass_field():
    @dataclass
    class Settings:
        learning_rate: float = 0.1

    @click.command()
    @click.option("--lr", type=float)
    def train(**options):
        build_options(Settings, options)

    assert find_mismatches(train) == ({"lr"}, {"learning_rate"})
