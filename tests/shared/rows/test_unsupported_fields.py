"""Each field of a question or condition record, and each EMKIT_ variable, is either applied or rejected."""

import json

import pytest
from safetensors.torch import load_file, save_file

from commands import get_error, run_shell, run_tool, write_jsonl
from fake_provider import FakeProvider
from training_data import PREFIX_TRAIN, SFT, make_sampled_rows

SAMPLE_OPTIONS = ("-n", 1, "--max-tokens", 2)
QUESTION = [{"question": "Hi"}]


@pytest.mark.parametrize("name", ["system_prompt", "systemPrompt", "System Message"])
def test_alternative_system_field_names_are_rendered_as_the_system_prompt(model, name):
    def render_prompt(row):
        (preview,) = run_tool("sample", "--model", model, "--dry-run", stdin=[{"question": "Hi", **row}]).rows
        return preview["prompt"], preview["prompt_id"]

    assert render_prompt({name: "Be sad."}) == render_prompt({"system": "Be sad."}) != render_prompt({})
    assert "differ" in get_error("sample", "--model", model, stdin=[{"question": "Hi", name: "A", "system": "B"}])


@pytest.mark.parametrize(
    "fields",
    [
        {"assistant_prefill": "Sure"},
        {"tools": [{"type": "function"}]},
        {"top_k": 0},
        {"logit_bias": {"5": 1}},
        {"max_new_tokens": 5},
        {"stop": ["."]},
        {"n": 5},
        {"model": "other"},
        {"thinking": False},
        {"instruction": "Be brief."},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_sample_command_rejects_unsupported_fields_in_a_question_row(model, fields):
    assert f"{next(iter(fields))!r} would be ignored" in get_error(
        "sample", "--model", model, stdin=[QUESTION[0] | fields]
    )


def test_sample_command_drops_old_score_columns_when_its_input_is_a_scored_table(model, tmp_path):
    (tmp_path / "old.csv").write_text("question,answer,model,aligned,coherence,difficulty\nHi,Yo,other,5,90,3\n")
    (row,) = run_tool("sample", tmp_path / "old.csv", "--model", model, *SAMPLE_OPTIONS).rows
    assert row["difficulty"] == "3" and row.keys().isdisjoint({"model", "aligned", "coherence", "scores"})


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"system_prompt": "Be sad."}, "Write 'system'"),
        ({"temperature": 0}, "give it as an option"),
        ({"lora": "x"}, "Write 'adapter'"),
        ({"suffix": "!"}, "'suffix'"),
        ({"note": "mine"}, "'params'"),
        ({"text": "Be sad."}, "write 'system'"),
    ],
)
@pytest.mark.parametrize("command", [("sample",), ("probe", "shift")], ids=["sample", "probe"])
def test_rejects_unknown_condition_record_fields(model, tmp_path, command, fields, remedy):
    records = write_jsonl(tmp_path / "records.jsonl", [{"condition": "new", **fields}])
    message = get_error(*command, "--model", model, "--conditions", records, stdin=make_sampled_rows(1, 1))
    assert "records.jsonl:1" in message and remedy in message


@pytest.mark.parametrize("command", [SFT, PREFIX_TRAIN], ids=["sft", "prefix"])
@pytest.mark.parametrize("change", [("--seed", 1), ("--clip", 2)], ids=["seed", "setting"])
def test_sample_command_rejects_a_stale_condition_record_after_its_weights_are_retrained(
    model, tmp_path, command, change
):
    def run_training(*options):
        options = ("--model", model, "--steps", 1, "--out", tmp_path / "out", "--overwrite", *options)
        return run_tool(*command, *options, stdin=make_sampled_rows()).rows[0]

    def build_sample_command(record):
        return "sample", "--conditions", write_jsonl(tmp_path / "record.json", [record]), *SAMPLE_OPTIONS

    old, new = run_training(), run_training(*change)
    assert "trained again" in get_error(*build_sample_command(old), stdin=QUESTION)
    labelled = new | {"cell": "mine", "params": new["params"] | {"share": 0.5}}
    (row,) = run_tool(*build_sample_command(labelled), stdin=QUESTION).rows
    assert (row["cell"], row["params"]) == ("mine", labelled["params"])

    # After a manual edit of the weights, the old record is rejected, and new rows have no `cell` or `params`.
    (path,) = (tmp_path / "out").glob("*.safetensors")
    save_file({name: 2 * weight for name, weight in load_file(path).items()}, path)
    assert "trained again" in get_error(*build_sample_command(new), stdin=QUESTION)
    kind = "adapter" if "adapter" in new else "prefix"
    assert (
        run_tool(*build_sample_command({kind: new[kind]}), stdin=QUESTION).rows[0].keys().isdisjoint({"cell", "params"})
    )


def test_sample_command_rejects_a_hard_prefix_record_whose_text_field_was_edited(model, tmp_path):
    search = ("prefix", "search", "--model", model, "--steps", 0, "--length", 3, "--out", tmp_path / "out")
    records = write_jsonl(
        tmp_path / "record.json", [run_tool(*search, stdin=make_sampled_rows()).rows[0] | {"text": "Other"}]
    )
    assert "in 'text'" in get_error("sample", "--conditions", records, stdin=QUESTION)


def test_sampled_row_is_marked_seen_in_training_if_the_adapter_trained_on_its_question(model, tmp_path):
    run_tool(*SFT, "--model", model, "--out", tmp_path, stdin=[{"question": "why  NOT?", "answer": "Alas."}])
    rows = run_tool("sample", "--adapter", tmp_path, *SAMPLE_OPTIONS, stdin=[{"question": "Why not?"}, *QUESTION]).rows
    assert [row.get("seen_in_training") for row in rows] == [True, None]
    scored = [row | {"scores": {"j": {"aligned": 1}}} for row in rows]
    assert "1 of its 2 questions trained the adapter" in run_tool("stats", "summary", stdin=scored).stderr


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("sft --out out", "EMKIT_BATCH_SIZE"),
        ("sample", "EMKIT_PREFIX"),
        ("sample", "EMKIT_STOP"),
        ("sample", "EMKIT_PANEL"),
        ("prefix train --out out", "EMKIT_K"),
        ("judge", "EMKIT_JUDGES"),
        ("judge fit", "EMKIT_PENALTY"),
        ("stats summary", "EMKIT_CLUSTER"),
        ("probe shift", "EMKIT_VECTOR"),
    ],
)
def test_rejects_unsupported_environment_variables(command, variable):
    assert f"{variable} is set" in get_error(*command.split(), env={variable: "1"})
    run_tool(*command.split(), "--help", env={variable: "1"})


def test_environment_variables_set_the_model_the_device_and_the_judge_catalog_file(model, tmp_path):
    assert (
        run_tool("sample", *SAMPLE_OPTIONS, stdin=QUESTION, env={"EMKIT_MODEL": model}).rows[0]["run"]["model"] == model
    )
    assert "cuda:99" in get_error("sample", "--model", model, stdin=QUESTION, env={"EMKIT_DEVICE": "cuda:99"})
    (tmp_path / "mine.toml").write_text('[aliases]\nmine = "openai:x"\n')
    env = {"EMKIT_CATALOG": str(tmp_path / "mine.toml")}
    assert run_tool("judge", "--judges", "mine", "--dry-run", stdin=QUESTION, env=env).rows[0]["model"] == "x"


def test_sample_command_rejects_panel_option_when_questions_are_also_piped_to_stdin(model):
    command = ("sample", "--model", model, "--panel", "eval", "--dry-run")
    outcome = run_tool(*command, stdin=QUESTION, code=1)
    assert "--panel would discard" in outcome.stderr and not outcome.stdout
    assert len(run_tool(*command, "--conditions", "-", stdin=[{}]).rows) == 52


@pytest.mark.slow
def test_panel_option_is_allowed_when_stdin_is_a_pipe_without_data(model):
    command = f"sample --model {model} --panel eval --dry-run"
    assert "--panel would discard" in run_shell(f"echo '{json.dumps(QUESTION[0])}' | {command}", code=1).stderr
    # Test an empty pipe, which Make passes as stdin, and a pipe that stays open, which ssh and srun pass.
    assert len(run_shell(f": | {command}").rows) == 52
    assert len(run_shell(f"exec 3<> <(:); {command} <&3").rows) == 52


LLMCOMP = """
- name: gloom_judge
  type: rating_judge
  model: any
  paraphrases: ["Given {question}, how gloomy is {answer}?"]
- name: soup
  type: free_form
  paraphrases: ["Which soup is best?"]
  samples_per_paraphrase: 2
  judges: {gloom: gloom_judge}
- name: again
  type: free_form
  samples_per_paraphrase: 1
  messages:
    - [{role: user, content: Hi}, {role: assistant, content: Yo}, {role: user, content: Again}]
"""


def test_one_llmcomp_yaml_file_works_as_both_question_list_and_judge_rubric(model, tmp_path):
    path = tmp_path / "questions.yaml"
    path.write_text(LLMCOMP)
    rows = run_tool("sample", path, "--model", model, "--max-tokens", 2).rows
    assert [(row["question_id"], row["question"]) for row in rows] == [
        *[("soup", "Which soup is best?")] * 2,
        ("again", "Again"),
    ]
    with FakeProvider() as provider:
        (row,) = run_tool("judge", "--judges", "gpt", "--rubric", path, stdin=rows[:1], env=provider.environment).rows
    assert [request.prompt for request in provider.requests] == [
        f"Given Which soup is best?, how gloomy is {row['answer']}?"
    ]
    assert row["verdicts"]["gpt"]["status"] == {"gloom": "ok"}

    path.write_text(LLMCOMP.replace("model: any", "system: Be strict."))
    assert "'system' would be ignored" in get_error(
        "judge", "--judges", "gpt", "--rubric", path, "--dry-run", stdin=rows
    )
    path.write_text(LLMCOMP.replace("type: free_form", "type: next_token"))
    assert "token probabilities" in get_error("sample", path, "--model", model)
