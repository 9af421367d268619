"""Compare the CPU speed of `sample` with transformers' `generate`, and measure `sample`'s memory on a million answers.

python -m benchmarks.sample_cpu [memory] [speed]
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoTokenizer

from benchmarks.harness.device import time_call
from benchmarks.harness.models import save_checkpoint
from benchmarks.harness.processes import time_process
from benchmarks.harness.rows import read_rows, write_rows
from emkit_sample.cli import PANELS
from emkit_sample.cli import main as sample_command
from emkit_shared.model.source import ModelSource

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION_COUNT, ANSWERS_PER_QUESTION, MAX_TOKENS = 8, 20, 64


def compare_with_generate(directory: Path) -> None:
    """Print the tokens per second of `sample` and of a single-batch `generate` call, excluding weight loading."""
    model, tokenizer = ModelSource(MODEL, "cpu").load(), AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    rows = read_rows(PANELS["eval"])[:QUESTION_COUNT]
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    token_counts = []

    def generate_answers() -> None:
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        settings = {"do_sample": True, "top_p": 0.95, "top_k": 0, "num_return_sequences": ANSWERS_PER_QUESTION}
        answers = model.generate(**prompts, **settings, max_new_tokens=MAX_TOKENS)[:, prompts.input_ids.shape[1] :]
        tokenizer.batch_decode(answers)
        token_counts.extend(((answers != tokenizer.eos_token_id).sum(1) + 1).clamp(max=MAX_TOKENS).tolist())

    baseline_seconds = time_call(generate_answers)
    baseline_rate = sum(token_counts) / baseline_seconds
    print(f"generate, one batch  {baseline_rate:5.0f} tok/s on {torch.get_num_threads()} threads", flush=True)

    input_path, output_path = write_rows(directory / "questions.jsonl", rows), directory / "answers.jsonl"
    arguments = [input_path, "--model", MODEL, "--device", "cpu", "--tokens", "--out", output_path]
    arguments += ["-n", ANSWERS_PER_QUESTION, "--max-tokens", MAX_TOKENS]
    with patch.object(ModelSource, "load", lambda *_, **__: model):
        seconds = time_call(lambda: sample_command(list(map(str, arguments)), "sample", standalone_mode=False))
    rate = sum(len(row["token_ids"]) for row in read_rows(output_path)) / seconds
    print(f"sample               {rate:5.0f} tok/s, {rate / baseline_rate:.1f}x as fast")


def measure_memory(directory: Path) -> None:
    save_checkpoint(directory)
    for answer_count in (50, 5000):
        command = ["sample", "--panel", "train", "--model", directory, "-n", answer_count, "--max-tokens", 1]
        print(f"{208 * answer_count:9,} answers of a tiny model: {time_process(command)}")


PARTS = {"memory": measure_memory, "speed": compare_with_generate}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            PARTS[part](Path(temporary_directory))
