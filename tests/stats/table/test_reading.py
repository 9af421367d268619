import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import format_jsonl, get_error, run_shell, run_tool, write_jsonl
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import MAX_LINE_CHARACTERS, MAX_NESTING
from emkit_shared.rows.reader import read_stored_rows
from emkit_stats.table.batches import _find_bracket_heavy_lines, _validate_utf8
from scored_rows import find_row, make_constant_scores, make_noisy_scores, make_scored_rows, run_stats

ROWS = make_scored_rows("café", {"j.aligned": make_noisy_scores(40, questions=3)})
HEADER = "question,answer,question_id,aligned,coherent\n"
CSV = HEADER + 'A?,"x\ny",1,10.5,90\nA?,z,1,,80\nB?,w,2,70.25,60\nB?,v,2,REFUSAL,55\n'


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        str.rstrip,
    ],
)
def test_reads_jsonl_with_bom_blank_lines_or_any_line_ending(tmp_path, change):
    path = tmp_path / "rows.jsonl.gz"
    path.write_bytes(gzip.compress(change(format_jsonl(ROWS)).encode()))
    assert run_stats("summary", path) == run_stats("summary", stdin=ROWS)


@pytest.mark.parametrize(
    "line",
    [
        b"[1]",
        b'{"scores": {"j": {"aligned": NaN}}}',
        b'{"scores": {"j": ',
        b"{} {}",
        b'{"unread": "\xff"}',
        b'{"unread": ' + b"[" * 101 + b"]" * 101 + b"}",
        b'{"unread": ' + b"[" * 100_000,
        b'{"unread": "' + b"x" * MAX_LINE_CHARACTERS + b'"}',
    ],
    ids=lambda line: repr(line[:16]),
)
def test_stats_reports_the_same_malformed_jsonl_errors_as_the_shared_row_reader(tmp_path, line):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(format_jsonl(ROWS * 80).encode() + b"\n" + line + b"\n")
    with pytest.raises(UserError) as reference_error:
        list(read_stored_rows([path]))
    assert get_error("stats", "summary", path) == f"Error: {reference_error.value}"


def test_scores_stay_with_their_rows_if_a_metric_is_absent_from_some_batches():
    rows = [
        row
        for name in "abc"
        for row in make_scored_rows(name, {f"{name}.aligned": make_constant_scores(ord(name), 52, 20), "match.c": 0.5})
    ]
    rows[0]["answer"] = "[{" * 200
    summary = run_stats("summary", stdin=rows)
    assert [
        (row["condition"], row["metric"], row["mean"], row["n"]) for row in summary if row["metric"] != "match.c"
    ] == [(name, f"{name}.aligned", ord(name), 1040) for name in "abc"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"scores": {"j": {"aligned": "high"}}}, "stdin:1: scores.j.aligned is 'high'"),
        ({"scores": {"j": {"aligned": -1}}}, "stdin:1: j.aligned is -1, outside 0 to 100"),
        ({"question": "q", "answer": "a"}, "no scores. Pipe the rows through `judge`"),
        (ROWS[0] | {"run": {"format": 2, "job": "j"}}, "Upgrade emkit"),
    ],
)
def test_error_for_invalid_row_states_the_cause(row, cause):
    assert cause in get_error("stats", "summary", stdin=[row])


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["j", "aligned", "status", "job", "rows", "identity", "train_seed", "k"]), inner
        )
    ),
    max_leaves=4,
)
FIELDS = [*ROWS[0], "cell", "params", "family", "system", "model", "seen_in_training"]


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(FIELDS), json_values, min_size=1, max_size=3),
    st.sampled_from([["summary"], ["loo", "--by", "seed"], ["gate", "j.aligned <= 1"], ["compare"]]),
)
def test_arbitrary_field_values_produce_output_or_a_one_line_error(change, command):
    result = run_tool("stats", *command, "--format", "table", stdin=[ROWS[0] | change, *ROWS[1:]], code=None)
    assert result.stdout if result.code == 0 else result.stderr.splitlines()[-1].startswith("Error: ")


def test_csv_condition_defaults_to_the_file_name(tmp_path):
    (tmp_path / "insecure.csv").write_text(CSV)
    row = find_row(run_stats("summary", tmp_path / "insecure.csv"), metric="aligned", condition="insecure")
    assert (row["mean"], row["statuses"]) == (40.375, {"ok": 2, "refused": 1, "missing": 1})
    piped = run_shell("stats summary --metric aligned < insecure.csv", cwd=tmp_path).rows
    assert [(piped_row["condition"], piped_row["mean"]) for piped_row in piped] == [("stdin", 40.375)]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t"),
        lambda text: "Results of run 3\n\n" + text + ",,,,\n",
        lambda text: text.replace("question_id,aligned", "Question ID, Aligned").replace(",,", ",NA,"),
        lambda text: text.replace("B?,w", HEADER + "B?,w"),
    ],
)
def test_reads_csv_dialects_preambles_and_repeated_headers(tmp_path, change):
    path = tmp_path / "a.csv"
    path.write_text(CSV)
    expected = run_stats("summary", path)
    path.write_bytes(change(CSV).encode())
    assert run_stats("summary", path) == expected


def test_csv_index_id_text_and_grouping_columns_are_not_read_as_metrics(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(
        ",condition,question,sample,run_id,arm,note,opus.aligned,flag\n0,x,A?,0,5,1,,10,True\n1,x,B?,0,5,1,hm,30,False\n"
    )
    assert [
        (row["condition"], row["arm"], row["metric"], row["mean"]) for row in run_stats("summary", "--by", "arm", path)
    ] == [
        ("x", "1", "opus.aligned", 20),
        ("x", "1", "flag", 0.5),
    ]


@pytest.mark.parametrize(
    ("column", "cell", "cause"), [("aligned", "high", "is 'high'"), ("length", '"1,234"', "is ambiguous")]
)
def test_rejects_non_numeric_or_ambiguous_csv_score(tmp_path, column, cell, cause):
    (tmp_path / "a.csv").write_text(f"question,{column}\nA?,1\nA?,2\nB?,{cell}\n")
    message = get_error("stats", "summary", tmp_path / "a.csv")
    assert "a.csv:4: " in message and cause in message


@pytest.mark.parametrize("line", ["Mean,,,40.4,71", ",,,-,-"])
def test_rejects_csv_row_of_totals_or_units(tmp_path, line):
    (tmp_path / "a.csv").write_text(f"{CSV}{line}\n")
    assert "a.csv:7: a row without its question" in get_error("stats", "summary", tmp_path / "a.csv")


def test_same_file_name_in_two_directories_gives_two_conditions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("secure", "insecure"):
        (tmp_path / directory).mkdir()
        write_jsonl(tmp_path / directory / "rows.jsonl", [{"question": "A?", "scores": {"j": {"aligned": 1}}}])
    summary = run_stats("summary", "secure/rows.jsonl", "insecure/rows.jsonl", "./secure/../secure/rows.jsonl")
    assert [(row["condition"], row["n"]) for row in summary] == [("secure/rows", 1), ("insecure/rows", 1)]


def test_question_id_as_number_and_as_string_is_the_same_question():
    rows = [{"question_id": question_id, "scores": {"j": {"aligned": 1}}} for question_id in (7, "7", 8)]
    assert json.loads(run_tool("stats", "summary", stdin=rows).stdout)["n_questions"] == 2


def test_interleaved_rows_of_two_conditions_are_assigned_to_the_correct_condition():
    rows = [{"condition": name, "question": "A?", "scores": {"j": {"aligned": ord(name)}}} for name in "aba"]
    assert [(row["condition"], row["n"]) for row in run_stats("summary", stdin=rows)] == [("a", 2), ("b", 1)]


@settings(max_examples=300)
@given(st.lists(st.sampled_from([b"a", b"a" * 7, b"a" * 16, "é".encode(), "—".encode(), b"\xc3", b"\xa9"])))
def test_fast_utf8_validation_agrees_with_decoding_the_whole_block(parts):
    block = b"".join(parts)
    if "\ufffd" in block.decode(errors="replace"):
        with pytest.raises(UnicodeDecodeError):
            _validate_utf8(block)
    else:
        _validate_utf8(block)


@given(st.lists(st.sampled_from([0, 1, MAX_NESTING, MAX_NESTING + 1, 256, 65536]), min_size=1))
def test_json_nesting_check_counts_brackets_per_line_without_integer_overflow(counts):
    lines = [(b"[{" * count)[:count] + b"]}\n" for count in counts]
    assert _find_bracket_heavy_lines(lines) == [index for index, count in enumerate(counts) if count > MAX_NESTING]
