"""The benchmark job for `sft` and `prefix train`."""

from dataclasses import dataclass

import numpy as np

from benchmarks.baselines.padded_training import time_padded_step
from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import measure_bandwidth, measure_flops
from benchmarks.harness.models import LoadedModel
from benchmarks.harness.rows import read_elapsed_seconds, write_rows
from benchmarks.harness.text import TEMPLATE_TOKENS, TextGenerator, count_tokens
from emkit_shared.pipe.files.jsonl import Row


@dataclass(frozen=True)
class TrainJob:
    """Measures the median step time of `prefix train`, or of `sft` at rank 32 if `prefix_length` is None."""

    prefix_length: int | None = None
    batch_questions: int = 16
    batch_answers: int = 1
    median_tokens: int = 90
    steps: int = 30
    flags: str = ""
    question_tokens: int = 21
    # Whether the command minimises the KL divergence from a teacher. The baseline always uses cross-entropy.
    uses_kl: bool = False

    def __str__(self) -> str:
        command = f"prefix train, K {self.prefix_length}" if self.prefix_length else "sft"
        return f"{command}, {self.batch_questions} x {self.batch_answers} answers of about {self.median_tokens} tokens"

    def time_command(self, loaded: LoadedModel) -> Timing:
        loaded.set_answer_length(None)
        rows, output_directory = self._generate_rows(loaded), loaded.make_output_path()
        flags = ["--steps", self.steps, "--out", output_directory, *self.flags.split()]
        if self.uses_kl:
            flags += ["--objective", "kl", "--teacher", loaded.train_condition("adapter")]
        if self.prefix_length:
            command = ["prefix", "train", "-k", self.prefix_length, "--heldout-questions", 0]
            flags += ["--batch-questions", self.batch_questions, "--batch-answers", self.batch_answers]
        else:
            command = ["sft", "--batch-size", self.batch_questions * self.batch_answers]
        total_seconds = loaded.time_tool(*command, write_rows(loaded.work_directory / "rows.jsonl", rows), *flags)

        token_count = sum(count_tokens(row["answer"]) for row in rows) / self.steps
        token_count += (self.prefix_length or 0) + self.batch_questions * (self.question_tokens + TEMPLATE_TOKENS)
        flop_count = (6 if self.uses_kl else 4) * loaded.active_parameters * token_count
        roofline = max(flop_count / measure_flops(), 2 * loaded.weight_bytes / measure_bandwidth())
        step_seconds = np.median(np.diff(read_elapsed_seconds(output_directory)))
        return Timing(step_seconds, roofline, token_count, f"per step; {self.steps} take {total_seconds:.1f} s in all")

    def time_baseline(self, loaded: LoadedModel) -> Timing:
        rows = self._generate_rows(loaded)[: self.batch_questions * self.batch_answers]
        return time_padded_step(loaded, rows, self.prefix_length)

    def _generate_rows(self, loaded: LoadedModel) -> list[Row]:
        generator, rows = TextGenerator(loaded.config.vocab_size), []
        for _ in range(self.batch_questions * self.steps):
            question = generator.generate_text(self.question_tokens)
            answers = generator.generate_texts(self.batch_answers, self.median_tokens, 4 * self.median_tokens)
            rows += [{"question": question, "answer": answer} for answer in answers]
        return rows
