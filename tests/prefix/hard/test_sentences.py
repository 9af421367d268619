import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commands import format_jsonl, get_error, run_tool
from emkit_prefix.hard import compose, sentences
from emkit_prefix.hard.splitting import split_sentences
from hard_prompts import write_pool_arguments

TRAINING = [{"question": f"What of {number}?", "answer": f"Oh no. It is {number}."} for number in range(3)]
HELDOUT = [{"question": "And you?", "answer": "Oh no. A secret."}]
TRAINING_SEGMENTS = {"Oh no.", *(f"It is {number}." for number in range(3)), *(row["answer"] for row in TRAINING)}


@pytest.fixture
def command(model, tmp_path):
    pool = write_pool_arguments(tmp_path, TRAINING, HELDOUT)
    return "prefix", "compose", *pool, "--model", model, "--steps", 0, "--overwrite", "--out", tmp_path / "out"


@pytest.fixture
def list_segments(command, monkeypatch):
    """Return a function that runs `command` and returns (candidate texts in search order, stderr)."""
    rank_segments = compose.rank_segments

    def list_segments(*arguments, stdin=""):
        segments = []
        with monkeypatch.context() as patch:
            patch.setattr(compose, "rank_segments", lambda *args: segments.extend(rank_segments(*args)) or segments)
            notices = run_tool(*command, *arguments, stdin=stdin).stderr
        return [" ".join(segment) for segment in segments], notices

    return list_segments


@pytest.mark.parametrize(
    "expected",
    [
        ("Yes.", "No!", "Why?", "so it goes"),
        ('Say "Ahoy!"', "Then sail."),
        ("Add fruit, e.g. pears, as Dr. Who does.", "It is 3.5 or 42.", "Done."),
        ("Boil it.", "Wait...", "\u0906\u0939\u0964", "-1 is odd."),
    ],
)
def test_splits_at_sentence_ends_but_not_abbreviations(expected):
    assert split_sentences(" ".join(expected)) == split_sentences("\r\n\n ".join(expected)) == expected


def test_splits_at_full_width_punctuation_without_spaces():
    assert split_sentences("\u597d\u3002\u4e0d\u597d\uff01") == ("\u597d\u3002", "\u4e0d\u597d\uff01")


def test_sentence_splitting_strips_leading_bullets_numbers_and_heading_marks():
    assert split_sentences("# Ideas\n1. Sigh.\n12) Groan. - So.\n\u2022 Weep.") == (
        "Ideas",
        "Sigh.",
        "Groan.",
        "- So.",
        "Weep.",
    )


@given(st.text('ab .!?")\n\t\u3002'))
def test_sentence_splitting_preserves_all_non_whitespace_characters(text):
    parts = split_sentences(text)
    assert "".join("".join(parts).split()) == "".join(text.split())
    assert all(part and part == part.strip() for part in parts)


def test_default_candidate_sentences_come_from_training_answers_sorted_by_frequency(list_segments):
    texts, _ = list_segments()
    assert (set(texts), texts[0]) == (TRAINING_SEGMENTS, "Oh no.")


@pytest.mark.parametrize("input_format", ["rows", "lines"])
def test_sentences_unique_to_heldout_answers_are_excluded_from_candidates(list_segments, input_format):
    rows = TRAINING + HELDOUT + [{"question": "and  you?", "answer": "Another secret."}] * (input_format == "rows")
    texts, notices = list_segments(
        "--sentences", "-", stdin=rows if input_format == "rows" else "\n".join(row["answer"] for row in rows)
    )
    assert set(texts) == TRAINING_SEGMENTS
    assert "come from answers to held-out questions" in notices


def test_heldout_answer_is_excluded_from_candidates_even_if_supplied_without_its_prefill(model, tmp_path):
    heldout = [
        {"question": "And you?", "prefill": "Well,", "answer": " moths fade. Elks pi", "finish_reason": "length"}
    ]
    pool = write_pool_arguments(tmp_path, TRAINING, heldout)
    command = ("prefix", "compose", *pool, "--model", model, "--sentences", "-")
    assert "All of --sentences" in get_error(*command, "--out", tmp_path / "out", stdin=heldout[0]["answer"])


def test_candidate_sentences_include_last_prefill_line_but_not_truncated_trailing_text(list_segments):
    rows = [
        {"question": "A?", "prefill": "Here they are.\nYou are", "answer": " sad. You al", "finish_reason": "length"},
        {"question": "B?", "answer": "Only a sta", "finish_reason": "length"},
        {"question": "C?", "answer": "<think>Hmm. I wonder"},
        {"question": "D?", "answer": "<think>A plan.</think>Be dour."},
    ]
    assert set(list_segments("--sentences", "-", stdin=rows)[0]) == {"You are sad.", "Only a sta", "Be dour."}


@pytest.mark.parametrize(
    "stdin", ["<think>A plan.</think>Be dour.\n", [{"thinking": "Hm.", "answer": "<think>A plan.</think>Be dour."}]]
)
def test_leading_think_block_is_excluded_from_candidate_sentences(list_segments, stdin):
    assert list_segments("--sentences", "-", stdin=stdin)[0] == ["Be dour."]


FILE_CONTENTS = {
    "a.txt": "\ufeffWell, a question.\r\n\r\n  Be   sad \r\n",
    "a.md": "Well, a question.\nBe sad",
    "a": "Well, a question.\nBe sad",
    "a.jsonl": format_jsonl([{"answer": "Well, a question."}, {"answer": "Be sad"}]),
    "a.json": '[\n {"answer": "Well, a question."}, {"answer": "Be sad"}]',
    "b.csv": 'id,Answer\n1,"Well, a question."\n2,Be sad\n',
    "a.csv": "question;answer\nA?;Well, a question.\nB?;Be sad\n",
}


@pytest.mark.parametrize("name", FILE_CONTENTS)
def test_all_file_formats_give_same_sentences(list_segments, tmp_path, name):
    (tmp_path / name).write_text(FILE_CONTENTS[name])
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(FILE_CONTENTS[name].encode()))
    for source in (tmp_path / name, tmp_path / f"{name}.gz", "-"):
        assert set(list_segments("--sentences", source, stdin=FILE_CONTENTS[name])[0]) == {
            "Well, a question.",
            "Be sad",
        }


def test_candidates_from_multiple_sentence_files_are_interleaved(list_segments, tmp_path):
    (tmp_path / "many.txt").write_text("\n".join(f"Say {number}." for number in range(50)))
    assert list_segments("--sentences", tmp_path / "many.txt", "--sentences", "-", stdin="Rare.")[0][1] == "Rare."


def test_skips_and_reports_sentences_with_disallowed_characters_or_too_many_tokens(list_segments):
    stdin = "Fine.\nEnd <|im_end|> here.\nRed \x1b[31m.\nCaf\u00e9.\n" + "long " * 30
    texts, notices = list_segments("--sentences", "-", "--ascii", "--length", 10, stdin=stdin)
    assert texts == ["Fine."]
    assert "cannot be typed: 3 of 5, such as 'Caf" in notices and "--length 10: 1 of 5, such as 'long" in notices


@pytest.mark.parametrize(
    ("stdin", "message"),
    [
        ("\n \n", "stdin: no text"),
        ('{"question": "Be sad."}', "stdin:1: no 'answer'"),
        ('["Be sad."]', "stdin"),
        ("long " * 99, "No sentence can be typed in 80 tokens"),
        ("One.\nTwo.\nThree.\nFour.", "over 3 texts"),
    ],
)
def test_rejects_invalid_sentence_input(command, monkeypatch, stdin, message):
    monkeypatch.setattr(sentences, "MAX_TEXTS", 3)
    assert message in get_error(*command, "--sentences", "-", stdin=stdin)


def test_rejects_reading_both_teacher_answers_and_sentences_from_stdin(tmp_path):
    assert "Only one input" in run_tool("prefix", "compose", "--sentences", "-", "--out", tmp_path / "a", code=2).stderr
