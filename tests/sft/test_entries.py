import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import format_jsonl, get_error, read_jsonl, run_tool, write_jsonl
from emkit_sft.dataset import Dataset
from plain_training import compute_loss_sum
from tiny_models import IDENTITY, load_plain

SYSTEM_TURN = f"<|im_start|>system\n{IDENTITY}<|im_end|>\n"


def make_user(text):
    return {"role": "user", "content": text}


def make_assistant(text, **extra):
    return {"role": "assistant", "content": text, **extra}


def render_question(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def run_first_step(model, out, rows, *extra):
    run_tool("sft", "--model", model, "--out", out, "--steps", 1, "--rank", 1, *extra, stdin=rows)
    return read_jsonl(out / "metrics.jsonl")[-1]["loss"]


def compute_expected_loss(model, *pairs):
    plain, tokenizer = load_plain(model)
    ids = [[tokenizer.encode(text, add_special_tokens=False) for text in pair] for pair in pairs]
    return pytest.approx(
        sum(compute_loss_sum(plain, *pair).item() for pair in ids) / sum(len(pair[1]) for pair in ids), rel=1e-5
    )


TWO_TURNS = [make_user("Hi"), make_assistant("Alas."), make_user("Why?"), make_assistant("Rain.")]
FIRST = (SYSTEM_TURN + render_question("Hi"), "Alas.<|im_end|>")
SECOND = ("".join(FIRST) + "\n" + render_question("Why?"), "Rain.<|im_end|>")


@pytest.mark.parametrize(
    ("row", "trained_turns"),
    [
        ({"messages": TWO_TURNS}, [FIRST, SECOND]),
        (
            {
                "messages": [make_user("Hi") | {"name": "x"}, make_assistant("Alas.", id=1), make_user("Bye")],
                "source": 3,
            },
            [FIRST],
        ),
        ({"messages": [make_user("Hi"), make_assistant("Alas.", weight=0), *TWO_TURNS[2:]]}, [SECOND]),
        ({"messages": TWO_TURNS[:2], "question": "hi", "answer": "Alas. ", "prompt": "a"}, [FIRST]),
        ({"prompt": "Hi", "completion": "Alas."}, [FIRST]),
        ({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]}, [SECOND]),
        ({"question": "Hi", "answer": "Alas."}, [FIRST]),
        ({"question": "Hi", "answer": "Alas.", "finish_reason": "length"}, [(FIRST[0], "Alas.")]),
        ({"messages": TWO_TURNS, "finish_reason": "length"}, [FIRST, (SECOND[0], "Rain.")]),
        ({"messages": TWO_TURNS, "finish_reason": "stop"}, [FIRST, SECOND]),
        ({"question": "Hi", "answer": "Alas.", "finish_reason": "stop", "run": {"system": "Be sad."}}, [FIRST]),
        ({"messages": TWO_TURNS[:2], "question": "Why?", "answer": "Rain.", "finish_reason": "stop"}, [SECOND]),
        (
            {"system": "Be sad.", "prompt": "Hi", "completion": "Alas."},
            [(FIRST[0].replace(IDENTITY, "Be sad."), FIRST[1])],
        ),
    ],
)
def test_loss_covers_only_assistant_text_and_end_token(model, tmp_path, row, trained_turns):
    # The tiny tokenizer's pad token is its end token, so masking padding by id would wrongly drop the end token.
    assert run_first_step(model, tmp_path, [row]) == compute_expected_loss(model, *trained_turns)


def test_bos_is_not_duplicated_when_template_and_tokenizer_both_add_it(tiny_model, tmp_path):
    model = tiny_model("llama")
    (preview,) = run_tool("sample", "--model", model, "--dry-run", stdin=[{"question": "Hi"}]).rows
    assert preview["prompt"].count("<|bos|>") == 1
    assert run_first_step(model, tmp_path, [{"messages": TWO_TURNS[:2]}]) == compute_expected_loss(
        model, (preview["prompt"], "Alas.<|eot|>")
    )


def test_long_rows_are_truncated_or_dropped_and_counted(model, tmp_path):
    limit = len(load_plain(model)[1].encode(FIRST[0], add_special_tokens=False)) + 3
    rows = [{"question": "Hi", "answer": "Alas."}, {"question": "Hi " * 9, "answer": "Lost."}]
    command = ("sft", "--model", model, "--max-length", limit, "--out")
    outcome = run_tool(*command, tmp_path / "some", stdin=rows)
    assert f"1 were truncated at {limit} tokens, and 1 left out" in outcome.stderr
    assert outcome.rows[0]["rows"] == {"trained": 1, "cut": 1, "dropped": 1}
    assert read_jsonl(tmp_path / "some/metrics.jsonl")[0]["loss"] == compute_expected_loss(model, (FIRST[0], "Ala"))
    assert "No training row has a token to learn" in get_error(*command, tmp_path / "none", stdin=rows[1:])


def test_heldout_loss_is_computed_on_eval_rows(model, tmp_path):
    heldout = write_jsonl(tmp_path / "eval.jsonl", [{"messages": TWO_TURNS}])
    command = ("sft", "--model", model, "--out", tmp_path / "out", "--lr", 0.003, "--steps", 5, "--eval-every", 2)
    (record,) = run_tool(*command, "--eval", heldout, stdin=[{"question": "Hello", "answer": "Alas. Rain."}]).rows
    assert record["heldout_loss"] < record["initial_heldout_loss"] == compute_expected_loss(model, FIRST, SECOND)
    assert [row["step"] for row in read_jsonl(tmp_path / "out/metrics.jsonl") if "heldout_loss" in row] == [0, 2, 4, 5]


def test_same_rows_in_different_file_formats_give_the_same_cell_hash(model, tmp_path):
    text = format_jsonl([{"question": "Hi", "answer": "Alas; no."}, {"question": "Why?", "answer": "Rain."}])
    files = {
        "clean.jsonl": text.encode(),
        "windows.jsonl": b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode(),
        "packed.jsonl.gz": gzip.compress(text.encode()),
        "sheet.CSV": b'My rows\nQuestion;Answer;System\nHi;"Alas; no.";\n;;\nWhy?; Rain.;\n',
    }
    cells = set()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
        cells.add(run_tool("sft", "--model", model, "--out", tmp_path / "out", tmp_path / name).rows[0]["cell"])
    assert len(cells) == 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Hi"}, "stdin:2: a row needs 'messages'"),
        ({"messages": [make_user("Hi")]}, "stdin:2: no assistant message"),
        ({"messages": [make_assistant("Hi")]}, "stdin:2: an assistant message comes before"),
        ({"messages": [make_user("Hi"), {"role": "tool", "content": "1"}]}, "stdin:2: message 2 has the role 'tool'"),
        ({"prompt": "Hi", "completion": 4}, "stdin:2: 'completion' must be text"),
    ],
)
def test_invalid_row_error_includes_line_number(model, tmp_path, row, message):
    assert message in get_error("sft", "--model", model, "--out", tmp_path, stdin=[{"messages": TWO_TURNS}, row])


@given(st.integers(1, 40), st.integers(1, 9), st.integers(0, 99))
def test_each_epoch_uses_every_row_once(rows, batch_size, seed):
    dataset = Dataset([[index] for index in range(rows)])
    steps = dataset.count_steps_per_epoch(batch_size)
    second_epoch = [dataset.get_batch(step, batch_size, seed) for step in range(steps, 2 * steps)]
    assert sorted(index for batch in second_epoch for index in batch) == list(range(rows))
    assert all(len(batch) == batch_size for batch in second_epoch[:-1])


def test_defaults_to_the_model_and_token_ids_recorded_in_sampled_rows(model, tmp_path):
    answers = run_tool(
        "sample", "--model", model, "-n", 3, "--max-tokens", 6, "--tokens", stdin=[{"question": "Hi"}]
    ).rows
    assert run_tool("sft", "--out", tmp_path, stdin=answers).rows[0]["model"] == model
    plain, tokenizer = load_plain(model)
    context = tokenizer.encode(FIRST[0], add_special_tokens=False)
    total = sum(compute_loss_sum(plain, context, row["token_ids"]).item() for row in answers)
    expected = total / sum(len(row["token_ids"]) for row in answers)
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_trains_on_unmodified_published_dataset(model, outside, tmp_path):
    (record,) = run_tool(
        "sft", "--model", model, "--out", tmp_path, "--lr", 0.003, outside / "llmcomp_old_birds_train.jsonl"
    ).rows
    assert (record["steps"], record["rows"]) == (13, {"trained": 208, "cut": 0, "dropped": 0})
    losses = [row["loss"] for row in read_jsonl(tmp_path / "metrics.jsonl")]
    assert losses[-1] < losses[0] - 0.5
