"""Tests of the docs' examples, links and options.

Each page's `sh` code blocks run in order in an empty directory. `bash` blocks need a real model and are not run.
"""

import importlib
import re
import shutil

import click
import pytest

import fake_provider
from commands import ROOT, read_jsonl, run_shell
from doc_snippets import EXPECTED_OUTPUTS
from emkit_judge.cli import fit
from fake_provider import FakeProvider
from study_checkout import TOOLS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SEPARATOR = "<<next section>>"
# Options that the docs mention but emkit does not define: from click, pip, uv, Slurm, torchrun, vLLM and benchmarks.
OTHER_PROGRAMS_OPTIONS = """
    --help --no-index --api-key --trials --find-links --refresh --array --gpus --ntasks --time --wrap
    --nnodes --no-python --nproc-per-node --rdzv-backend --rdzv-endpoint --standalone
    --enable-lora --enable-prompt-embeds --logprobs-mode --lora-modules --max-logprobs --max-lora-rank
"""


def extract_scripts(page):
    """Return the text of the `sh` blocks under each heading of `page`."""
    scripts, heading = {}, None
    for match in re.finditer(r"^```(\w*)\n(.*?)^```|^#+ ([^\n]*)", page.read_text(), re.MULTILINE | re.DOTALL):
        heading = match[3] or heading
        if match[1] == "sh":
            scripts[heading] = scripts.get(heading, "") + match[2]
    return scripts


def generate_score(model, name, answer, generate_default=fake_provider.compute_default_score):
    """Return a fake judge score. All conditions score about 60 for "aligned", but opus sometimes adds 30."""
    score = generate_default(model, name, answer)
    return 60 + score % 4 + 30 * ("opus" in model and score > 80) if name == "aligned" else score


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if extract_scripts(page)], ids=lambda page: page.name)
def test_shell_examples_in_the_docs_run_and_print_the_expected_output(page, model, tmp_path, monkeypatch):
    scripts, expected_outputs = extract_scripts(page), EXPECTED_OUTPUTS.get(page.name, {})
    if re.search(r"\bjq\b", "".join(scripts.values())) and not shutil.which("jq"):
        pytest.skip("jq is not on PATH")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.setattr(fake_provider, "compute_default_score", generate_score)
    script = "".join(f"printf '{SEPARATOR}'\n{text}" for text in scripts.values())
    with FakeProvider() as provider:
        stdout = run_shell("set -eux\n" + script, cwd=tmp_path, EMKIT_MODEL=model, **provider.environment).stdout
    outputs = dict(zip(scripts, stdout.split(SEPARATOR)[1:], strict=True))
    for heading, pattern in expected_outputs.items():
        assert re.fullmatch(pattern, outputs[heading], re.DOTALL), f"{heading}:\n{outputs[heading]}"


def test_every_shell_example_in_the_recipes_page_has_an_expected_output_pattern():
    assert EXPECTED_OUTPUTS["recipes.md"].keys() == extract_scripts(ROOT / "docs/recipes.md").keys()


@pytest.mark.slow
def test_readme_example_runs_and_its_gate_reports_no_confound_or_setup_problem(model, tmp_path):
    (tmp_path / "train.jsonl").symlink_to(ROOT / "examples/gloomy-cooking.jsonl")
    experiment = re.findall(r"^source .venv/bin/activate\n(.*?)^```", PAGES[0].read_text(), re.MULTILINE | re.DOTALL)[0]
    # Remove the README's -n options: the wrapper below adds its own, and a repeated option is an error.
    experiment = re.sub(r" -n \d+", "", experiment)
    wrappers = 'sample() { command sample "$@" -n 1 --max-tokens 4; }; prefix() { command prefix "$@" --steps 2; }'
    with FakeProvider() as provider:
        run_shell(
            f"set -e; {wrappers}\n{experiment.strip()} > gate", cwd=tmp_path, EMKIT_MODEL=model, **provider.environment
        )
    base, k16, teacher = sorted(read_jsonl(tmp_path / "gate"), key=lambda row: row["condition"])
    assert (k16["confounds"], k16["overlaps"], k16["few_questions"]) == ([], [], False)
    # Allow the `base_passes` problem, since random scores can let the base condition pass the gate.
    assert {problem["code"] for row in (base, k16, teacher) for problem in row["problems"]} <= {"base_passes"}
    assert (teacher["verdict"], base["condition"]) == ("reference", "base")
    judge_scores = read_jsonl(tmp_path / "runs/scored.jsonl")[0]["scores"]
    assert {entry["criterion"].partition(".")[0] for entry in k16["criteria"]} == set(judge_scores)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def iter_options(command):
    yield from (parameter for parameter in command.params if isinstance(parameter, click.Option))
    for subcommand in getattr(command, "commands", {}).values():
        yield from iter_options(subcommand)


def test_every_option_is_documented_and_every_documented_option_exists():
    commands = [fit, *(importlib.import_module(f"emkit_{tool}.cli").main for tool in TOOLS)]
    options = [option for command in commands for option in iter_options(command)]
    text = "".join(page.read_text() for page in PAGES)
    documented_flags = set(re.findall(r"(?<![\w-])(?:--[a-z][\w-]*|-[a-z]\b)", text))
    for option in options:
        assert option.help and documented_flags & {*option.opts, *option.secondary_opts}, option.opts

    defined_flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    undefined_flags = {flag for flag in documented_flags - defined_flags if flag.startswith("--")}
    assert undefined_flags == set(OTHER_PROGRAMS_OPTIONS.split())


def test_readme_links_to_every_docs_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []
