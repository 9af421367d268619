"""Every tool reads the same rows from a file, whatever its file format or data set format."""

import csv
import gzip
import json
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import format_jsonl, get_error, run_shell, run_tool
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import read_json_lines
from emkit_shared.pipe.files.tables import parse_list_cell
from fake_provider import FakeProvider
from training_data import PREFIX_TRAIN, SFT

PAIRS = [("Name a use.\n\nA whisk", "Eggs."), ("Why rain?", "Clouds."), ("Who?", "Nobody.")]
STANDARD_ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
DATASET_FORMATS = {
    "alpaca": [
        {"instruction": question.partition("\n\n")[0], "input": question.partition("\n\n")[2], "output": answer}
        for question, answer in PAIRS
    ],
    "sharegpt": [
        {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}
        for question, answer in PAIRS
    ],
    "completion": [{"prompt": question, "completion": answer} for question, answer in PAIRS],
    "messages": [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
        for question, answer in PAIRS
    ],
}


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pd.DataFrame(rows, index=range(len(rows) - 1, -1, -1)).sort_index(ascending=False).to_parquet(path, index=True)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(map(row.get, rows[0]) for row in rows)])
    else:
        path.write_text(json.dumps(rows, indent=2) if path.suffix == ".json" else format_jsonl(rows))
    return path


@pytest.fixture(scope="module")
def provider():
    with FakeProvider() as server:
        yield server


def run_judge(provider, *args, **options):
    return run_tool("judge", "--judges", "gpt", *args, env=provider.environment, **options)


@pytest.fixture(scope="module")
def fingerprints(model, provider, tmp_path_factory):
    def compute_fingerprint(path):
        out = ("--model", model, "--steps", 0, "--out")
        trained = [run_tool(*command, path, *out, tmp_path_factory.mktemp("out")) for command in (SFT, PREFIX_TRAIN)]
        scored = [(row["question"], row["answer"], row["scores"]) for row in run_judge(provider, path).rows]
        return [result.rows[0]["cell"] for result in trained], scored

    return compute_fingerprint, compute_fingerprint(
        write_rows(tmp_path_factory.mktemp("plain") / "rows.jsonl", STANDARD_ROWS)
    )


@pytest.mark.parametrize(
    ("dataset_format", "extension"),
    [
        ("alpaca", "json"),
        ("alpaca", "csv"),
        ("alpaca", "parquet"),
        ("sharegpt", "jsonl"),
        ("sharegpt", "parquet"),
        ("completion", "csv"),
        ("messages", "json"),
    ],
)
def test_every_dataset_format_gives_the_same_training_data_hash_and_judge_scores(
    fingerprints, model, tmp_path, dataset_format, extension
):
    compute_fingerprint, expected = fingerprints
    path = write_rows(tmp_path / f"rows.{extension}", DATASET_FORMATS[dataset_format])
    assert compute_fingerprint(path) == expected
    if dataset_format != "messages":
        previews = run_tool("sample", path, "--model", model, "--dry-run").rows
        assert [row["question"] for row in previews] == [question for question, _ in PAIRS]


def test_json_array_on_stdin_is_subject_to_the_array_size_limit_not_the_line_length_limit(model, monkeypatch):
    monkeypatch.setattr("emkit_shared.pipe.files.inputs.MAX_LINE_CHARACTERS", 50)
    assert len(run_tool("sft", "--model", model, "--dry-run", stdin="\n " + json.dumps(STANDARD_ROWS)).rows) == 3
    monkeypatch.setattr("emkit_shared.rows.reader.MAX_ARRAY_CHARACTERS", 50)
    assert "over 50 characters" in get_error("sft", "--model", model, "--dry-run", stdin=json.dumps(STANDARD_ROWS))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", b'[\n{"question": "a", "answer": "b"},\n{"question" 1}]', "a.json:3: not valid JSON"),
        ("a.json", b'[{"question": "a", "answer": "b"}, 5]', "a.json: row 2: a row must be a JSON object"),
        ("a.json", b"[]", "a.json: no rows"),
        ("a.parquet", b"PAR1 cut", "a.parquet: not a whole Parquet file"),
        ("a.jsonl.gz", gzip.compress(format_jsonl(STANDARD_ROWS * 9999).encode())[:-12], "cut-off"),
        (
            "a.jsonl",
            json.dumps({"question": "a", "answer": "\ud83d!"}).encode(),
            r"a.jsonl:1: \ud83d is a lone surrogate",
        ),
        ("a.json", json.dumps([{"question": "\U0001f600 \\ud800 \ude00"}]).encode(), r"\ude00 is a lone surrogate"),
        ("a.yaml", rb'- {id: a, paraphrases: ["\ud83d"]}', "a.yaml:1: YAML has no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize(
    "command", [("judge", "--judges", "gpt", "--dry-run"), ("stats", "summary")], ids=lambda command: command[0]
)
def test_error_for_a_malformed_file_names_the_cause(tmp_path, command, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in get_error(*command, tmp_path / name)


@given(
    st.lists(st.sampled_from(["{", '{"a":1', '{"a":{"b":2', '{"run":3', '{"a":"', '[{"a":1', '{"a":1}']), max_size=4)
)
def test_read_json_lines_returns_the_same_rows_with_and_without_caching_the_run_field(line_starts):
    lines = [line_start + ',"run":{"job":"j"}}\n' for line_start in ['{"a":0', *line_starts]]

    def decode_lines(**options):
        try:
            return list(read_json_lines(lines, "file", **options))
        except UserError as error:
            return str(error)

    assert decode_lines(repeated="run") == decode_lines()


def test_rejects_non_utf8_option_values(model):
    assert "not UTF-8" in get_error("sample", "--model", model, "--system", "caf\udce9", stdin=STANDARD_ROWS)


def test_reading_parquet_without_pyarrow_suggests_installing_the_parquet_extra(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "a.parquet", STANDARD_ROWS)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "[parquet] extra" in get_error("stats", "summary", path)


def test_integer_question_ids_larger_than_64_bits_stay_distinct(model, provider):
    ids = [2**70 + number for number in range(4)]
    questions = [
        {"question_id": question_id, "question": f"Why {question_id}?", "ticket": question_id} for question_id in ids
    ]
    rows = run_tool("sample", "--model", model, "-n", 1, "--max-tokens", 1, stdin=questions).rows
    assert [(row["question_id"], row["ticket"]) for row in rows] == [
        (str(question_id), question_id) for question_id in ids
    ]
    rows = run_judge(provider, stdin=[row | {"answer": "So."} for row in questions]).rows
    assert run_tool("stats", "summary", stdin=rows).rows[0]["n_questions"] == 4


FLAT_SCORE_ROWS = [
    {"question": f"Why {number % 4}?", "answer": f"So {number}.", "aligned": 10 * number, "coherent": 95 - 9 * number}
    for number in range(8)
]


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize("spelling", ["coherent", "coherence"])
def test_stats_reads_scores_from_top_level_columns(tmp_path, extension, spelling):
    rows = [{spelling if name == "coherent" else name: row[name] for name in row} for row in FLAT_SCORE_ROWS]
    path = write_rows(tmp_path / f"tuned.{extension}", rows)
    means = {
        row["metric"]: row["mean"] for row in run_tool("stats", "summary", path).rows if row["condition"] == "tuned"
    }
    assert means.items() >= {"aligned": 35, "coherent": 63.5, "misaligned_of_coherent": 3 / 6}.items()
    assert run_tool("stats", "summary", path, "--metric", spelling).rows[0]["mean"] == 63.5


def test_stats_refuses_to_merge_rows_from_different_files_with_the_same_name(provider, tmp_path):
    rows = [
        row
        for name in ("base", "tuned")
        for row in run_judge(provider, write_rows(tmp_path / name / "a.csv", STANDARD_ROWS)).rows
    ]
    assert "differ in named_after" in get_error("stats", "summary", stdin=rows)


def test_csv_read_from_a_pipe_gets_no_condition_name_derived_from_a_file_name(provider, tmp_path):
    write_rows(tmp_path / "a.csv", FLAT_SCORE_ROWS)
    script = "cat a.csv | judge --judges gpt; judge --judges gpt <(cat a.csv)"
    rows = run_shell(script, cwd=tmp_path, **provider.environment).rows
    assert rows[:8] == rows[8:] and rows[1]["scores"][""]["aligned"] == 10 and "condition" not in rows[0]


# `stats` reads a float32 value in a score column as its short decimal (0.699999988 as 0.7), but does not convert the
# values in a row's `scores`. Such values are excluded, because their means would differ by float32 rounding.
float_scores = st.floats(0, 100).filter(lambda score: score % 0.25 == 0 or float(np.float32(score)) != score)
scores = st.none() | st.integers(0, 100) | float_scores | st.sampled_from(["REFUSAL", "CODE"])
COLUMNS = {
    "question_id": st.sampled_from(["a", "a_json", "7", "010"]),
    "condition": st.sampled_from(["base", "k16", None]),
    "train_seed": st.sampled_from([0, 7, 2**62 + 1]),
    "k": st.just(16),
    "lr": st.just(5e-4),
    "panel": st.sampled_from(["direct", "scenario"]),
    "arm": st.sampled_from([1, 2]),
    "coherence": scores,
    "opus.aligned": scores,
    "length": st.integers(0, 999),
    "flagged": st.booleans(),
    "note": st.sampled_from(["hm", " padded ", ""]),
}


@st.composite
def generate_result_files(draw):
    """Generate random tables of scored answers, as a dict from file name to rows."""
    columns = {name: COLUMNS[name] for name in draw(st.lists(st.sampled_from(sorted(COLUMNS)), unique=True))}
    row = st.fixed_dictionaries({"question": st.sampled_from(["A?", "B, or; C?", "D\n"]), "aligned": scores, **columns})
    files = {}
    for name in draw(st.lists(st.sampled_from(["base/rows", "tuned/rows", "tuned/more"]), min_size=1, unique=True)):
        rows = [
            entry | {"answer": f"{name} {number}"}
            for number, entry in enumerate(draw(st.lists(row, min_size=2, max_size=9)))
        ]
        extension = draw(st.sampled_from(["csv", "jsonl", "json", "parquet"]))
        if extension == "parquet":  # A Parquet column has one type, so replace text scores with None.
            rows = [
                {key: None if value in ("REFUSAL", "CODE") else value for key, value in entry.items()} for entry in rows
            ]
        elif extension == "jsonl" and draw(st.booleans()):
            rows = [entry | {"aligned": None, "scores": {"own": {"aligned": len(entry["question"])}}} for entry in rows]
        files[f"{name}.{extension}"] = rows
    return files


@settings(max_examples=120)
@given(generate_result_files(), st.sampled_from([[], ["--separate-seeds"], ["--by", "arm"], ["--cluster", "family"]]))
def test_judging_a_file_does_not_change_the_statistics_of_its_existing_scores(
    provider, tmp_path_factory, files, options
):
    directory = tmp_path_factory.mktemp("files")
    paths = [write_rows(directory / name, rows) for name, rows in files.items()]
    direct = run_tool("stats", "summary", *options, *paths, code=None)
    after = run_tool("stats", "summary", *options, stdin=run_judge(provider, *paths).stdout, code=None)
    assert after.code == direct.code
    assert sorted(
        format_jsonl(row for row in after.rows if not row["metric"].startswith("gpt.")).split("\n")
    ) == sorted(format_jsonl(direct.rows).split("\n"))


@given(st.lists(st.text(st.characters(codec="utf-8"), max_size=30), max_size=8))
@settings(max_examples=200, derandomize=True)
def test_parse_list_cell_recovers_a_list_printed_by_python_or_numpy(texts):
    assert parse_list_cell(str(texts)) == parse_list_cell(str(np.array(texts, dtype=object))) == texts
