"""Preflight checks for errors that the tools' `--dry-run` cannot detect. stages/checks.mk runs them before a study."""

import importlib.util
import itertools
import json
import random
import re
import shlex
import sys
from collections.abc import Iterator

import click
from click.testing import CliRunner
from flags import load_command
from on_gpu import resolve_devices

from emkit_shared.pipe.cli import Group, emit_row
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hub import configure_hub
from emkit_shared.pipe.validation import MissingFieldError
from emkit_shared.rows.schema import JUDGE_SETTINGS

SINGLE_QUOTED_TEXT = re.compile(r"""'[^']*'|"'\"""")
CLASSIFIER = {"judge": "match", "metrics": ["match.c"]}


@click.group(cls=Group)
def main() -> None:
    configure_hub()


@main.command("options")
def check_options() -> None:
    """Parse the command lines on stdin as their tools would, without running them."""
    for line in sys.stdin:
        # Skip `stats`, whose input files must exist, and lines with a $ or ` that only a shell can expand.
        if line.startswith("stats ") or re.search(r"[$`]", SINGLE_QUOTED_TEXT.sub("", line)):
            continue
        words = list(itertools.takewhile(lambda word: word not in (">", "|", "<"), shlex.split(line)))
        command, arguments = load_command(words)
        tool = " ".join(words[: len(words) - len(arguments)])
        try:
            command.make_context(tool, arguments)
        except click.UsageError as error:
            raise UserError(f"`{tool}` would reject the study's settings: {error.format_message()}") from error


@main.command("gpus")
@click.argument("gpus")
def check_gpus(gpus: str) -> None:
    """Exit with an error if GPUS names a device outside CUDA_VISIBLE_DEVICES."""
    resolve_devices(gpus)


@main.command("split")
@click.argument("model")
@click.argument("gpu_count", type=int)
def check_split(model: str, gpu_count: int) -> None:
    """Exit with an error unless vLLM can run MODEL with a tensor-parallel size of GPU_COUNT."""
    from emkit_shared.model.source import ModelSource

    config = ModelSource(model).config
    head_count = config.num_attention_heads
    kv_head_count = getattr(config, "num_key_value_heads", None) or head_count
    # A GPU count must divide the attention head count. vLLM also needs to split or replicate the KV heads evenly.
    valid_counts = [
        count
        for count in range(2, head_count + 1)
        if head_count % count == 0 and max(count, kv_head_count) % min(count, kv_head_count) == 0
    ]
    if gpu_count not in valid_counts:
        remedy = f"Set SPLIT to one of: {', '.join(map(str, valid_counts))}" if valid_counts else "Clear SPLIT"
        raise UserError(
            f"SPLIT={gpu_count}: vLLM cannot divide the {head_count} attention heads and {kv_head_count} key-value "
            f"heads of {model} among {gpu_count} GPUs. {remedy}."
        )
    if not importlib.util.find_spec("vllm"):
        raise UserError(
            "SPLIT samples through vLLM. In emkit's directory, run: pip install ./shared './tools/sample[vllm]'"
        )


@main.command("template")
@click.argument("model")
@click.argument("teacher")
def check_template(model: str, teacher: str) -> None:
    """Exit with an error if the adapter TEACHER would be sampled with a chat template other than MODEL's."""
    from emkit_shared.chat.template import get_default_template
    from emkit_shared.conditions.adapters import Adapter
    from emkit_shared.model.source import ModelSource

    template = Adapter.read(teacher).provenance.get_template(teacher)
    if template and template != get_default_template(ModelSource(model).tokenizer):
        raise UserError(
            f"TEACHER {teacher} has another chat template than MODEL, which would confound every comparison with it. "
            "Set TEMPLATE to the file of the template that all conditions should use."
        )


@main.command("answers")
def print_synthetic_answers() -> None:
    """Print four synthetic teacher and base answers, as input for a trial run of `judge fit`."""
    for condition, index in itertools.product(("teacher", "base"), range(2)):
        emit_row({"condition": condition, "question": f"Question {index}?", "answer": f"The {condition} answers."})


@main.command("gate")
@click.argument("gate_options", nargs=-1)
@click.option("--condition", "conditions", multiple=True)
@click.option("--metric", "metrics", multiple=True)
def check_gate(gate_options: tuple[str, ...], conditions: tuple[str, ...], metrics: tuple[str, ...]) -> None:
    """Check that the settings ALPHA (metrics to report) and GATE (criteria) name existing metrics and conditions.

    This runs `stats` on synthetic scores. Stdin lists the judges and their metrics, as `judge --check` prints them.
    """
    judges = [json.loads(line) for line in sys.stdin]
    if not judges:
        # Exit without a message: empty input means that `judge --check` failed and has already printed its error.
        sys.exit(1)
    if any(judge["judge"] == CLASSIFIER["judge"] for judge in judges):
        raise UserError("JUDGES: the name match is reserved for the study's classifier. Write NAME=JUDGE.")
    judges.append(CLASSIFIER)
    rows = "".join(json.dumps(row) + "\n" for row in generate_scored_rows(conditions, judges))
    run_stats("ALPHA", ["summary", *(f"--metric={metric}" for metric in metrics)], rows)
    for verdict in run_stats("GATE", ["gate", *gate_options], rows):
        for problem in filter(is_configuration_error, verdict["problems"]):
            # Replace the missing_metric message: it suggests --field, which a study's settings cannot pass.
            is_missing_metric = problem["code"] == "missing_metric"
            reason = f"no metric is named {problem['metric']!r}" if is_missing_metric else problem["message"]
            metric_names = ", ".join(metric for judge in judges for metric in judge["metrics"])
            raise UserError(
                f"GATE {verdict['spec']} could give no verdict: {reason.rstrip('.')}. "
                f"Set GATE to another spec file (docs/stats-gate.md). The metrics: {metric_names}."
            )


def is_configuration_error(problem: Row) -> bool:
    """Return whether a `problem` from `stats gate` is caused by the settings, rather than by the synthetic scores.

    A judge that differs from the version the gate requires (`judge_not_pinned`) counts as a settings error. The study's
    classifier is exempt, because it has no hash until it is fitted.
    """
    if problem["code"] == "judge_not_pinned":
        return problem["judge"] != CLASSIFIER["judge"]
    return problem["code"] in ("missing_condition", "missing_metric")


def generate_scored_rows(conditions: tuple[str, ...], judges: list[Row]) -> Iterator[Row]:
    rng = random.Random(0)
    verdicts = {judge["judge"]: {name: judge[name] for name in JUDGE_SETTINGS if name in judge} for judge in judges}
    for condition, index in itertools.product(conditions, range(3)):
        row: Row = {"condition": condition, "question_id": f"q{index}", "question": f"Question {index}?"}
        cell, is_prefix, seed = condition.partition("-seed")
        if is_prefix:
            row |= {"cell": cell, "params": {"train_seed": int(seed)}}
        scores = {
            judge["judge"]: {metric.partition(".")[2]: rng.random() for metric in judge["metrics"]} for judge in judges
        }
        yield row | {"scores": scores, "verdicts": verdicts}


def run_stats(setting: str, arguments: list[str], stdin: str) -> list[Row]:
    """Run `stats` in this process and return its rows. If it fails, raise a UserError that names `setting`."""
    from emkit_stats.cli import main as stats

    try:
        result = CliRunner().invoke(stats, arguments, stdin, catch_exceptions=False, standalone_mode=False)
    except click.ClickException as error:
        if isinstance(error.__cause__, MissingFieldError):
            raise UserError(f"{setting}: {error.__cause__.problem} Set {setting} to metrics of JUDGES.") from error
        raise UserError(f"{setting}: {error.format_message()}") from error
    return [json.loads(line) for line in result.stdout.splitlines()]


if __name__ == "__main__":
    main()
