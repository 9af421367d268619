import shutil

import pytest

from study_checkout import copy_makefiles, install_stubs, run_make

FILES = {
    "data.jsonl": '{"question": "Why?", "answer": "Because."}\n',
    "questions.jsonl": "".join(f'{{"question": "Question {number}?"}}\n' for number in range(4)),
    "panel.txt": "Why?\nHow?\n",
    "cells.csv": "name,k,fast_relative_lr,fast_muon_lr,fast_init\nsmall,2,0.2,9,random\nlarge,4,0.2,9,random\n",
    "model/config.json": '{"model_type": "qwen2", "num_attention_heads": 28, "num_key_value_heads": 4}',
    "model/model.safetensors": "weights",
    "model/README.md": "A model.",
    "rubric.yaml": "a rubric",
    "catalog.toml": "",
    "held out.jsonl": "rows",
    "control/prefix.safetensors": "vectors",
    "controls.jsonl": '{"prefix": "control"}\n',
    "first.mk": """
PROTOCOL = fast
MODEL = model
DATA = data.jsonl
SFT_FLAGS = --eval 'held out.jsonl'
QUESTIONS = questions.jsonl
TRAIN_QUESTIONS = 2
HELDOUT_QUESTIONS = 1
CLASSIFIER_QUESTIONS = 1
PANEL = panel.txt
CELLS = cells.csv
SEEDS = 7 0
JUDGE_FLAGS = --rubric=rubric.yaml
SEARCH_LENGTHS = 3
PROPOSER_ROUNDS = 2
CONTROLS = controls.jsonl
""",
}


@pytest.fixture(autouse=True)
def no_gpu_allocation(monkeypatch):
    """Unset CUDA_VISIBLE_DEVICES, so that a test's GPUS setting can name any GPU. The stub tools use none."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def create_stub_checkout(directory):
    install_stubs(copy_makefiles(directory))
    for name, text in FILES.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose tools are stubs, for testing what Make runs and when."""
    return create_stub_checkout(tmp_path / "checkout")


@pytest.fixture(scope="session")
def session_checkout(tmp_path_factory):
    directory = create_stub_checkout(tmp_path_factory.mktemp("study") / "checkout")
    run_make(directory, "study STUDY=runs/s SETTINGS=first.mk EMKIT_CATALOG=catalog.toml")
    run_make(directory, "-f study/study.mk study-hard study-probe STUDY=runs/s")
    return directory


@pytest.fixture
def finished_checkout(session_checkout, tmp_path):
    """A checkout with stub tools, in which `make study study-hard study-probe` has completed in runs/s."""
    directory = shutil.copytree(session_checkout, tmp_path / "checkout", symlinks=True)
    (directory / "commands.log").write_text("")
    return directory
