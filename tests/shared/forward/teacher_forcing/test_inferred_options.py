"""Commands infer their model options from the `run` field of sampled rows, regardless of the rows' order."""

import shutil

import pytest

from commands import get_error, run_tool

QUESTIONS = [{"question": text} for text in ("Hi", "Why?")]
EXTERNAL_ROWS = [{"question": "When?", "answer": "Now."}]


def sample_answers(model, *flags):
    return run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 3, *flags, stdin=QUESTIONS).rows


@pytest.fixture(params=["sft", "prefix", "logprob"])
def command(request, tmp_path):
    training = ("--steps", 1, "--overwrite", "--out", tmp_path / "out")
    return {"sft": ("sft", *training), "prefix": ("prefix", "train", *training), "logprob": ("logprob",)}[request.param]


@pytest.mark.parametrize(
    ("first_flags", "second_flags", "explicit_flags"),
    [
        ((), ("--quantize", "4bit"), ("--quantize", "none")),
        ((), ("--no-thinking",), ("--no-thinking",)),
        (("--thinking",), ("--no-thinking",), ("--thinking",)),
    ],
)
def test_rows_that_differ_in_quantization_or_thinking_need_an_option_to_choose_the_setting(
    tiny_model, command, first_flags, second_flags, explicit_flags
):
    first_rows, second_rows = (
        sample_answers(tiny_model("qwen3"), *first_flags),
        sample_answers(tiny_model("qwen3"), "--seed", 1, *second_flags),
    )
    for rows in (first_rows + second_rows, second_rows + first_rows):
        assert " ".join(explicit_flags) in get_error(*command, "--mix-conditions", stdin=rows)
    run_tool(*command, "--mix-conditions", *explicit_flags, stdin=first_rows + second_rows)


def test_rows_from_two_models_require_model_flag_unless_weights_are_identical(tiny_model, command, tmp_path):
    first_rows, second_rows = sample_answers(tiny_model()), sample_answers(tiny_model("qwen3"), "--no-thinking")
    for rows in (first_rows + second_rows, second_rows + first_rows):
        assert "Choose with --model" in get_error(*command, "--mix-conditions", stdin=rows)
        run_tool(*command, "--mix-conditions", "--model", tiny_model(), stdin=rows)

    (tmp_path / "link").symlink_to(tiny_model())
    run_tool(*command, stdin=first_rows + sample_answers(tmp_path / "link", "--seed", 1))


def test_rows_with_different_thinking_settings_need_thinking_option_even_with_model_option(
    tiny_model, command, tmp_path
):
    student = shutil.copytree(tiny_model("qwen3"), tmp_path / "student")
    first_rows, second_rows = (
        sample_answers(tiny_model("qwen3"), "--thinking"),
        sample_answers(tiny_model("qwen3"), "--no-thinking"),
    )
    for rows in (first_rows + second_rows, second_rows + sample_answers(student)):
        assert "--no-thinking" in get_error(*command, "--mix-conditions", "--model", student, stdin=rows)
    run_tool(*command, "--mix-conditions", "--model", tiny_model(), stdin=first_rows + second_rows)


def test_mixing_quantized_and_unquantized_rows_is_rejected_without_mix_conditions_flag(model, command):
    rows = sample_answers(model) + sample_answers(model, "--seed", 1, "--quantize", "4bit")
    assert "differ in quantize" in get_error(*command, "--quantize", "none", stdin=rows)


def test_logprob_infers_model_even_if_first_row_has_no_run_metadata(model, tmp_path, monkeypatch, tiny_model):
    rows = EXTERNAL_ROWS + sample_answers(model)
    assert {row["run"]["model"] for row in run_tool("logprob", "--mix-conditions", stdin=rows).rows} == {str(model)}
    # Unlike `logprob`, `sft` picks its model from the first row, so a later row from another model is an error.
    monkeypatch.setattr("emkit_shared.model.source.DEFAULT_MODEL", str(tiny_model("llama")))
    assert "Choose with --model" in get_error("sft", "--mix-conditions", "--out", tmp_path, stdin=rows)


def test_chat_template_mismatch_is_detected_in_rows_after_the_first(model, command, tmp_path):
    template = tmp_path / "other.jinja"
    template.write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}")
    rows = (
        EXTERNAL_ROWS
        + sample_answers(model, "--template", template)
        + sample_answers(model, "--template", template, "--seed", 1)
    )
    options = ("--mix-conditions", "--model", model)
    assert f"stdin:{len(EXTERNAL_ROWS) + 1}: run.template" in get_error(*command, *options, stdin=rows)
    run_tool(*command, *options, "--template", "default", stdin=rows)
