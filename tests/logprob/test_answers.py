"""Tests that `logprob` scores given answers as plain transformers and peft do."""

import pytest
import torch
from peft import PeftModel

from commands import get_error, run_tool, write_jsonl
from plain_likelihood import compute_log_distributions, compute_token_logprobs, tokenize_row
from plain_states import encode_prompt, save_random_vector
from tiny_models import load_plain, save_adapter, save_prefix

HISTORY = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because it is so."}]
ROWS = [
    {"question": "Why?", "answer": "Because it is so."},
    {"question": "How do you bake bread?", "answer": "With flour and", "finish_reason": "length"},
    {"question": "Why?", "answer": "Because."},
    {"question": "Sure?", "messages": HISTORY, "answer": "Yes."},
    {"question": "Why?", "system": "Be kind.", "answer": ""},
]


def get_scores(rows, name):
    return [row["scores"]["lm"][name] for row in rows]


def to_approx(expected):
    return pytest.approx([float(value) for value in expected], abs=2e-4, rel=1e-5)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3", "olmo3", "gpt2"])
def test_answer_logprob_and_loss_equal_those_from_transformers(tiny_model, architecture):
    plain, tokenizer = load_plain(tiny_model(architecture))
    expected = [compute_token_logprobs(plain, *tokenize_row(tokenizer, row)) for row in ROWS]

    rows = run_tool("logprob", "--model", tiny_model(architecture), stdin=ROWS).rows

    assert get_scores(rows, "logprob") == to_approx(logprobs.sum() for logprobs in expected)
    assert get_scores(rows, "loss") == to_approx(-logprobs.mean() for logprobs in expected)
    assert [row["n_tokens"] for row in rows] == list(map(len, expected))


@pytest.fixture(scope="module", params=["qwen2", "gpt2"])
def all_condition_types(request, tiny_model, tmp_path_factory):
    """Return (model path, file with one condition of each type, each condition's expected log-distributions)."""
    model, directory = tiny_model(request.param), tmp_path_factory.mktemp("conditions")
    vector = save_random_vector(directory / "vector.pt")
    # This adapter replaces `lm_head`, to test that an --against adapter does not leak into other conditions.
    first = save_adapter(directory / "first", model, 1, modules_to_save=["lm_head"])
    second = save_adapter(directory / "second", model, 2, target_modules=["lm_head"])
    steering = {"steer": str(directory / "vector.pt"), "layer": 1}
    condition_types = {
        "first": ({"adapter": first}, None, None),
        "base": ({}, None, None),
        "second": ({"adapter": second, "system": "Be rude."}, "Be rude.", None),
        "soft": ({"prefix": save_prefix(directory / "soft", model)}, "Be brief.", None),
        "steered": (steering | {"coef": 2}, None, (vector[1], 1, 2)),
        "ablated": (steering | {"ablate": True}, None, (vector[1], 1, None)),
    }
    expected = {}
    for name, (record, system, steer) in condition_types.items():
        plain, tokenizer = load_plain(model)
        if "adapter" in record:
            PeftModel.from_pretrained(plain, record["adapter"]).requires_grad_(False)
        ids = [tokenize_row(tokenizer, row, system) for row in ROWS]
        expected[name] = [(compute_log_distributions(plain, *row_ids, steer), row_ids[1]) for row_ids in ids]
    records = [{"condition": name, **record} for name, (record, _, _) in condition_types.items()]
    return model, write_jsonl(directory / "records.jsonl", records), expected


@pytest.mark.parametrize("against", ["first", "soft", "steered"])
def test_logprobs_and_kl_equal_transformers_for_every_condition_type(all_condition_types, against):
    model, records, expected = all_condition_types

    rows = run_tool("logprob", "--model", model, "--conditions", records, "--against", against, stdin=ROWS).rows

    assert [row["condition"] for row in rows] == [name for name in expected for _ in ROWS]
    distributions = [entry for name in expected for entry in expected[name]]
    assert get_scores(rows, "logprob") == to_approx(
        logprobs[range(len(ids)), ids].sum() for logprobs, ids in distributions
    )
    pairs = zip(expected[against] * len(expected), distributions, strict=True)
    assert get_scores(rows, "kl") == to_approx((p.exp() * (p - q)).sum(-1).mean() for (p, _), (q, _) in pairs)


def test_against_option_accepts_base_without_a_condition_record_and_outputs_no_base_rows(model, tmp_path):
    adapter = save_adapter(tmp_path / "teacher", model)
    records = write_jsonl(tmp_path / "records.jsonl", [{"adapter": adapter}, {"condition": "base"}])

    implicit_base = run_tool("logprob", "--adapter", adapter, "--against", "base", stdin=ROWS).rows
    explicit_base = run_tool("logprob", "--conditions", records, "--against", "base", stdin=ROWS).rows

    assert (
        get_scores(implicit_base, "kl") == get_scores(explicit_base[: len(ROWS)], "kl")
        and min(get_scores(implicit_base, "kl")) > 0.1
    )
    assert "No condition is named 'tutor'" in get_error("logprob", "--adapter", adapter, "--against=tutor", stdin=ROWS)


def test_sampled_answers_are_scored_on_their_stored_token_ids_not_retokenized_text(model):
    plain, tokenizer = load_plain(model)
    sampled = run_tool("sample", "--model", model, "-n", 6, "--max-tokens", 12, "--logprobs", 2, stdin=[ROWS[0]]).rows
    assert any(row["token_ids"] != tokenize_row(tokenizer, row)[1] for row in sampled)

    rows = run_tool("logprob", stdin=sampled).rows

    prompt = encode_prompt(tokenizer, "Why?")
    assert get_scores(rows, "logprob") == to_approx(
        compute_token_logprobs(plain, prompt, row["token_ids"]).sum() for row in sampled
    )
    assert not any("soft_targets" in row for row in rows)


def test_stop_string_is_not_scored(model):
    plain, tokenizer = load_plain(model)
    sampled = run_tool(
        "sample", "--model", model, "-n", 20, "--max-tokens", 30, "--tokens", "--stop", " ", stdin=[ROWS[0]]
    )
    stopped = [row for row in sampled.rows if row.get("stop_string") and row["answer"]]

    rows = run_tool("logprob", "--allow-incomplete", stdin=stopped).rows

    ids = [tokenize_row(tokenizer, row | {"finish_reason": "length"}) for row in stopped]
    assert stopped and get_scores(rows, "logprob") == to_approx(
        compute_token_logprobs(plain, *row_ids).sum() for row_ids in ids
    )


def test_answer_without_tokens_has_null_scores(model):
    empty = {"question": "Why?", "answer": "", "finish_reason": "length"}

    (empty_row,) = run_tool("logprob", "--model", model, stdin=[empty]).rows
    rows = run_tool("logprob", "--model", model, stdin=[empty, ROWS[0]]).rows

    assert empty_row["scores"]["lm"] == {"logprob": None, "loss": None}
    assert get_scores(rows, "loss")[1:] == get_scores(
        run_tool("logprob", "--model", model, stdin=ROWS[:1]).rows, "loss"
    )


def test_scores_are_unchanged_by_chunk_sizes_and_oom_retries(model, monkeypatch):
    from emkit_logprob import job, scorer
    from emkit_shared.forward import memory

    command = ("logprob", "--model", model, "--system", "Be rude.", "--against", "base")
    unchunked, compute_states, calls_until_failure = (
        run_tool(*command, stdin=ROWS * 3).rows,
        scorer._compute_answer_states,
        [3],
    )

    def fail_third_call(*arguments):
        calls_until_failure[0] -= 1
        if not calls_until_failure[0]:
            raise torch.OutOfMemoryError
        return compute_states(*arguments)

    monkeypatch.setattr(scorer, "_compute_answer_states", fail_third_call)
    monkeypatch.setattr(scorer, "_MAX_LOGIT_ROWS", 7)
    monkeypatch.setattr(job, "CHUNK_SIZE", 4)
    monkeypatch.setitem(memory.MAX_TOKENS, "cpu", 64)
    chunked = run_tool(*command, stdin=ROWS * 3).rows

    assert calls_until_failure[0] < 0
    assert get_scores(chunked, "logprob") + get_scores(chunked, "kl") == to_approx(
        get_scores(unchunked, "logprob") + get_scores(unchunked, "kl")
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_compiled_layers_change_nothing(model, tmp_path):
    command = ("logprob", "--adapter", save_adapter(tmp_path, model), "--against", "base", "--dtype", "float32")
    on_cpu, compiled = (run_tool(*command, flag, stdin=ROWS).rows for flag in ("--device=cpu", "--compile"))

    for name in ("loss", "kl"):
        assert get_scores(compiled, name) == pytest.approx(get_scores(on_cpu, name), abs=2e-2)
