"""Tests that invalid settings stop a study before any job runs or any output directory is created."""

import pytest

from study_checkout import STAGES, run_make

CELLS = "Name;K;Fast_muon_lr;Fast_init\r\nsmall;2;5e-4;random\r\n\r\nlarge;4;5e-4;random\r\n"


def get_validation_error(checkout, arguments="", **env):
    message = run_make(checkout, f"study SETTINGS=first.mk {arguments}", code=2, **env).stderr
    assert not (checkout / "runs").exists() and not (checkout / "commands.log").exists()
    return message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("DATA=", "Give either DATA"),
        ("SEEDS=0,7", "SEEDS must be"),
        ("SEED=5", "SEED is not a setting"),
        ("SETTINGS=none.mk", "SETTINGS names none.mk, which is not a file"),
        ("'STUDY=my runs'", "without any"),
        ("STUDY=runs/lr=1e-4", "without any"),
        ("STUDY=runs/k4,k8", "without any"),
        ("REPLACE=no", "REPLACE must be"),
        ("PANEL=none.txt", "PANEL names none.txt, which is not a file"),
        ("QUESTIONS=panel.txt", "QUESTIONS needs 4 or more, each a line of JSON"),
        ("FOCUS=small-seed1", "such as small-seed7"),
        ("LAUNCHER='env HF_TOKEN=secret'", "LAUNCHER holds a key"),
        ("LAUNCHER='srun --job-name $(@F)'", "LAUNCHER uses an automatic variable"),
        ("GPUS=0 LAUNCHER=srun", "GPUS or LAUNCHER, not both"),
        ("TRAIN_FLAGS=--clip=-1", "`prefix train` would reject"),
        ("TRAIN_FLAGS='--seed 1'", "TRAIN_FLAGS holds --seed, which the study sets itself. Use SEEDS"),
        ("TRAIN_FLAGS=-k8", "Use CELLS"),
        ("JUDGE_FLAGS=--judges=opus", "Use JUDGES"),
        ("SFT_FLAGS=--overwrite", "Use REPLACE"),
        ("JUDGE_FLAGS=--dry-run", "Use `make plan`"),
        ("SFT_FLAGS='--rank 2 --rank=4'", "SFT_FLAGS has --rank more than once"),
        ("COMMANDS=1", "COMMANDS must be"),
        ("PROTOCOL=quick", "'exact', 'fast'"),
    ],
)
def test_rejects_invalid_command_line_setting(checkout, arguments, message):
    assert message in get_validation_error(checkout, arguments)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("first.mk", "JUDGE = opus  # Only one JUDGE", "JUDGE is not a setting"),
        ("first.mk", "LOG := $(@D).log\nLAUNCHER = srun --output $(LOG)", "LAUNCHER uses an automatic variable"),
        ("first.mk", "define HELPFUL\nBe kind.\nBe brief.\nendef", "HELPFUL has a line break"),
        ("first.mk", "STEPS ?= 5", "Write `STEPS =`"),
        ("cells.csv", CELLS.replace("5e-4", "0,0005"), "cells.csv:2: k must be an integer"),
        (
            "cells.csv",
            CELLS.replace("large;4", "large;2"),
            "cells.csv:4: the row has the same name or settings as small",
        ),
    ],
)
def test_rejects_invalid_settings_file_or_cells_table(checkout, name, text, message):
    with (checkout / name).open("w" if name == "cells.csv" else "a") as file:
        file.write(text)
    assert message in get_validation_error(checkout)


@pytest.mark.parametrize(("name", "value"), [("EMKIT_PREFIX", "runs/k16"), ("STEPS", "150"), ("STUDY", "runs/s")])
def test_rejects_a_setting_passed_as_an_environment_variable(checkout, name, value):
    assert f"{name} is set" in get_validation_error(checkout, **{name: value})


def test_accepts_custom_variables_that_a_settings_file_references_or_exports(checkout):
    (checkout / "more.mk").write_text("BASE = 1\nSTEPS = $(BASE)${SCALE}\nexport NCCL_DEBUG = INFO\n")
    arguments = "SETTINGS='first.mk more.mk' SCALE=00 CUDA_VISIBLE_DEVICES=1 STUDY=runs/größe+1.0/ POOL_TOKENS=9"
    jobs = run_make(checkout, f"{STAGES} -n study {arguments}", PROTOCOL="fast", POOL_TOKENS="8").stdout
    assert " --steps 100 " in jobs and " --out runs/größe+1.0/teacher" in jobs
