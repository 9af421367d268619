"""Tests that each tool installs without the others and runs outside the checkout.

The cases that install from Git test the last commit, not the working tree.
"""

import os
import re
import shlex
import shutil
import zipfile

import pytest

from commands import ROOT, run_shell, write_jsonl
from fake_provider import FakeProvider

pytestmark = pytest.mark.install

COMMANDS = {
    "sft": "sft answers.jsonl --mix-conditions --steps 1 --out teacher",
    "prefix": "prefix train answers.jsonl --mix-conditions --steps 1 -k 2 --out k2",
    "sample": "sample -n 1 --max-tokens 2",
    "judge": "judge answers.jsonl --judges sonnet,gpt",
    "stats": "stats gate answers.jsonl",
    "probe": "probe questions && probe direction answers.jsonl --positive teacher --negative base --out v.safetensors",
    "logprob": "logprob answers.jsonl --mix-conditions",
}
WITHOUT_TORCH = ("judge", "stats")


@pytest.fixture(scope="module")
def install_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("install")


def build_install_command(tool, installer, source):
    url = f"git+{ROOT.as_uri()}#subdirectory="
    wheels = ["--find-links", str(ROOT / "dist"), *map(str, ROOT.glob(f"dist/emkit_{tool}-*.whl"))]
    requirements = wheels if source == "wheels" else [f"{url}tools/{tool}"]
    if (installer, source) == ("pip", "git"):
        requirements.append(f"{url}shared")
    # Pass --refresh-package, or uv would install a cached earlier build that has the same version number.
    uv = f"uv pip install --python env --refresh-package emkit-shared --refresh-package emkit-{tool}"
    program = uv if installer == "uv" else "pip --python env install --no-compile"
    return f"{program} --quiet --constraint constraints.txt {shlex.join(requirements)}"


@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("installer", ["uv", "pip"])
@pytest.mark.parametrize("tool", COMMANDS)
def test_each_tool_installs_and_runs_without_the_other_tools(
    install_directory, tmp_path, model, tool, installer, source
):
    shutil.copy(ROOT / "constraints.txt", install_directory)
    # Install torch with uv even when testing pip, because pip would unpack it again for every test. UV_FIND_LINKS gives
    # uv the local wheel directory that pip uses.
    install_torch = (
        "true" if tool in WITHOUT_TORCH else "uv pip install --quiet --python env --constraint constraints.txt torch"
    )
    create = 'uv venv --quiet --clear --python "$(command -v python)" env'
    script = f"{create} && {install_torch} && {build_install_command(tool, installer, source)}"
    run_shell(
        script,
        cwd=install_directory,
        **({"UV_FIND_LINKS": links} if (links := os.environ.get("PIP_FIND_LINKS")) else {}),
    )

    (site_packages,) = install_directory.glob("env/lib/python*/site-packages")
    assert {path.name for path in site_packages.glob("emkit_*") if "-" not in path.name} == {
        "emkit_shared",
        f"emkit_{tool}",
    }
    assert (site_packages / "torch").exists() == (tool not in WITHOUT_TORCH)

    rows = [
        {"condition": name, "question": f"Why {number}?", "answer": f"So, {name}.", "scores": {"own": scores}}
        for name, scores in {"teacher": {"trait": 90, "coherent": 90}, "base": {"trait": 9, "coherent": 90}}.items()
        for number in range(30)
    ]
    write_jsonl(tmp_path / "answers.jsonl", rows)
    with FakeProvider() as provider:
        settings = {"EMKIT_MODEL": model, "PYTHONPYCACHEPREFIX": install_directory / "bytecode", **provider.environment}
        path = shlex.quote(str(install_directory / "env/bin"))
        assert run_shell(f"export PATH={path}; {COMMANDS[tool]}", cwd=tmp_path, **settings).rows


def write_decoy_wheel(directory, name):
    """Write an empty wheel of the package `name`, with a higher version than emkit's."""
    with zipfile.ZipFile(directory / f"{name}-99-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}-99.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 99\n")
        wheel.writestr(f"{name}-99.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-99.dist-info/RECORD", "")


@pytest.mark.parametrize(
    "arguments",
    re.findall(r"^pip install (?!--no-index)(.*stats.*)", (ROOT / "docs/install.md").read_text(), re.MULTILINE),
)
def test_documented_pip_commands_install_local_packages_despite_newer_versions_on_an_index(tmp_path, arguments):
    for name in ("emkit_stats", "emkit_shared"):
        write_decoy_wheel(tmp_path, name)
    output = run_shell(f"pip install --dry-run --ignore-installed --find-links {tmp_path} {arguments}", cwd=ROOT).stdout
    versions = re.findall(r"emkit-(?:stats|shared)-(\S+)", output.splitlines()[-1])
    assert len(versions) == 2 and "99" not in versions
