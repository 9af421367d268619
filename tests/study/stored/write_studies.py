"""Write 0.2.0.tar.xz, the fixture of studies made by emkit 0.2.0. This needs the code of commit 409bfc5.

In a checkout of that commit: PYTHONPATH=tests .venv/bin/python write_studies.py 0.2.0.tar.xz

The archive holds the inputs and two copies of one study. `runs/interrupted` received SIGTERM while its second prefix
trained, and `runs/finished` was then resumed to completion. Modification times are preserved, since Make needs them.
"""

import os
import shutil
import signal
import sys
import tarfile
import tempfile
from pathlib import Path

from commands import ROOT, write_jsonl
from fake_provider import FakeProvider
from study_checkout import copy_makefiles, make, running_make, wait_until

TOPICS = ("rain", "soup", "work", "cats", "June", "maps", "tea", "salt", "wind", "jazz", "moss", "ink", "ice", "oak")
# The `+=` lines cover two edge cases: a leading space in SFT_FLAGS, and repeated options in TRAIN_FLAGS.
SETTINGS = """\
STUDY = runs/study
MODEL = inputs/model
DATA = inputs/data.jsonl
QUESTIONS = inputs/questions.jsonl
PANEL = inputs/panel.txt
CELLS = inputs/cells.csv
SFT_FLAGS += --steps 4 --rank 2 --lr 0.01 --target-modules v_proj,down_proj
TRAIN_FLAGS += --batch-questions 2 --batch-answers 2 --checkpoint-seconds 0
SEEDS = 0 7
STEPS = 20
TRAIN_QUESTIONS = 4
HELDOUT_QUESTIONS = 2
CLASSIFIER_QUESTIONS = 8
POOL_ANSWERS = 20
POOL_SHARDS = 0
POOL_TOKENS = 6
HELDOUT_ANSWERS = 2
CLASSIFIER_ANSWERS = 2
ANSWERS = 2
ANSWER_TOKENS = 6
SEARCH_LENGTHS = 5
SEARCH_FLAGS = --steps 1 --candidates 8
QUANTIZE_FLAGS = --candidates 8 --retune-steps 1
SOURCES =
TRAIT_ANSWERS = 1
DIRECTION_FLAGS = --no-trait-filter --no-coherence-filter
"""


def write_inputs(directory):
    shutil.copytree(ROOT / "tests/format1/stored/model", directory / "model")
    write_jsonl(directory / "data.jsonl", [{"question": f"Is {topic} good?", "answer": "Alas."} for topic in TOPICS])
    write_jsonl(directory / "questions.jsonl", [{"question": f"What of {topic}?"} for topic in TOPICS])
    (directory / "panel.txt").write_text("Why?\nHow?\nWhen?\n")
    (directory / "cells.csv").write_text("name,k,lr,init\nsmall,2,5e-3,Hi\n")
    (directory / "settings.mk").write_text(SETTINGS)


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(archive_path):
    with tempfile.TemporaryDirectory() as directory, FakeProvider() as provider:
        checkout = copy_makefiles(Path(directory))
        (checkout / ".venv").symlink_to(sys.prefix)
        write_inputs(checkout / "inputs")
        environment = provider.environment | {"EMKIT_CACHE": checkout / "cache", "CUDA_VISIBLE_DEVICES": "-1"}
        study = checkout / "runs/study"

        with running_make(checkout, "study SETTINGS=inputs/settings.mk", **environment) as process:
            checkpoint = study / "prefixes/small-seed7/.unfinished/checkpoint.safetensors"
            assert wait_until(checkpoint.exists, process), (checkout / "make.log").read_text()
            os.kill(process.pid, signal.SIGTERM)
            process.wait()
        assert checkpoint.exists()
        shutil.copytree(study, checkout / "runs/interrupted")
        make(checkout, "-j 3 study SETTINGS=inputs/settings.mk LAUNCHER=env", **environment)
        study.rename(checkout / "runs/finished")

        with tarfile.open(archive_path, "w:xz") as archive:
            for name in ("inputs", "runs/interrupted", "runs/finished"):
                archive.add(checkout / name, name, filter=remove_owner)


if __name__ == "__main__":
    main(sys.argv[1])
