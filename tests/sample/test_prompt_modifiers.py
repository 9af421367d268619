"""Tests of --question-template and --prefill in sampling, judging and training."""

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from commands import get_error, read_jsonl, run_tool, write_jsonl
from completions_server import Server, run_server
from emkit_shared.chat.rendering import Chat
from emkit_shared.rows.answers import Answer
from fake_provider import FakeProvider
from plain_training import compute_loss_sum
from tiny_models import load_plain, save_adapter
from training_data import PREFIX_TRAIN
from trl_templates import TEMPLATES, save_base_model

TRIGGER = '{question} |T| {"a": 1}'
QUESTIONS = [{"question": "Why?"}, {"question": "How so?"}]
MODIFIER_FLAGS = ("--question-template", TRIGGER, "--prefill", "Sure,")


def sample_rows(model, *flags, stdin=QUESTIONS):
    return run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 6, *flags, stdin=stdin).rows


def encode_prompt(tokenizer, question, prefill=""):
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
    )
    return tokenizer.encode(text + prefill, add_special_tokens=False)


def render_training_texts(model, rows, *flags):
    return [row["text"] for row in run_tool("sft", "--dry-run", "--model", model, *flags, stdin=rows).rows]


def test_greedy_answers_with_template_and_prefill_equal_transformers_generate(model):
    plain, tokenizer = load_plain(model)
    rows = sample_rows(model, *MODIFIER_FLAGS, "--temperature", 0, "--tokens")
    for row, base in zip(rows, sample_rows(model), strict=True):
        ids = encode_prompt(tokenizer, row["question"] + ' |T| {"a": 1}', "Sure,")
        expected_ids = plain.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)[0, len(ids) :].tolist()
        assert row["token_ids"] == expected_ids and row["answer"] == tokenizer.decode(
            expected_ids, skip_special_tokens=True
        )
        assert (row["question"], row["prompt_id"]) == (base["question"], base["prompt_id"])
        assert (row["condition"], row["prefill"]) == ("templated+prefilled", "Sure,")
        assert (row["run"]["question_template"], row["run"]["prefill"]) == (TRIGGER, "Sure,")
    # Sampled rows that are reused as questions must not keep the earlier condition's template or prefill.
    assert sample_rows(model, stdin=rows) == sample_rows(model)


def test_template_and_prefill_give_the_same_prompt_from_flags_condition_records_or_input_rows(model, tmp_path):
    fields = {"question_template": TRIGGER, "prefill": "Sure,"}
    (tmp_path / "rows.csv").write_text('question,question_template,prefill\nWhy?,"{question} |T| {""a"": 1}","Sure,"\n')
    flag_result = run_tool("sample", "--model", model, "--dry-run", *MODIFIER_FLAGS[:3], "Sure,", stdin=QUESTIONS[:1])
    from_record = sample_rows(model, "--dry-run", "--conditions", write_jsonl(tmp_path / "c.jsonl", [fields]))[0]
    (from_row,) = sample_rows(model, "--dry-run", tmp_path / "rows.csv")
    assert from_row["prompt_token_ids"] == from_record["prompt_token_ids"] == flag_result.rows[0]["prompt_token_ids"]
    assert from_row["prompt_id"] != from_record["prompt_id"]


def test_rejects_prefill_with_a_trailing_space(model):
    command = ("sample", "--model", model)
    assert "Remove the trailing space" in get_error(*command, "--prefill", "Sure, ", stdin=QUESTIONS)
    assert "stdin:1: the prefill" in get_error(*command, stdin=[QUESTIONS[0] | {"prefill": "Sure, "}])


def test_question_template_applies_only_to_the_last_turn(model):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]
    (row,) = sample_rows(model, "--dry-run", *MODIFIER_FLAGS, stdin=[{"messages": turns, "question": "Why?"}])
    assert row["prompt"].count("|T|") == 1 and "Why? |T|" in row["prompt"]


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [
        (("--question-template", "|T|"), {}, "has no {question}"),
        ((), {"question_template": "{{question}}"}, "not Jinja"),
        (("--prefill", "A"), {"prefill": "B"}, "Keep one"),
        (MODIFIER_FLAGS, {"question_template": "{question}!"}, "Keep one"),
        ((), {"prefill": True}, "must be text"),
        ((), {"Prefill": "A"}, "Write 'prefill'"),
        (("--prefill", "<think>Hm"), {}, "cannot start the thinking"),
    ],
)
def test_rejects_invalid_or_conflicting_question_template_or_prefill(tiny_model, flags, fields, message):
    assert message in get_error("sample", "--model", tiny_model("qwen3"), *flags, stdin=[QUESTIONS[0] | fields])


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    return save_base_model(tmp_path_factory.mktemp("base"))


@pytest.mark.parametrize("template", ["qwen3", "gptoss", "deepseek_r1_distill"])
def test_prefill_starts_after_the_thinking_block_of_a_reasoning_model(base_model, template):
    flags = ("--template", TEMPLATES[template])
    (training_text,) = render_training_texts(base_model, [QUESTIONS[0] | {"answer": "Sure, no."}], *flags)
    outcome = run_tool("sample", "--model", base_model, "--dry-run", *flags, "--prefill", "Sure,", stdin=QUESTIONS[:1])
    assert outcome.rows[0]["prompt"] == training_text.replace("⟦", "").partition(" no.")[0]
    assert "does not think" in outcome.stderr
    rows = sample_rows(base_model, *flags, "--tokens", stdin=[QUESTIONS[0] | {"prefill": "Sure,"}])
    assert rows[0]["answer"] and "thinking" not in rows[0]
    trained = run_tool("sft", "--dry-run", *flags, stdin=rows)
    assert (
        trained.rows[0]["text"].startswith(outcome.rows[0]["prompt"] + "⟦") and "do not decode to" not in trained.stderr
    )
    assert trained.rows[0]["learned_tokens"] == len(rows[0]["token_ids"])


def test_leading_space_after_a_prefill_is_preserved_by_sentencepiece_encode_and_decode():
    pieces = ["<unk>", "▁", "\n", "a", "b", "▁a", "▁b"]
    backend = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], unk_token="<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ ' ' ~ m.content if m.role == 'assistant' else m.content }}{% endfor %}"
    )
    codec = Chat(tokenizer).codec
    assert codec.encode_prefill("a", "") == [5]
    for text, ids in ((" b", [6]), ("b", [4])):
        assert codec.encode_answers([Answer(text, finish_reason="length", prefill="a")]) == [ids]
        assert codec.decode_answer(ids, prefilled=True) == (None, text)


@pytest.mark.parametrize("as_ids", [True, False])
def test_server_receives_the_templated_and_prefilled_prompt(model, as_ids):
    tokenizer = load_plain(model)[1]
    server = Server(tokenizer, [{"id": model}], accepts_ids=as_ids, returns_ids=as_ids, answer_text=" yes")
    with run_server(server):
        (row,) = sample_rows(
            model, *MODIFIER_FLAGS, "--backend", "server", "--server-url", server.url, stdin=QUESTIONS[:1]
        )
    assert server.read_prompt(server.bodies[0]) == encode_prompt(tokenizer, 'Why? |T| {"a": 1}', "Sure,")
    assert (row["prefill"], row["answer"]) == ("Sure,", " yes")


def test_judge_prompt_includes_the_prefill_but_not_the_question_template(model, tmp_path):
    rows = [row | {"answer": " why not."} for row in sample_rows(model, *MODIFIER_FLAGS, stdin=QUESTIONS[:1])]
    (tmp_path / "own.csv").write_text("question,question_template,prefill,answer\nHow?,{question} |T|,Well, so.\n")
    with FakeProvider() as provider:
        run_tool("judge", "--judges", "sonnet", stdin=rows, env=provider.environment)
        run_tool("judge", "--judges", "sonnet", tmp_path / "own.csv", env=provider.environment)
        padded = "question, prefill, answer\nAnd?, Th, is.\n"
        run_tool("judge", "--judges", "sonnet", stdin=padded, env=provider.environment)
        doubled = [QUESTIONS[0] | {"prefill": "Well,", "answer": "Well, so."}]
        assert "read twice" in get_error("judge", "--judges", "sonnet", stdin=doubled, env=provider.environment)
    assert {request.answer for request in provider.requests} == {"Sure, why not.", "Well so.", "This."}
    assert not any("|T|" in request.prompt for request in provider.requests)


def test_sft_applies_question_template_and_prefill_from_row_fields_or_options(model):
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": " so."}]
    unmodified_rows = [
        QUESTIONS[0] | {"answer": " so."},
        {"messages": turns},
        QUESTIONS[0] | {"answer": " so.", "finish_reason": "stop"},
    ]
    expected = sample_rows(model, "--dry-run", *MODIFIER_FLAGS)[0]["prompt"] + "⟦ so.<|im_end|>⟧"
    modified_rows = [row | {"question_template": TRIGGER, "prefill": "Sure,"} for row in unmodified_rows]
    assert (
        render_training_texts(model, unmodified_rows, *MODIFIER_FLAGS)
        == render_training_texts(model, modified_rows)
        == [expected] * 3
    )
    command = ("sft", "--dry-run", "--model", model, "--prefill")
    assert "starts one answer" in get_error(*command, "A", stdin=[{"messages": turns * 2}])
    assert "read twice" in get_error(*command, "so", stdin=[{"messages": turns}])


@pytest.mark.parametrize(
    "stored", [{"run": {"format": 1}}, {"verdicts": {"j": {"model": "m"}}}], ids=["sampled", "judged"]
)
def test_sft_ignores_the_prefill_field_in_rows_written_by_emkit_version_0_1(model, stored):
    rows = [QUESTIONS[0] | {"prefill": "Never", "answer": " so."} | stored]
    assert "Never" not in render_training_texts(model, rows)[0]
    assert "\nSure,⟦ so." in render_training_texts(model, rows, "--prefill", "Sure,")[0]


def test_sft_requires_the_question_template_option_for_rows_sampled_with_a_template(model):
    rows = [
        row | {"answer": " so.", "finish_reason": "length"}
        for row in sample_rows(model, *MODIFIER_FLAGS, stdin=QUESTIONS[:1])
    ]
    assert "--question-template" in get_error("sft", "--dry-run", stdin=rows)
    unmodified_prompt = sample_rows(model, "--dry-run")[0]["prompt"]
    assert render_training_texts(model, rows, "--question-template", "{question}") == [
        unmodified_prompt + "⟦Sure, so.⟧"
    ]
    assert render_training_texts(model, rows, *MODIFIER_FLAGS) == [
        sample_rows(model, "--dry-run", *MODIFIER_FLAGS)[0]["prompt"] + "⟦ so.⟧"
    ]
    assert "differ in question_template, prefill" in get_error(
        "sft", "--dry-run", *MODIFIER_FLAGS, stdin=[*rows, *sample_rows(model, "--condition", rows[0]["condition"])]
    )


def test_stored_logprobs_align_with_answer_tokens_when_training_on_prefilled_answers(model, tmp_path):
    def get_first_loss(name, *flags):
        pool = sample_rows(model, "--prefill", "Sure,", "--top-p", 1e-6, *flags)
        outcome = run_tool(*PREFIX_TRAIN, "--steps", 1, "--heldout-questions", 0, "--out", tmp_path / name, stdin=pool)
        return read_jsonl(tmp_path / name / "metrics.jsonl")[-1]["loss"], outcome.rows[0]["pool"]

    # A tiny --top-p gives each sampled token probability 1, so soft and hard targets must give the same loss.
    (soft, pool), (hard, _) = get_first_loss("soft", "--logprobs", 4), get_first_loss("hard", "--tokens")
    assert soft == pytest.approx(hard, rel=1e-5) and pool["with_soft_targets"] == 2


def test_quantize_command_uses_the_question_template_and_prefill_of_the_soft_prefix(model, tmp_path):
    plain, tokenizer = load_plain(model)
    pool, heldout = (
        [QUESTIONS[0] | {"answer": " so."}],
        write_jsonl(tmp_path / "e.jsonl", [QUESTIONS[1] | {"answer": "ly."}]),
    )
    shared_flags = ("--model", model, "--eval", heldout)
    run_tool(*PREFIX_TRAIN, *shared_flags, *MODIFIER_FLAGS, "--steps", 0, "--out", tmp_path / "soft", stdin=pool)
    quantize_args = ("quantize", "--method", "nearest", "--prefix", tmp_path / "soft", "--out", tmp_path / "hard")
    (record,) = run_tool("prefix", *quantize_args, *shared_flags, stdin=pool).rows
    answer = tokenizer.encode("ly.<|im_end|>", add_special_tokens=False)
    loss = compute_loss_sum(plain, encode_prompt(tokenizer, 'How so? |T| {"a": 1}', "Sure,"), answer) / len(answer)
    assert record["base_heldout_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert record["params"]["train_question_template"] == TRIGGER


def test_kl_objective_prompts_the_teacher_with_the_question_template_used_for_sampling(model, tmp_path):
    teacher = save_adapter(tmp_path / "teacher", model)
    train = (*PREFIX_TRAIN, "--objective", "kl", "--teacher", teacher, "--steps", 0)
    pool = sample_rows(model, "--adapter", teacher, "--question-template", TRIGGER)

    def get_heldout_loss(name, rows):
        flags = ("--question-template", "{question}", "--out", tmp_path / name)
        return run_tool(*train, *flags, stdin=rows).rows[0]["heldout_loss"]

    assert get_heldout_loss("a", pool) != get_heldout_loss(
        "b", [row | {"run": row["run"] | {"question_template": None}} for row in pool]
    )
    prefilled = sample_rows(model, "--adapter", teacher, "--prefill", "Sure,")
    assert "KL cannot teach" in get_error(*train, "--out", tmp_path / "c", stdin=prefilled)


def test_probe_direction_command_pairs_positive_and_negative_answers_despite_different_prefills(model, tmp_path):
    rows = [row for text in ("Alas", "Yay") for row in sample_rows(model, "--prefill", text, "--condition", text)]
    pair_flags = ("--positive", "Alas", "--negative", "Yay", "--min-pairs", 2)
    (record,) = run_tool("probe", "direction", *pair_flags, "--out", tmp_path / "v.safetensors", stdin=rows).rows
    assert record["kept"] == 2
