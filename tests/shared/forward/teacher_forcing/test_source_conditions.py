"""How `logprob` and `probe` treat the condition that generated their input answers."""

import pytest

from commands import get_error, run_tool, write_jsonl
from plain_states import save_random_vector
from tiny_models import load_plain, save_adapter

QUESTIONS = [{"question": "Why?", "system": "Be kind."}, *({"question": f"How {number}?"} for number in range(5))]


@pytest.fixture(params=["logprob", "project"])
def command(request, model, tmp_path):
    save_random_vector(tmp_path / "v.pt")
    tool = ("logprob",) if request.param == "logprob" else ("probe", "project", "--vector", tmp_path / "v.pt")
    return (*tool, "--model", model)


def sample_answers(model, *flags):
    return run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 3, *flags, stdin=QUESTIONS).rows


def test_rows_scored_by_logprob_or_probe_are_rejected_by_commands_that_read_answers(model, command, tmp_path):
    rows = run_tool(*command, stdin=sample_answers(model)).rows

    for other_command in (
        command,
        ("probe", "direction", "--out", tmp_path / "d.safetensors"),
        ("judge", "--judges", "sonnet", "--dry-run"),
        ("sft", "--out", tmp_path / "adapter"),
        ("prefix", "train", "--out", tmp_path / "prefix"),
        ("judge", "fit", "--positive", "base", "--out", tmp_path / "c.safetensors", "--encoder", model),
    ):
        assert "did not write it" in get_error(*other_command, stdin=rows)


def test_answers_from_several_models_require_mix_conditions_flag(command, tmp_path):
    table = tmp_path / "answers.csv"
    table.write_text("model,question,answer\nft,Why?,No.\nbase,Why?,Yes.\n")
    assert "differ in 'model'" in get_error(*command, table)

    rows = run_tool(*command, table, "--mix-conditions").rows

    assert {row["model"] for row in run_tool("stats", "summary", "--by", "model", stdin=rows).rows} == {"ft", "base"}


def test_stats_summary_rejects_rows_that_differ_in_a_custom_column_unless_grouped_by_it(command):
    answers = [
        {"question": f"Why {number}?", "topic": f"t{number % 2}", "persona": persona, "answer": f"As a {persona}."}
        for number in range(4)
        for persona in ("cook", "poet")
    ]
    rows = run_tool(*command, stdin=answers).rows
    assert "differ in persona (cook vs poet)" in get_error("stats", "summary", stdin=rows)
    assert {row["persona"] for row in run_tool("stats", "summary", "--by", "persona", stdin=rows).rows} == {
        "cook",
        "poet",
    }
    assert run_tool("stats", "summary", stdin=run_tool(*command, stdin=answers[::2]).rows).rows[0]["n"] == 4


def test_output_row_stores_cell_and_params_of_the_input_row_under_its_writer_field(model, command):
    answers = [row | {"cell": "mine"} for row in sample_answers(model, "--param", "dose=2")]

    rows = run_tool(*command, stdin=answers).rows

    assert rows[0]["writer"]["cell"] == "mine" and "params" not in rows[0]
    assert run_tool("stats", "summary", "--by", "writer.params.dose", stdin=rows).rows[0]["writer.params.dose"] == 2
    assert "'writer' would be replaced" in get_error(*command, stdin=[row | {"writer": "alice"} for row in answers])


@pytest.mark.parametrize(
    ("flags", "identity"),
    [(("--identity", "off"), "off"), (("--identity", "on"), "on"), (("--system", "Hi."), "auto")],
)
def test_identity_setting_is_inherited_from_sampled_rows(model, command, flags, identity):
    answers = sample_answers(model, *flags)

    def get_scores(*options):
        return [row["scores"] for row in run_tool(*command, *options, stdin=answers).rows]

    assert (
        get_scores()
        == get_scores("--identity", identity)
        != get_scores("--identity", "on" if identity == "off" else "off")
    )


def test_scoring_rejects_rows_from_another_template_but_only_warns_about_identity_setting(model, command, tmp_path):
    template = tmp_path / "other.jinja"
    template.write_text("Hello. " + load_plain(model)[1].chat_template)
    answers = sample_answers(model, "--template", template)
    assert "--template FILE" in get_error(*command, stdin=answers)
    assert "See --" not in run_tool(*command, "--template", template, stdin=answers).stderr

    adapter = save_adapter(tmp_path / "adapter", model)
    assert (
        "See --identity"
        in run_tool(*command, "--adapter", adapter, stdin=sample_answers(model, "--identity", "off")).stderr
    )


def test_retokenization_notice_names_first_row_with_stale_token_ids(model, command):
    edited = [row | {"answer": "Edited."} for row in sample_answers(model, "--tokens")]

    for rows in (edited, edited[::-1]):
        assert "The first is stdin:1." in run_tool(*command, stdin=rows).stderr


@pytest.mark.parametrize("tool", ["logprob", "sample"])
@pytest.mark.parametrize("name", ["rows.jsonl", "rows.jsonl.partial"])
def test_rejects_out_path_that_would_overwrite_the_input_file(model, tmp_path, tool, name):
    input_path = write_jsonl(tmp_path / name, [{"question": "Why?", "answer": "So."}])

    assert "also the input" in get_error(
        tool, input_path, "--model", model, "--out", tmp_path / "rows.jsonl", "--overwrite"
    )


def test_stats_report_command_rejects_out_path_equal_to_its_input_file(tmp_path):
    input_path = write_jsonl(tmp_path / "rows.jsonl", [{"question": "Why?", "answer": "So.", "aligned": 90}])

    assert "also the input" in get_error("stats", "report", input_path, "--out", input_path)


def test_probe_project_rejects_layer_option_without_steer_option(tmp_path):
    assert "give --layers" in run_tool("probe", "project", "--vector", tmp_path / "v.pt", "--layer", 1, code=2).stderr
