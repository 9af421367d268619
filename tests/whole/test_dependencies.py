"""Tests that each package declares the libraries it imports, either directly or through an extra of emkit-shared."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from commands import ROOT

# Maps a module to the dependency that installs it. Each GPU build of torch installs its own Triton version.
INSTALLED_BY = {"triton": "torch"}


def read_declared_packages(directory, extras=None):
    project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
    optional = project.get("optional-dependencies", {})
    lines = project["dependencies"] + [
        line for extra in (optional if extras is None else extras) for line in optional[extra]
    ]
    names = {project["name"]}
    for requirement in map(Requirement, lines):
        names |= (
            read_declared_packages(ROOT / "shared", requirement.extras)
            if requirement.name == "emkit-shared"
            else {requirement.name}
        )
    return set(map(canonicalize_name, names))


def find_imported_modules(directory):
    nodes = [node for path in (directory / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {module.partition(".")[0] for module in modules} - sys.stdlib_module_names


@pytest.fixture(scope="module")
def distributions_by_module():
    return packages_distributions()


@pytest.mark.parametrize(
    "directory", [ROOT / "shared", *sorted((ROOT / "tools").iterdir())], ids=lambda path: path.name
)
def test_every_imported_library_is_a_declared_dependency(directory, distributions_by_module):
    names, modules = (
        read_declared_packages(directory),
        {INSTALLED_BY.get(module, module) for module in find_imported_modules(directory)},
    )
    for module in modules:
        assert names & set(map(canonicalize_name, distributions_by_module.get(module, [module]))), module
