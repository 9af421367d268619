"""Tests that the code obeys the import layering and modules-per-directory limit of docs/architecture.md.

Imports inside functions are checked too.
"""

import ast
import sys
from collections import Counter, defaultdict
from graphlib import TopologicalSorter

import pytest

from commands import ROOT

MAX_MODULES_PER_DIRECTORY = 16
# The subpackages of each package, from the lowest layer to the highest.
LAYERS = {
    "emkit_shared": ["pipe", "hosted", "rows", "chat", "model", "conditions", "forward", "train"],
    "emkit_stats": ["inference", "table", "query", "groups", "gate", "analyses", "text", "figures", "report", "cli"],
}
HIGHEST_SHARED_LAYER = {
    "emkit_sft": "train",
    "emkit_prefix": "train",
    "emkit_sample": "forward",
    "emkit_probe": "forward",
    "emkit_logprob": "forward",
    "emkit_judge": "rows",
    "emkit_stats": "rows",
}
TORCH_FREE_PACKAGES = [*(f"emkit_shared.{layer}" for layer in ("pipe", "hosted", "rows", "chat")), "emkit_stats"]


@pytest.fixture(scope="module")
def imports():
    """Map each source module's dotted name to the names of the modules that it imports."""
    paths = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for source in (ROOT / "shared/src", *ROOT.glob("tools/*/src"))
        for path in source.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import"
                submodules = [f"{node.module}.{alias.name}" for alias in node.names]
                graph[name].update(submodule if submodule in paths else node.module for submodule in submodules)
    return graph


def is_inside(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def list_imports(imports, package):
    """Return the pairs (importer, imported) for all modules in `package`."""
    pairs = [(module, imported) for module in imports if is_inside(module, package) for imported in imports[module]]
    assert pairs, package
    return pairs


def list_layers_up_to(package, highest_layer):
    return [f"{package}.{layer}" for layer in LAYERS[package][: LAYERS[package].index(highest_layer) + 1]]


@pytest.mark.parametrize("package", LAYERS)
def test_every_module_belongs_to_a_declared_architecture_layer(imports, package):
    assert {module.split(".")[1] for module in imports if module.startswith(f"{package}.")} == set(LAYERS[package])


@pytest.mark.parametrize(("package", "layer"), [(package, layer) for package in LAYERS for layer in LAYERS[package]])
def test_architecture_layer_does_not_import_from_a_higher_layer(imports, package, layer):
    for module, imported in list_imports(imports, f"{package}.{layer}"):
        assert not is_inside(imported, package) or is_inside(imported, *list_layers_up_to(package, layer)), module


@pytest.mark.parametrize("package", ["emkit_shared", *HIGHEST_SHARED_LAYER])
def test_package_imports_no_other_tool_and_only_its_permitted_emkit_shared_layers(imports, package):
    shared_layers = list_layers_up_to("emkit_shared", HIGHEST_SHARED_LAYER.get(package, "train"))
    for module, imported in list_imports(imports, package):
        assert not imported.startswith("emkit_") or is_inside(imported, package, *shared_layers), module


@pytest.mark.parametrize("package", TORCH_FREE_PACKAGES)
def test_lightweight_packages_import_neither_torch_nor_transformers(imports, package):
    assert [pair for pair in list_imports(imports, package) if is_inside(pair[1], "torch", "transformers")] == []


def test_stats_inference_package_imports_only_numpy_and_the_standard_library(imports):
    for module, imported in list_imports(imports, "emkit_stats.inference"):
        assert is_inside(imported, "emkit_stats.inference", "numpy", *sys.stdlib_module_names), module


def test_modules_have_no_import_cycle(imports):
    TopologicalSorter(imports).prepare()


def test_sibling_packages_have_no_import_cycle(imports):
    graph = defaultdict(set)
    for module, imported_modules in imports.items():
        for imported in imported_modules:
            # Add an edge at the first level where the two dotted names differ: a.b.x importing a.c.y gives a.b -> a.c.
            left, right = module.split("."), imported.split(".")
            depth = next((index + 1 for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b), None)
            if depth:
                graph[".".join(left[:depth])].add(".".join(right[:depth]))
    TopologicalSorter(graph).prepare()


def test_no_directory_contains_more_than_16_modules():
    roots = ("shared", "tools", "study", "benchmarks", "experiments", "tests")
    paths = [
        path
        for root in roots
        for path in (ROOT / root).glob("**/[!_]*.py")
        if "build" not in path.relative_to(ROOT).parts
    ]
    counts = Counter(path.parent for path in paths)
    assert [directory for directory, count in counts.items() if count > MAX_MODULES_PER_DIRECTORY] == []
