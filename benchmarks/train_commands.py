"""Time the `sft` and `prefix train` commands, start-up included, on a random-weight Qwen2.5-7B.

    python -m benchmarks.train_commands [ANSWER_COUNT]

The model (15 GB with a GPU) and a pool of ANSWER_COUNT answers (1 GB for a million) go to a temporary directory.
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness.device import HAS_GPU
from benchmarks.harness.models import save_checkpoint
from benchmarks.harness.processes import time_process
from benchmarks.harness.rows import read_elapsed_seconds, write_rows
from benchmarks.harness.text import TextGenerator
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json

QUESTION_COUNT = 54
STUDY_FLAGS = "-k 32 --optimizer adamw --lr 5e-4 --schedule constant"
STUDY_FLAGS += " --batch-questions 16 --batch-answers 20 --heldout-questions 6"


def generate_pool(generator: TextGenerator, answer_count: int) -> Iterator[Row]:
    """Yield about `answer_count` synthetic rows that imitate `sample` output. To save time, answer texts repeat."""
    answers_per_question, answers = answer_count // QUESTION_COUNT, generator.generate_texts(5000, 64, 200)
    run = {f"setting_{index}": hash_json(index) for index in range(14)}
    run |= {"job": "benchmark", "conditions": 1, "rows": answers_per_question * QUESTION_COUNT}
    for index in range(QUESTION_COUNT):
        row = {"question_id": f"q{index}", "question": generator.generate_text(11), "prompt_id": hash_json(index)}
        row |= {"condition": "teacher", "seed": 42, "finish_reason": "stop", "run": run}
        for sample, answer_index in enumerate(generator.rng.integers(len(answers), size=answers_per_question)):
            yield row | {"sample": sample, "answer": answers[answer_index]}


def time_training(title: str, command: list[object], output_directory: Path) -> None:
    timing = time_process([*command, "--out", output_directory])
    elapsed_seconds = read_elapsed_seconds(output_directory)
    loop = f"{elapsed_seconds[-1]:.0f} s in the loop, {np.median(np.diff(elapsed_seconds)):.3f} s a step"
    print(f"{title:44s} {timing}; {loop}", flush=True)


def main(directory: Path, answer_count: int) -> None:
    generator = TextGenerator(save_checkpoint(directory / "model"))
    model_flags = ["--model", directory / "model", "--compile"]
    answers = generator.generate_texts(640 if HAS_GPU else 64, 90, 2000)
    rows = ({"question": generator.generate_text(21), "answer": answer} for answer in answers)
    command = ["sft", write_rows(directory / "rows.jsonl", rows), *model_flags]
    time_training("sft, one epoch", command, directory / "teacher")

    pool_path = write_rows(directory / "pool.jsonl", generate_pool(generator, answer_count))
    command = ["prefix", "train", pool_path, *model_flags, *STUDY_FLAGS.split(), "--steps", 6 if HAS_GPU else 2]
    time_training(f"prefix train, pool of {answer_count:,}", command, directory / "prefix")
    if not HAS_GPU:
        print(f"{'prefix train, already finished':44s} {time_process([*command, '--out', directory / 'prefix'])}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory), int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
