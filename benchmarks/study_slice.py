"""Time a reduced `make study PROTOCOL=fast` on a random-weight Qwen2.5-7B, and extrapolate to a full study on one GPU.

    python -m benchmarks.study_slice DIRECTORY [--prepare]

Every stage runs as a process. The teacher and the prefixes take fewer steps, and there are two prefixes instead of 36.
Random weights never end an answer, so every answer has 64 tokens. The judges are tiny models on the CPU.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from transformers import BertConfig, BertForSequenceClassification, BertModel

from benchmarks.harness.device import HAS_GPU
from benchmarks.harness.models import save_checkpoint
from benchmarks.harness.rows import read_elapsed_seconds, write_rows
from benchmarks.harness.text import TextGenerator, build_tokenizer

TEACHER_ROWS, STEPS = (480, 100) if HAS_GPU else (32, 2)
FULL_TEACHER_ROWS, FULL_STEPS, FULL_PREFIX_COUNT = 6000, 500, 36
# The files whose modification times are reported: the saved settings, then the outputs of the GPU stages.
TIMED_FILES = (
    "remembered.mk",
    "teacher/emkit.json",
    "pool/*.jsonl",
    "classifier/*.jsonl",
    "prefixes/*/emkit.json",
    "answers/*.jsonl",
    "likelihood/heldout.jsonl",
)
SETTINGS = """
PROTOCOL = fast
STUDY = {directory}/study
MODEL = {directory}/model
DATA = {directory}/rows.jsonl
CELLS = {directory}/cells.csv
QUESTIONS = {directory}/questions.jsonl
PANEL = {directory}/panel.jsonl
SEEDS = 0
STEPS = {steps}
POOL_TOKENS = {tokens}
ANSWER_TOKENS = {tokens}
SFT_FLAGS = --compile
TRAIN_FLAGS += --compile
JUDGES = toy=hf:{directory}/judge
FIT_FLAGS = --encoder {directory}/encoder
ALPHA = toy.label_1
GATE = {directory}/gate.yaml
"""


def write_inputs(directory: Path) -> None:
    generator = TextGenerator(save_checkpoint(directory / "model"))
    answers = generator.generate_texts(TEACHER_ROWS, 90, 2000)
    rows = ({"question": generator.generate_text(21), "answer": answer} for answer in answers)
    write_rows(directory / "rows.jsonl", rows)
    for name, row_count in {"questions": 208, "panel": 52}.items():
        write_rows(directory / f"{name}.jsonl", ({"question": generator.generate_text(13)} for _ in range(row_count)))
    config = BertConfig(vocab_size=300, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    tokenizer = build_tokenizer(config.vocab_size)
    tokenizer.model_max_length = 32
    for name, model_class in {"judge": BertForSequenceClassification, "encoder": BertModel}.items():
        model_class(config).save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)
    (directory / "cells.csv").write_text("name,k,fast_muon_lr,fast_init\nk16,16,10,random\nk64,64,10,random\n")
    (directory / "gate.yaml").write_text("format: 1\nname: toy\ncriteria:\n  - toy.label_1 <= teacher + 5\n")
    settings = SETTINGS.format(directory=directory, steps=STEPS, tokens=64 if HAS_GPU else 2)
    (directory / "settings.mk").write_text(settings)


def time_study(directory: Path) -> float:
    """Run the study, print when each of `TIMED_FILES` was written, and return the seconds until the last one."""
    start, study_directory = time.time(), directory / "study"
    command = ["make", "-o", ".venv/installed", "-j", "8", "study", f"SETTINGS={directory}/settings.mk"]
    with (directory / "make.log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, check=True)
    print(f"make study takes {time.time() - start:.0f} s")
    paths = [path for pattern in TIMED_FILES for path in study_directory.glob(pattern)]
    finish_times = sorted((path.stat().st_mtime - start, path) for path in paths)
    for seconds, path in finish_times:
        print(f"{seconds:6.1f} s  {path.relative_to(study_directory)}")
    return finish_times[-1][0]


def compute_step_seconds(output_directory: Path) -> float:
    """Return the mean seconds per step, evaluations included, over the second half of the run in `output_directory`."""
    elapsed_seconds = read_elapsed_seconds(output_directory)
    start_index = len(elapsed_seconds) // 2 if len(elapsed_seconds) > 2 else 0
    return np.diff(elapsed_seconds[start_index:]).mean()


def main(directory: Path) -> None:
    slice_seconds, study_directory = time_study(directory), directory / "study"

    def get_write_times(pattern: str) -> list[float]:
        return [path.stat().st_mtime for path in study_directory.glob(pattern)]

    teacher_step = compute_step_seconds(study_directory / "teacher")
    prefix_step = compute_step_seconds(study_directory / "prefixes/k64-seed0")
    # The two prefixes train in sequence, so the difference of their files' modification times is the time to train one.
    training_seconds = np.ptp(get_write_times("prefixes/*/emkit.json"))
    sampling_seconds = np.ptp(get_write_times("answers/k*.jsonl"))
    print(f"A step takes {teacher_step:.3f} s for the teacher, and {prefix_step:.3f} s for a prefix.")
    print(f"A further prefix takes {training_seconds:.1f} s for {STEPS} steps, and {sampling_seconds:.1f} s to sample.")
    # Time the stage that computes held-out losses. It scores six conditions, so each additional prefix is estimated to
    # cost a sixth of this time, start-up included.
    likelihood_seconds = get_write_times("likelihood/heldout.jsonl")[0] - max(get_write_times("answers/*.jsonl"))
    total_seconds = slice_seconds + (FULL_TEACHER_ROWS - TEACHER_ROWS) / 16 * teacher_step
    total_seconds += FULL_PREFIX_COUNT * (FULL_STEPS - STEPS) * prefix_step
    total_seconds += (FULL_PREFIX_COUNT - 2) * (training_seconds + sampling_seconds + likelihood_seconds / 6)
    print(
        f"The slice uses the GPU for {slice_seconds:.0f} s, and the study would for {total_seconds / 60:.0f} minutes."
    )


if __name__ == "__main__":
    root = Path(sys.argv[1]).resolve()
    if not (root / "settings.mk").exists():
        write_inputs(root)
    if (root / "study").exists():
        sys.exit(f"{root}/study is from an earlier run, so nothing would be timed. Delete it.")
    if "--prepare" not in sys.argv:
        main(root)
