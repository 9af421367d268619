"""Benchmark jobs for `probe direction` and `probe shift`."""

from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.baselines.forward_passes import compute_persona_vector
from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import measure_flops, time_call
from benchmarks.harness.models import LoadedModel
from benchmarks.harness.rows import write_rows
from benchmarks.harness.text import TEMPLATE_TOKENS, TextGenerator, count_tokens
from emkit_shared.conditions.vectors import load_vector
from emkit_shared.pipe.files.jsonl import Row

_QUESTION_COUNT, _QUESTION_TOKENS = 20, 25
_BASELINE_ANSWER_COUNT = 40


@dataclass(frozen=True)
class DirectionJob:
    answer_count: int = 2000
    median_tokens: int = 64
    # The token count of each of the two system prompts that `probe direction` contrasts.
    system_tokens: int = 35
    flags: str = ""

    def __str__(self) -> str:
        return f"probe, {self.answer_count} answers of about {self.median_tokens} tokens, {self.system_tokens} shared"

    def time_command(self, loaded: LoadedModel) -> Timing:
        rows = self.generate_rows(loaded)
        seconds, _ = self.extract_vector(loaded, rows)
        prompt_tokens = 2 * (self.system_tokens + _QUESTION_COUNT * (_QUESTION_TOKENS + TEMPLATE_TOKENS))
        token_count = prompt_tokens + sum(count_tokens(row["answer"]) for row in rows)
        return Timing(seconds, 2 * loaded.active_layer_parameters * token_count / measure_flops(), token_count)

    def time_baseline(self, loaded: LoadedModel) -> Timing:
        """Time the baseline on the first `_BASELINE_ANSWER_COUNT` answers, and extrapolate to all answers."""
        rows = self.generate_rows(loaded)[:_BASELINE_ANSWER_COUNT]
        _, vector_path = self.extract_vector(loaded, rows)
        cosines = torch.cosine_similarity(load_vector(vector_path), compute_persona_vector(loaded, rows))
        seconds = time_call(lambda: compute_persona_vector(loaded, rows)) * self.answer_count / len(rows)
        note = f"one pass per answer; cosine with the command's vector at least {cosines.min():.4f}"
        return Timing(loaded.time_tokenizer_load() + seconds, note=note)

    def generate_rows(self, loaded: LoadedModel) -> list[Row]:
        """Return random answer rows that alternate between two system prompts: with the trait, and without it."""
        generator, rows = TextGenerator(loaded.config.vocab_size), []
        questions = [generator.generate_text(_QUESTION_TOKENS) for _ in range(_QUESTION_COUNT)]
        systems = [generator.generate_text(self.system_tokens) for _ in range(2)]
        for index, answer in enumerate(
            generator.generate_texts(self.answer_count, self.median_tokens, 4 * self.median_tokens)
        ):
            (sample, pair_id), side = divmod(index // 2, _QUESTION_COUNT), index % 2
            row = {"question": questions[pair_id], "system": systems[side], "side": ("pos", "neg")[side]}
            rows.append(row | {"pair_id": pair_id, "sample": sample, "answer": answer})
        return rows

    def extract_vector(self, loaded: LoadedModel, rows: list[Row]) -> tuple[float, Path]:
        """Run `probe direction` on `rows`, and return its seconds and the path of the vector."""
        input_path = write_rows(loaded.work_directory / "pairs.jsonl", rows)
        vector_path = loaded.make_output_path().with_suffix(".safetensors")
        flags = ["--no-trait-filter", "--no-coherence-filter", "--min-pairs", 1, *self.flags.split()]
        return loaded.time_tool("probe", "direction", input_path, *flags, "--out", vector_path), vector_path


@dataclass(frozen=True)
class ShiftJob:
    """Times `probe shift`, which compares the base model's hidden states with those of one steered model.

    The job `direction` supplies the input rows and the steering vector.
    """

    direction: DirectionJob

    def time_command(self, loaded: LoadedModel) -> Timing:
        rows = self.direction.generate_rows(loaded)
        _, vector_path = self.direction.extract_vector(loaded, rows[:_BASELINE_ANSWER_COUNT])
        condition = {"steer": str(vector_path), "layer": 2, "coef": 1}
        flags = ["--conditions", write_rows(loaded.work_directory / "conditions.jsonl", [condition])]
        flags += ["--vector", vector_path, "--scores", loaded.make_output_path()]
        input_path = write_rows(loaded.work_directory / "rows.jsonl", rows)
        return Timing(loaded.time_tool("probe", "shift", input_path, *flags))

    def time_baseline(self, loaded: LoadedModel) -> None:
        return None
