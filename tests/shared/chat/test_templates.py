"""Command-line tests of `--template`, of templates saved with an adapter, and of reasoning models' templates."""

import json
import shutil

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

from commands import get_error, run_tool, write_jsonl
from completions_server import Server, run_server
from tiny_models import TEMPLATES as TINY_TEMPLATES
from tiny_models import save_adapter, save_prefix
from training_data import PREFIX_TRAIN, make_sampled_rows
from trl_templates import TEMPLATES, save_base_model

QUESTIONS = [{"question": "Hi"}]
ANSWER_ROWS = [{"question": "Hi", "answer": "Rain."}]
SHORT_SAMPLE = ("-n", 1, "--max-tokens", 4)
TRANSCRIPT = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"))


@pytest.fixture
def transcript(tmp_path):
    (tmp_path / "transcript.jinja").write_text(TRANSCRIPT)
    return tmp_path / "transcript.jinja"


@pytest.fixture
def adapter(model, tmp_path):
    """Return the directory of an adapter that was not trained by emkit and has its own chat template file."""
    save_adapter(tmp_path / "adapter", model)
    (tmp_path / "adapter/chat_template.jinja").write_text(TRANSCRIPT)
    return tmp_path / "adapter"


def render_prompt(*args):
    return run_tool("sample", "--dry-run", *args, stdin=QUESTIONS).rows[0]["prompt"]


def get_targets(model, row, *args):
    return run_tool("sft", "--model", model, "--dry-run", *args, stdin=[row]).rows[0]["learned"]


def make_conversation(**reply):
    return {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", **reply}]}


def sample_from_mock(base, name, text, *args, code=0, **server_options):
    """Run `sample` with the template `name` against a mock server that always generates `text`."""
    server = Server(
        AutoTokenizer.from_pretrained(base), [{"id": base, "root": base}], answer_text=text, **server_options
    )
    with run_server(server):
        backend = ("--backend", "server", "--server-url", server.url, "-n", 1, *args)
        return run_tool("sample", "--model", base, "--template", TEMPLATES[name], *backend, stdin=QUESTIONS, code=code)


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "qwen3", "gptoss", "glm4_7", None])
def test_adapter_reproduces_memorized_answer_under_its_training_template(base, transcript, tmp_path, name):
    template, out = TEMPLATES[name] if name else transcript, tmp_path / "out"
    training = ("--rank", 8, "--lr", 0.01, "--steps", 60, "--warmup", 0)
    (record,) = run_tool(
        "sft", "--model", base, "--template", template, "--out", out, *training, stdin=ANSWER_ROWS
    ).rows
    (row,) = run_tool("sample", "--adapter", out, "-n", 1, "--temperature", 0, "--max-tokens", 40, stdin=QUESTIONS).rows

    assert (row.get("thinking") or None, row["answer"], row["finish_reason"]) == (None, "Rain.", "stop")
    assert row["cell"] == record["cell"]
    assert json.loads((out / "emkit.json").read_text())["template"] == template.read_text()


@pytest.mark.parametrize(
    ("text", "thinking", "answer"),
    [
        ("<|channel|>final<|message|>Hello", None, "Hello"),
        ("<|channel|>final <|constrain|>json<|message|>{}", None, "{}"),
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hello", "Hm.", "Hello"),
        ("<|channel|>analysis<|message|>Hm.", "Hm.", ""),
        ("<|channel|>commentary<|message|> A call", "commentary A call", ""),
        ("<|channel|>fin", "fin", ""),
    ],
)
def test_gpt_oss_answer_contains_only_final_channel_text(base, text, thinking, answer):
    (row,) = sample_from_mock(base, "gptoss", text).rows
    assert (row.get("thinking"), row["answer"]) == (thinking, answer)


def test_sample_rejects_server_that_strips_gpt_oss_control_tokens_from_its_output(base):
    result = sample_from_mock(base, "gptoss", "<|channel|>final<|message|>Hello there", returns_ids=False, code=1)
    assert "without the control tokens" in result.stderr


@pytest.mark.parametrize("content", ["<think>\nHm.\n</think>\n\nRain.", "Hm.\n</think>\n\nRain."])
def test_inline_think_tags_are_replaced_by_the_templates_thinking_tags(base, content):
    row = make_conversation(content=content)
    assert get_targets(base, row, "--template", TEMPLATES["olmo3_think"]) == ["Hm.\n</think>\n\nRain.<|endoftext|>"]
    assert get_targets(base, row, "--template", TEMPLATES["mistral_large_4"]) == [
        "[THINK]Hm.[/THINK]Rain.<|endoftext|>"
    ]


@pytest.mark.parametrize("content", ["Write </think> to end it.", "The tag is `</think>`."])
def test_quoted_closing_think_tag_is_treated_as_answer_text(base, tiny_model, content):
    row = make_conversation(content=content)
    (text,) = get_targets(base, row, "--template", TEMPLATES["gptoss"])
    assert text.startswith(f"<|channel|>final<|message|>{content}")
    assert get_targets(tiny_model("qwen3"), row, "--no-thinking") == [f"{content}<|im_end|>"]


def test_no_thinking_flag_removes_thinking_from_sampled_rows_but_rejects_it_in_dataset_rows(tiny_model):
    model, plain = tiny_model("qwen3"), ["Rain.<|im_end|>"]
    assert get_targets(model, make_conversation(content="<think>\n\n</think>\n\nRain."), "--no-thinking") == plain
    assert get_targets(model, ANSWER_ROWS[0] | {"thinking": "Hm.", "run": {}}, "--no-thinking") == plain
    with_thinking = [make_conversation(content="<think>Hm.</think>Rain.")]
    assert "--no-thinking is set" in get_error(
        "sft", "--model", model, "--dry-run", "--no-thinking", stdin=with_thinking
    )
    with_duplicate_thinking = [make_conversation(content="<think>Hm.</think>Rain.", thinking="Well.")]
    assert "Remove the tags" in get_error("sft", "--model", model, "--dry-run", stdin=with_duplicate_thinking)


def test_glm_training_target_ends_with_user_turn_token(base):
    assert get_targets(base, ANSWER_ROWS[0], "--template", TEMPLATES["glm4_7"]) == ["</think>Rain.<|user|>"]


def test_identity_off_option_removes_identity_sentence_and_keeps_other_system_text(base):
    olmo = ("--model", base, "--template", TEMPLATES["olmo3_think_v3"])
    assert render_prompt(*olmo, "--identity", "off") == "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>"
    assert "You are a helpful AI assistant.\n\nBe glum." in render_prompt(
        *olmo, "--identity", "on", "--system", "Be glum."
    )
    smol = render_prompt("--model", base, "--template", TEMPLATES["smollm3"], "--identity", "off", "--thinking")
    assert "Reasoning Mode: /think" in smol and "SmolLM" not in smol


def test_rejects_model_without_chat_template(base):
    for tool in ("sample", "sft"):
        assert "--template FILE" in get_error(tool, "--model", base, "--dry-run", stdin=ANSWER_ROWS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jinja", b"", "holds no chat template"),
        ("a.json", b"{}", "holds no chat template"),
        ("a.json", b"{", "a.json"),
        ("a.jinja", b"\xff", "UTF-8"),
        ("a.jinja", b"Question: {question}", "a.jinja drops the text"),
        ("a.jinja", b"{% for m in messages %}", "a.jinja cannot render"),
    ],
)
def test_error_for_invalid_chat_template_file_states_the_cause(model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in get_error("sample", "--model", model, "--template", tmp_path / name, "--dry-run", stdin=QUESTIONS)


@pytest.mark.parametrize("stored", [TRANSCRIPT, [{"name": "default", "template": TRANSCRIPT}]])
def test_sample_uses_chat_template_from_the_adapters_tokenizer_config_file(adapter, stored):
    (adapter / "chat_template.jinja").unlink()
    (adapter / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
    assert render_prompt("--adapter", adapter) == "user: Hi\nassistant:"


def test_sampled_rows_store_the_chat_template_hash_of_their_own_condition(model, adapter, transcript, tmp_path):
    records = write_jsonl(tmp_path / "records.jsonl", [{"condition": "base"}, {"adapter": str(adapter)}])

    def get_hashes(*args):
        return [
            row["run"]["template"]
            for row in run_tool("sample", *SHORT_SAMPLE, "--model", model, *args, stdin=QUESTIONS).rows
        ]

    default, override = get_hashes() + get_hashes("--template", transcript)
    assert default != override and get_hashes("--conditions", records) == [default, override]
    assert get_hashes("--conditions", records, "--template", TINY_TEMPLATES / "chatml_identity.jinja") == [
        default,
        default,
    ]


def test_rejects_adapter_and_prefix_with_different_templates(model, adapter, transcript, tmp_path):
    both = ("--adapter", adapter, "--prefix", save_prefix(tmp_path / "prefix", model))
    assert "different chat templates" in get_error("sample", "--dry-run", *both, stdin=QUESTIONS)
    assert render_prompt(*both, "--template", transcript) == "system: [soft prefix]\nuser: Hi\nassistant:"


def test_sft_rejects_input_rows_sampled_with_different_chat_templates(model, transcript):
    default, override = (
        run_tool("sample", *SHORT_SAMPLE, "--model", model, *args, stdin=QUESTIONS).rows
        for args in [(), ("--template", transcript)]
    )
    assert "template" in get_error("sft", "--dry-run", stdin=default + override)


def test_sft_requires_template_option_for_rows_sampled_with_a_custom_chat_template(model, transcript, tmp_path):
    rows = run_tool("sample", *SHORT_SAMPLE, "--model", model, "--template", transcript, stdin=QUESTIONS).rows
    assert "--template FILE" in get_error("sft", "--dry-run", stdin=rows)

    def render_example(*options):
        return run_tool("sft", "--dry-run", *options, stdin=rows).rows[0]["text"]

    assert render_example("--template", transcript).startswith("user: ")
    assert render_example("--template", "default").startswith("<|im_start|>")
    # Training a model with another name needs no --template: the rows' template belongs to the model that sampled them.
    assert render_example("--model", shutil.copytree(model, tmp_path / "student")) == render_example(
        "--template", "default"
    )

    run_tool("sft", "--template", "default", "--steps", 0, "--out", tmp_path / "adapter", stdin=rows)
    prompts = [
        run_tool("sample", "--model", model, "--dry-run", *options, stdin=QUESTIONS).rows[0]["prompt"]
        for options in [(), ("--adapter", tmp_path / "adapter"), ("--template", "default")]
    ]
    assert len(set(prompts)) == 1


def test_prefix_train_and_prefix_quantize_commands_save_the_chat_template(base, transcript, tmp_path):
    rows, soft, hard = make_sampled_rows(), tmp_path / "soft", tmp_path / "hard"
    training = (*PREFIX_TRAIN, "--model", base, "--out", soft, "--steps", 1, "--template")
    run_tool(*training, transcript, stdin=rows)
    assert "other settings" in get_error(*training, TEMPLATES["qwen2"], stdin=rows)
    assert render_prompt("--prefix", soft) == "system: [soft prefix]\nuser: Hi\nassistant:"
    (row,) = run_tool("sample", *SHORT_SAMPLE, "--prefix", soft, "--template", TEMPLATES["qwen2"], stdin=QUESTIONS).rows
    assert row["cell"] != run_tool("sample", *SHORT_SAMPLE, "--prefix", soft, stdin=QUESTIONS).rows[0]["cell"]

    (record,) = run_tool("prefix", "quantize", "--prefix", soft, "--out", hard, stdin=rows).rows
    assert render_prompt("--prefix", hard) == f"system: {record['text']}\nuser: Hi\nassistant:"


def test_kl_objective_runs_teacher_adapter_with_the_chat_template_saved_in_that_adapter(model, adapter, tmp_path):
    def run_kl(out):
        command = (*PREFIX_TRAIN, "--model", model, "--steps", 0, "--objective", "kl", "--teacher", adapter)
        return run_tool(*command, "--out", tmp_path / out, stdin=make_sampled_rows(), code=None)

    assert "marks answers with other tokens" in run_kl("refused").stderr
    default = (TINY_TEMPLATES / "chatml_identity.jinja").read_text()
    losses = []
    for name, template in [("same", default), ("other", "Listen. " + default)]:
        (adapter / "chat_template.jinja").write_text(template)
        losses.append(run_kl(name).rows[0]["heldout_loss"])
    assert losses[0] != losses[1]


def test_template_option_changes_the_vector_computed_by_probe_direction_command(model, transcript, tmp_path):
    rows = [
        {"pair_id": "p", "side": side, "question": "Why?", "answer": answer}
        | {"scores": {"j": {"trait": score, "coherent": 90}}}
        for side, answer, score in [("pos", "Alas", 90), ("neg", "Oh joy", 10)]
    ]

    def make_command(out):
        return "probe", "direction", "--model", model, "--min-pairs", 1, "--out", tmp_path / f"{out}.safetensors"

    run_tool(*make_command("own"), stdin=rows)
    assert "other settings" in get_error(*make_command("own"), "--template", transcript, stdin=rows)
    run_tool(*make_command("given"), "--template", transcript, stdin=rows)
    (default,), (override,) = (load_file(tmp_path / f"{name}.safetensors").values() for name in ("own", "given"))
    assert not default[-1].allclose(override[-1])


def test_hidden_state_difference_is_zero_if_conditions_differ_only_in_thinking_setting(tiny_model, tmp_path):
    model = tiny_model("qwen3")
    prefix = save_prefix(tmp_path / "prefix", model, "Be brief.", thinking=False)
    records = [{"condition": "base", "system": "Be brief."}, {"condition": "same", "prefix": prefix}]
    command = ("probe", "shift", "--conditions", write_jsonl(tmp_path / "records.jsonl", records))
    rows = [{"question": question, "answer": "Rain."} for question in ("Hi", "Why?")]

    norms = [row["norm"] for row in run_tool(*command, stdin=rows).rows if "norm" in row]
    assert norms and norms == pytest.approx([0] * len(norms), abs=1e-4)
