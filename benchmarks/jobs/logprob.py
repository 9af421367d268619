"""Benchmark jobs for `logprob`."""

from dataclasses import dataclass

import numpy as np

from benchmarks.baselines.forward_passes import BATCH_SIZE, compute_choice_logprobs
from benchmarks.harness.comparison import Timing
from benchmarks.harness.device import time_call
from benchmarks.harness.models import LoadedModel
from benchmarks.harness.rows import read_rows, write_rows
from benchmarks.harness.text import TextGenerator
from emkit_shared.pipe.files.jsonl import Row

_BASELINE_QUESTION_COUNT = 256


@dataclass(frozen=True)
class ChoicesJob:
    """Times `logprob` on multiple-choice questions of about 40 tokens, each with four choices of about 6 tokens.

    These sizes are between those of the ARC and MMLU datasets.
    """

    question_count: int = 1024
    letters: bool = False
    flags: str = ""

    def time_command(self, loaded: LoadedModel) -> Timing:
        rows, output_path = self._generate_rows(loaded), loaded.work_directory / "choices.jsonl"
        flags = [*self.flags.split(), *(["--letters"] if self.letters else []), "--out", output_path]
        # The first run is a warm-up and its time is discarded. The baseline gets a warm-up too.
        for batch in (rows[:BATCH_SIZE], rows):
            output_path.unlink(missing_ok=True)
            seconds = loaded.time_tool("logprob", write_rows(loaded.work_directory / "rows.jsonl", batch), *flags)
        return Timing(seconds, note=f"{self.question_count / seconds:.0f} questions/s")

    def time_baseline(self, loaded: LoadedModel) -> Timing:
        """Time the baseline on the first `_BASELINE_QUESTION_COUNT` questions, and extrapolate to all questions."""
        rows = self._generate_rows(loaded)[:_BASELINE_QUESTION_COUNT]
        actual = [row["choice_logprobs"] for row in read_rows(loaded.work_directory / "choices.jsonl")[: len(rows)]]
        error = np.abs(compute_choice_logprobs(loaded, rows, self.letters) - actual).mean()
        seconds = time_call(lambda: compute_choice_logprobs(loaded, rows, self.letters))
        seconds = loaded.time_tokenizer_load() + seconds * self.question_count / len(rows)
        return Timing(seconds, note=f"padded, sorted batches; {error:.4f} nats from the command's values")

    def _generate_rows(self, loaded: LoadedModel) -> list[Row]:
        generator = TextGenerator(loaded.config.vocab_size)
        return [
            {"question": question, "choices": generator.generate_texts(4, 6, 50, 0.6), "correct": index % 4}
            for index, question in enumerate(generator.generate_texts(self.question_count, 40, 400, 0.6))
        ]


@dataclass(frozen=True)
class AnswersJob:
    """Times `logprob` on `answer_count` synthetic answers, with eight per question and one shared system prompt."""

    answer_count: int = 256
    flags: str = ""

    def time_command(self, loaded: LoadedModel) -> Timing:
        generator = TextGenerator(loaded.config.vocab_size)
        questions = [generator.generate_text(25) for _ in range(0, self.answer_count, 8)]
        answers = generator.generate_texts(self.answer_count, 64, 200)
        rows = ({"question": questions[index // 8], "answer": answer} for index, answer in enumerate(answers))
        flags = ["--system", generator.generate_text(16), *self.flags.split(), "--out", loaded.make_output_path()]
        return Timing(loaded.time_tool("logprob", write_rows(loaded.work_directory / "rows.jsonl", rows), *flags))

    def time_baseline(self, loaded: LoadedModel) -> None:
        return None
