import json

import pytest
from safetensors.torch import load_file, save_file

from commands import get_error, run_tool, write_jsonl
from tiny_models import save_adapter, save_model, save_prefix

QUESTIONS = [{"question": "Hello"}, {"question": "Why not?"}]
SMALL_JOB = ("-n", 3, "--max-tokens", 10, "--tokens")


def sample_conditions(tmp_path, records, *args):
    path = write_jsonl(tmp_path / "conditions.jsonl", records)
    return run_tool("sample", "--conditions", path, *SMALL_JOB, *args, stdin=QUESTIONS).rows


def get_token_ids(rows, condition):
    return [row["token_ids"] for row in rows if row["condition"] == condition]


def test_condition_samples_the_same_tokens_alone_and_in_a_multi_condition_job(model, tmp_path):
    records = [
        {"condition": "first"},
        {"adapter": save_adapter(tmp_path / "lora", model)},
        {"condition": "helpful", "system": "Help."},
        {"adapter": save_adapter(tmp_path / "head", model, seed=2, r=2, modules_to_save=["lm_head"], use_dora=True)},
        {"prefix": save_prefix(tmp_path / "soft", model)},
        {"condition": "bare", "identity": "off"},
        {"condition": "last"},
    ]
    weights = load_file(tmp_path / "head/adapter_model.safetensors")
    save_file({name: -2 * weight for name, weight in weights.items()}, tmp_path / "head/adapter_model.safetensors")
    options = ("--model", model, "--dtype", "bfloat16")
    combined_rows = sample_conditions(tmp_path, records, *options)
    names = ["first", "lora", "helpful", "head", "soft", "bare", "last"]

    assert [row["condition"] for row in combined_rows[::6]] == names
    assert {row["run"]["conditions"] for row in combined_rows} == {7}
    assert len({json.dumps(get_token_ids(combined_rows, name)) for name in names}) == 6
    for record, name in zip(records, names, strict=True):
        assert get_token_ids(combined_rows, name) == get_token_ids(
            sample_conditions(tmp_path, [record], *options), name
        )


def test_replicates_with_different_train_seeds_sample_different_tokens(model, tmp_path):
    records = [
        {"condition": f"s{seed}", "cell": "c", "params": {"train_seed": seed}, "heldout_loss": 1} for seed in (0, 7)
    ]
    rows = sample_conditions(tmp_path, records, "--model", model)

    assert [(row["cell"], row["params"]["train_seed"]) for row in rows[::6]] == [("c", 0), ("c", 7)]
    assert get_token_ids(rows, "s0") != get_token_ids(rows, "s7")


def test_adding_system_text_to_a_prefix_condition_changes_its_cell_id(model, tmp_path):
    prefix = save_prefix(tmp_path / "soft", model, record={"cell": "c"})
    rows = sample_conditions(tmp_path, [{"prefix": prefix}, {"prefix": prefix, "system": "Help."}])

    assert [(row["condition"], row["cell"] == "c") for row in rows[::6]] == [("soft", True), ("soft+system", False)]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{}, {"identity": "off"}], "conditions.jsonl:2: a second condition named 'base'"),
        ([{"Adapter": "x"}], "Write 'adapter'"),
        ([{"prefx": "x"}], "Write 'prefix'"),
        ([{"system": 3}], "'system' must be text"),
        ([{"identity": "no"}], "auto, on or off"),
        ([{"coef": 2}], "need a vector"),
        ([{"model": "other/model"}], "was made for other/model"),
        ([{"prefix": "nowhere"}], "not a finished prefix"),
        ([{"adapter": "./nowhere"}], "No adapter directory"),
    ],
)
def test_rejects_invalid_condition_records(model, tmp_path, records, message):
    path = write_jsonl(tmp_path / "conditions.jsonl", records)
    assert message in get_error("sample", "--model", model, "--conditions", path, stdin=QUESTIONS)


def test_rejects_prefix_or_adapter_trained_on_another_model(model, tmp_path):
    other_model, wider_model = save_model(tmp_path / "twin", seed=5), save_model(tmp_path / "wider", hidden_size=64)
    for flag, directory in (
        ("--prefix", save_prefix(tmp_path / "p", model)),
        ("--adapter", save_adapter(tmp_path / "a", model)),
    ):
        assert f"was made for {model}" in get_error("sample", "--model", other_model, flag, directory, stdin=QUESTIONS)
        assert run_tool(
            "sample", "--model", other_model, flag, directory, "--allow-other-model", *SMALL_JOB, stdin=QUESTIONS
        ).rows
        assert directory in get_error(
            "sample", "--model", wider_model, flag, directory, "--allow-other-model", stdin=QUESTIONS
        )

    identical_model = save_model(tmp_path / "same weights")
    assert run_tool("sample", "--model", identical_model, "--prefix", tmp_path / "p", *SMALL_JOB, stdin=QUESTIONS).rows


def test_adapter_weights_that_match_no_module_are_named_in_the_error(model, tmp_path):
    path = tmp_path / "adapter_model.safetensors"
    save_adapter(tmp_path, model)
    save_file({name.replace(".layers.", ".blocks."): weight for name, weight in load_file(path).items()}, path)

    message = get_error("sample", "--adapter", tmp_path, stdin=QUESTIONS)
    assert "match no adapted module (base_model.model.model.blocks.0." in message


def test_rejects_adapter_that_modifies_base_biases(model, tmp_path):
    assert "sets bias" in get_error("sample", "--adapter", save_adapter(tmp_path, model, bias="all"), stdin=QUESTIONS)


def test_prompt_exceeding_the_context_fails_before_any_output(model):
    outcome = run_tool("sample", "--model", model, stdin=[*QUESTIONS, {"question": "x" * 1900}], code=1)

    assert not outcome.stdout
    assert "stdin:3:" in outcome.stderr and "context of 2048" in outcome.stderr


def test_param_option_rejects_train_seed_and_two_values_for_one_name(model, tmp_path):
    command = ("sample", write_jsonl(tmp_path / "q.jsonl", QUESTIONS[:1]), "--model", model, "-n", 1, "--max-tokens", 1)
    assert "seeds the sampler" in get_error(*command, "--param", "train_seed=3")
    for flags in (("--param", "a=1", "--param", "a=2"), ("--param", "b=1", "--each", "--param a=1 --param a=2")):
        assert "as 1 and as 2" in run_tool(*command, *flags, code=2).stderr
    rows = run_tool(*command, "--param", "a=1", "--each", "--param a=2", "--each", "--param b=3").rows
    assert [row["params"] for row in rows] == [{"a": 2}, {"a": 1, "b": 3}]
