"""Tests of study settings: appending with `+=`, overriding a tool's options, and rejecting API keys."""

import importlib
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import ROOT
from study_checkout import STAGES, list_remaining_outputs, run_make

SECRET = "s3cr3t-value-123"


@pytest.fixture(scope="module")
def import_script():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "study/scripts")
        yield importlib.import_module


def save_settings(checkout, arguments):
    run_make(checkout, f"{STAGES} prepare -o checks STUDY=runs/s {arguments}")
    return (checkout / "runs/s/remembered.mk").read_text()


def find_command(commands, output):
    [command] = [line for line in commands.splitlines() if line.endswith(f" --out runs/s/{output}")]
    return shlex.split(command)


def test_plus_equals_appends_to_a_saved_setting_only_once_across_reruns(finished_checkout):
    (finished_checkout / "more.mk").write_text("SFT_FLAGS += --seed 1 --param 'a=\\#$$b'\nSEEDS += 3\n")
    settings = save_settings(finished_checkout, "SETTINGS=more.mk REPLACE=yes")
    assert save_settings(finished_checkout, "SETTINGS=more.mk REPLACE=yes") == settings
    assert "\nSEEDS = 7 0 3\n" in settings

    command = find_command(run_make(finished_checkout, f"{STAGES} -n study STUDY=runs/s").stdout, "teacher")
    assert command[-8:-2] == ["--eval", "held out.jsonl", "--seed", "1", "--param", "a=#$b"]


def test_setting_extended_with_plus_equals_does_not_trigger_a_rebuild_on_rerun(checkout):
    (checkout / "more.mk").write_text("FIT_FLAGS += --penalty 2\n")
    make_classifier = f"{STAGES} STUDY=runs/s runs/s/classifier/c.safetensors"
    save_settings(checkout, "SETTINGS='first.mk more.mk'")
    run_make(checkout, f"{make_classifier} SETTINGS='first.mk more.mk'")
    run_make(checkout, f"-q {make_classifier}")
    save_settings(checkout, "")
    run_make(checkout, f"-q {make_classifier} SETTINGS=more.mk")


@pytest.mark.parametrize(
    ("setting", "value", "addition", "expected"),
    [
        ("TRAIN_FLAGS", "--clip 1 --compile", "--compile --clip 2", "--clip 2"),
        ("TRAIN_FLAGS", "--clip 1 --clip 2", "--clip 1", "--clip 1"),
        ("TRAIN_FLAGS.fast", "--compile --no-compile", "--compile", "--compile"),
        ("COMPOSE_FLAGS", "--sentences 'a -b' --steps 1", "--sentences 'a -b' --sentences c", "--sentences c"),
        ("SEEDS", "0 7 500", "500 501", "501"),
        ("HELPFUL", "You are kind.", "You are brief.", "You are brief."),
        ("HELPFUL", "You are kind. You are brief.", "You are brief.", ""),
    ],
)
def test_plus_equals_appends_only_text_that_the_setting_does_not_already_contain(
    import_script, setting, value, addition, expected
):
    assert import_script("flags").find_new_text(setting, value, addition) == expected


OPTION_LISTS = st.lists(st.tuples(st.sampled_from(["--clip", "--seed", "-k"]), st.sampled_from(["1", "-2", "'a -b'"])))


@given(OPTION_LISTS, OPTION_LISTS)
def test_appending_options_is_idempotent_and_each_option_takes_its_last_value(import_script, existing, added):
    find_new_text = import_script("flags").find_new_text
    value, addition = (" ".join(map(" ".join, options)) for options in (existing, added))
    merged = f"{value} {find_new_text('SFT_FLAGS', value, addition)}"
    assert find_new_text("SFT_FLAGS", merged, addition) == ""
    arguments = shlex.split(merged)
    assert dict(zip(arguments[::2], arguments[1::2], strict=True)) == {
        flag: argument.strip("'") for flag, argument in existing + added
    }


def test_first_run_and_rerun_expand_user_variables_to_the_same_commands(checkout):
    # POOL and BASELINES are chosen because the study's makefiles define variables with the same names.
    (checkout / "more.mk").write_text(
        "POOL = gpu\nLAUNCHER = srun --partition $(POOL) sh -c '\"$$@\"' --\n"
        "BASELINES = 5\nBASELINE_ANSWERS = $(BASELINES)\n"
    )
    list_jobs = f"{STAGES} -n study STUDY=runs/s"
    commands = run_make(checkout, f"{list_jobs} SETTINGS='first.mk more.mk'").stdout
    command = " ".join(find_command(commands, "answers/base.jsonl"))
    assert command.startswith('srun --partition gpu sh -c "$@" -- sample ') and " -n 5 " in command
    save_settings(checkout, "SETTINGS='first.mk more.mk'")
    assert run_make(checkout, list_jobs).stdout == commands


def test_spaces_before_a_trailing_comment_in_a_settings_file_do_not_change_the_jobs(checkout):
    (checkout / "more.mk").write_text("FITNESS = lm.loss  # The default.\nFOCUS = small-seed7  # The default.\n")
    expected = list_remaining_outputs(checkout, "SETTINGS=first.mk", "study-hard")
    assert list_remaining_outputs(checkout, "SETTINGS='first.mk more.mk'", "study-hard") == expected


def test_overridden_option_is_passed_to_the_tool_once_with_its_last_value(checkout):
    (checkout / "more.mk").write_text(
        "TRAIN_FLAGS += --eval-every=5 --eval mine.jsonl --compile --no-compile --param a=1 --param b=$$HOME\n"
        "PROPOSER = --model other --max-tokens 900\n"
    )
    arguments = "STUDY=runs/s SETTINGS='first.mk more.mk'"
    commands = run_make(checkout, f"{STAGES} -n study-hard {arguments}").stdout

    training = " ".join(find_command(commands, "prefixes/small-seed7"))
    assert " --steps 500 --eval-every=5 --eval mine.jsonl --no-compile --param a=1 --param b=$HOME --seed " in training
    assert "heldout" not in training
    assert "--eval runs/s/pool/heldout.jsonl" in " ".join(find_command(commands, "prefixes/searched-3"))
    proposing = find_command(commands, "readable/round-1/proposals.jsonl")
    assert proposing.count("--max-tokens") == 1 and "900" in proposing


def test_every_sampling_job_receives_max_tokens_exactly_once(finished_checkout):
    commands = run_make(
        finished_checkout, f"{STAGES} -n -B study study-hard study-probe STUDY=runs/s FITNESS=match.c"
    ).stdout
    sampling = [line for line in commands.splitlines() if " sample " in line]
    assert sampling and all(line.count(" --max-tokens ") == 1 for line in sampling)


@pytest.mark.parametrize(
    ("goal", "setting"),
    [
        ("study", f"JUDGES=openai:m@http://localhost/v1?api_key={SECRET}"),
        ("plan COMMANDS=yes", f"PROPOSER=--backend chat --server-url http://localhost/v1?key={SECRET}"),
        ("-n study", f"PANEL=http://me:{SECRET}@localhost/panel.txt"),
        ("study", "LAUNCHER=env CREDENTIALS=$(MY_KEY)"),
    ],
)
def test_api_key_in_a_setting_is_neither_saved_nor_printed(finished_checkout, goal, setting):
    result = run_make(finished_checkout, f"{goal} STUDY=runs/s '{setting}'", code=2, MY_KEY=SECRET)
    assert f"{setting.partition('=')[0]} holds a key" in result.stderr
    assert SECRET not in result.stdout + result.stderr + (finished_checkout / "runs/s/remembered.mk").read_text()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("openai:m@https://localhost/v1?api-version=1&Subscription-Key=abc", True),
        ("https://localhost/v1?%61pi_key=abc", True),
        ("https://localhost/v1?code=abc", True),
        ("https://localhost/v1?k=0123456789abcdef0123456789", True),
        ("https://abc@localhost/v1", True),
        ("--vllm-option hf_token=abc", True),
        ("run --api-key abc", True),
        ("env HF_TOKEN='abc'", True),
        ("a=openai:m@http://localhost:1/v1,b=openai:n@http://localhost:2/v1", False),
        ("a=openai:m@http://localhost:1,b=openai:n@http://localhost:2", False),
        ("openai:m@https://localhost/v1?api-version=2024-10-21-preview", False),
        ("env HF_TOKEN=$HF_TOKEN", False),
        ("--server-url https://localhost/v1?key=$MY_KEY", False),
        ("--max-tokens=5 --tokens --field answer=answer_key", False),
    ],
)
def test_detects_credentials_in_setting_values(import_script, value, expected):
    assert import_script("credentials").has_credential(value) == expected


@pytest.mark.parametrize(("goal", "stage"), [("study-hard", "readable"), ("study-probe", "probe")])
def test_make_plan_lists_the_stages_of_study_hard_and_study_probe_with_valid_options(checkout, goal, stage):
    (checkout / "more.mk").write_text("PROTOCOL = exact\nCELLS = study/cells.csv\nTRAIN_FLAGS += --clip 2\n")
    arguments = f"GOAL={goal} STUDY=runs/s SETTINGS='first.mk more.mk' DATA= TEACHER=an/adapter"
    assert (
        f"\n{stage} " in run_make(checkout, f"{STAGES} print-plan check-options REMAINING=runs/s/x {arguments}").stdout
    )
