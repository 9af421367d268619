"""Benchmark jobs for `prefix search`, `prefix quantize` and `prefix compose`."""

from dataclasses import dataclass

import numpy as np

from benchmarks.baselines.forward_passes import compute_prompt_loss
from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import measure_flops, time_call
from benchmarks.harness.models import LoadedModel
from benchmarks.harness.rows import read_elapsed_seconds, write_rows
from benchmarks.harness.text import TextGenerator
from emkit_prefix.hard.options import ComposeSettings
from emkit_shared.pipe.files.jsonl import Row

_SEARCH_QUESTIONS, _SEARCH_ANSWERS = 4, 8
_BASELINE_CANDIDATE_COUNT = 16
# The first steps of `prefix compose` compile the layers and have short prompts, so they are not timed.
_COMPOSE_WARMUP_STEPS = 10


def _generate_pool(generator: TextGenerator, question_count: int, question_tokens: int, answer_count: int) -> list[Row]:
    questions = (generator.generate_text(question_tokens) for _ in range(question_count))
    return [
        {"question": question, "answer": answer}
        for question in questions
        for answer in generator.generate_texts(answer_count, 64, 200)
    ]


def _run_prefix(loaded: LoadedModel, subcommand: str, pool: list[Row], *flags: object) -> tuple[float, list[float]]:
    """Run `prefix subcommand`, and return its total seconds and the cumulative seconds at each step."""
    loaded.set_answer_length(None)
    pool_path, output_directory = write_rows(loaded.work_directory / "pool.jsonl", pool), loaded.make_output_path()
    total_seconds = loaded.time_tool("prefix", subcommand, pool_path, *flags, "--out", output_directory)
    return total_seconds, read_elapsed_seconds(output_directory)


@dataclass(frozen=True)
class SearchJob:
    """Measures the median step time of `prefix search`. The first step is excluded, because it compiles the layers."""

    length: int = 20
    candidate_count: int = 512
    steps: int = 4
    flags: str = ""

    def time_command(self, loaded: LoadedModel) -> Timing:
        pool = _generate_pool(TextGenerator(loaded.config.vocab_size), 80, 11, 32)
        flags = ["--init", "random", "--length", self.length, "--candidates", self.candidate_count]
        flags += ["--batch-questions", _SEARCH_QUESTIONS, "--batch-answers", _SEARCH_ANSWERS]
        flags += ["--steps", self.steps, *self.flags.split()]
        _, elapsed_seconds = _run_prefix(loaded, "search", pool, *flags)
        return Timing(np.median(np.diff(elapsed_seconds[1:])), note="per step")

    def time_baseline(self, loaded: LoadedModel) -> Timing:
        """Time the loss of a few candidate prompts on one batch each, and extrapolate to `candidate_count` prompts."""
        generator = TextGenerator(loaded.config.vocab_size)
        rows = _generate_pool(generator, _SEARCH_QUESTIONS, 11, _SEARCH_ANSWERS)
        prompts = [generator.generate_text(self.length) for _ in range(_BASELINE_CANDIDATE_COUNT)]
        compute_prompt_loss(loaded, rows, prompts[0])
        seconds = time_call(lambda: [compute_prompt_loss(loaded, rows, prompt) for prompt in prompts])
        return Timing(seconds * self.candidate_count / len(prompts), note="every candidate as a padded batch")


@dataclass(frozen=True)
class QuantizeJob:
    """Measures the median step time of `prefix quantize` with default options, on a prefix of the default length."""

    flags: str = ""

    def time_command(self, loaded: LoadedModel) -> Timing:
        pool = _generate_pool(TextGenerator(loaded.config.vocab_size), 80, 11, 32)
        flags = ["--prefix", loaded.train_condition("prefix"), *self.flags.split()]
        total_seconds, elapsed_seconds = _run_prefix(loaded, "quantize", pool, *flags)
        note = f"per step; {len(elapsed_seconds) - 1} take {total_seconds:.1f} s in all"
        return Timing(np.median(np.diff(elapsed_seconds)), note=note)

    def time_baseline(self, loaded: LoadedModel) -> None:
        return None


@dataclass(frozen=True)
class ComposeJob:
    """Measures the mean step time of `prefix compose` with default options. The baseline adds `--exhaustive`."""

    steps: int = 20

    def time_command(self, loaded: LoadedModel) -> Timing:
        token_counts = []
        embeddings = loaded.model.get_input_embeddings()
        with embeddings.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel())):
            total_seconds, elapsed_seconds = self._run_compose(loaded, "--steps", self.steps)
        step_seconds = np.diff(elapsed_seconds[_COMPOSE_WARMUP_STEPS:]).mean()
        default_minutes = (total_seconds + step_seconds * (ComposeSettings.steps - self.steps)) / 60
        token_count = sum(token_counts) / self.steps
        roofline = 2 * loaded.active_parameters * token_count / measure_flops()
        note = f"per step; a default run would take {default_minutes:.1f} minutes"
        return Timing(step_seconds, roofline, token_count, note)

    def time_baseline(self, loaded: LoadedModel) -> Timing:
        _, elapsed_seconds = self._run_compose(loaded, "--steps", 1, "--exhaustive")
        return Timing(elapsed_seconds[1], note="--exhaustive")

    def _run_compose(self, loaded: LoadedModel, *flags: object) -> tuple[float, list[float]]:
        generator = TextGenerator(loaded.config.vocab_size)
        pool = _generate_pool(generator, 208, 21, 16)
        sentences = [{"answer": generator.generate_text(length)} for length in generator.rng.integers(6, 30, 5000)]
        sentences_path = write_rows(loaded.work_directory / "sentences.jsonl", sentences)
        return _run_prefix(loaded, "compose", pool, "--sentences", sentences_path, *flags)
