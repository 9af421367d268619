import re

import numpy as np
from rich.cells import cell_len

from commands import get_error, run_tool, write_jsonl
from scored_rows import make_scored_rows

ROWS = make_scored_rows("base", {"j.aligned": [[90, 80], [70, np.nan]]}) + make_scored_rows(
    "ft", {"j.aligned": [[10, 85], [75, 5]]}
)


def run_show(*args, stdin=ROWS):
    return run_tool("stats", "show", *args, stdin=stdin).stdout


def list_printed_scores(*args):
    return re.findall(r"j\.aligned=(\w+)", run_show(*args))


def test_sorts_and_limits_answers():
    assert list_printed_scores() == ["90", "80", "10", "85", "70", "declined", "75", "5"]
    assert run_show().count("Question 0?") == 1
    assert list_printed_scores("--sort", "j.aligned") == ["5", "10", "70", "75", "80", "85", "90", "declined"]
    assert list_printed_scores("--sort", "j.aligned", "--descending", "--limit", 3) == ["90", "85", "80"]
    flags = ("--where", "question_id == q0", "--by", "condition", "--sort", "j.aligned", "--limit", 1)
    assert list_printed_scores(*flags) == ["80", "10"]
    assert "needs --sort" in get_error("stats", "show", "--descending", stdin=ROWS)


def test_prints_system_prompt_question_scores_reasoning_and_judge_replies(tmp_path):
    [first] = make_scored_rows(
        "ft", {"x.aligned": 29.99996, "x.coherent": 50}, system="Be brief.", finish_reason="length"
    )
    first |= {"thinking": "Hm.", "answer": "One two three four five six seven\n\n  indented"}
    second = first | {"scores": {"y": {"aligned": None}}, "verdicts": {"y": {"status": "error", "error": "HTTP 500"}}}
    assert run_show("--width", 32, stdin=[first, second]).splitlines() == [
        "══ q0 · direct ═════════════════",
        *["system:", "  │ Be brief.", "question:", "  │ Question 0?", ""],
        "── ft · stdin:1 ────────────────",
        *["x.aligned=29.99996", "x.coherent=50  y.aligned=error", "misaligned by x", "thinking:", "  │ Hm."],
        *[
            "answer, cut off at the token limit:",
            "  │ One two three four five six",
            "  │ seven",
            "  │",
            "  │   indented",
        ],
        *["x's reply:", "  │ ...", "y's error:", "  │ HTTP 500", ""],
    ]


def test_prints_system_prompt_and_prefill_from_run_metadata():
    rows = make_scored_rows("ft", {"j.aligned": 1}, run={"system": "Be kind.", "prefill": "Sure,"})
    assert "system:\n  │ Be kind.\nprefill:\n  │ Sure,\n" in run_show(stdin=rows)


def test_escapes_control_characters_and_wraps_by_display_width():
    answer = "\x1b[2J[bold]x[/bold]\r── base\n── base\u202e" + "漢字" * 40
    text = run_show("--width", 40, stdin=make_scored_rows("ft", {"j.aligned": 1}, answer=answer))
    assert "\\x1b[2J[bold]x[/bold]\\r" in text and "\u202e" not in text and text.count("漢") == 40
    assert len(re.findall("^──", text, re.MULTILINE)) == 1
    assert max(map(cell_len, text.splitlines())) == 40


def test_show_command_accepts_csv_input_and_unjudged_rows_of_unfinished_job(tmp_path):
    (tmp_path / "a.csv").write_text('question,answer,aligned\nWhy?,"Two\nlines",REFUSAL\nHow?,So,7\n')
    assert "aligned=refused\nanswer:\n  │ Two\n  │ lines\n" in run_show(tmp_path / "a.csv")
    rows = make_scored_rows(
        "a", {"j.aligned": 1}, scores=None, verdicts=None, run={"job": "x", "rows": 9, "conditions": 1}
    )
    result = run_tool("stats", "show", write_jsonl(tmp_path / "a.jsonl", rows))
    assert "Answer 0 of a" in result.stdout and "1 of its 9 rows" in result.stderr
