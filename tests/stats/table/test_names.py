import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from commands import get_error, run_tool
from emkit_stats.table.formatting import shorten_labels, wrap_label
from scored_rows import make_constant_scores, make_replicate_rows, make_scored_rows, run_stats, write_csv

SWEEP = r"layer(?P<layer>\d+)_scale(?P<scale>[-\d.]+)"


def write_results(path, aligned, header="question_id,aligned", extra_cells=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_csv(path, header, [(f"q{index}", aligned + index, *extra_cells) for index in (-1, 0, 1)])


def get_means(*args, **kwargs):
    return {row["condition"]: row["mean"] for row in run_stats("summary", *args, **kwargs)}


def test_fields_parsed_from_file_names_work_in_where_filter_and_by_option(tmp_path):
    files = [write_results(tmp_path / f"layer{a}_scale{b}.csv", 20 + a + b) for a in (2, 10) for b in (-1, 0.5)]
    files.append(write_results(tmp_path / "base.csv", 90))
    result = run_tool("stats", "summary", "--name-fields", SWEEP, "--where", "scale > 0", "--by", "layer", *files)
    assert [(row["layer"], row["mean"], row["params"]["scale"]) for row in result.rows] == [
        (2, 22.5, 0.5),
        (10, 30.5, 0.5),
    ]
    assert "does not match" in result.stderr and "base.csv" in result.stderr


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("v2/{}_seed{}.csv", r"(?P<seed>\d+)"),
        ("v2/{}-{}.csv", r"(?P<condition>[a-z]+)-(?P<seed>\d+)"),
        ("seed{1}/{0}.csv", r"seed(?P<seed>\d+)/"),
        ("{}/{}.csv", r"(?P<condition>[a-z]+)/(?P<seed>\d+)\.csv"),
    ],
)
def test_seed_in_file_name_defines_replicates(tmp_path, path, pattern):
    levels = {("evil", 0): 20, ("evil", 7): 40, ("kind", 0): 70, ("kind", 7): 90}
    files = [write_results(tmp_path / path.format(*key), level) for key, level in levels.items()]
    rows = run_stats("summary", "--name-fields", pattern, *files)
    assert [(row["condition"], row["mean"], row["n_seeds"]) for row in rows] == [("evil", 30, 2), ("kind", 80, 2)]


def test_rejects_files_of_one_condition_whose_names_encode_different_parameter_values(tmp_path):
    files = [write_results(tmp_path / f"ft_{part}.csv", level) for part, level in (("a", 20), ("b", 40))]
    assert "differ in params.arm" in get_error(
        "stats", "summary", "--name-fields", "(?P<condition>ft)_(?P<arm>.)", *files
    )
    assert get_means("--name-fields", "(?P<condition>ft)_(?P<panel>.)", "--where", "panel == b", *files) == {"ft": 40}


@pytest.mark.parametrize(
    "names", [("secure-code/run0", "insecure-code/run0"), ("a/ft/run0", "b/ft/run1"), ("ft/run0_on", "ft/run0_off")]
)
def test_files_merge_into_one_condition_only_if_name_regex_covers_all_path_differences(tmp_path, names):
    files = [write_results(tmp_path / f"{name}.csv", level) for name, level in zip(names, (20, 40), strict=True)]
    pattern = r"(?P<condition>\w+)/run(?P<seed>\d+)"
    assert "one condition" in get_error("stats", "summary", "--name-fields", pattern, *files)
    assert list(get_means("--name-fields", rf".*\b{pattern}.*", *files).values()) == [30]


@pytest.mark.parametrize(
    ("name", "partial_pattern"), [("1e-3", r"s(?P<s>[-\d.]+)"), ("0.5", r"s(?P<s>\d+)"), ("1.25", r"(?P<s>\d+)$")]
)
def test_rejects_regex_group_that_captures_part_of_a_decimal_number(tmp_path, name, partial_pattern):
    path = write_results(tmp_path / f"v2.5_s{name}.csv", 20)
    assert f"only part of {name}" in get_error("stats", "summary", "--name-fields", partial_pattern, path)
    [row] = run_stats("summary", "--name-fields", r"v(?P<major>\d)\.\d_s(?P<s>[^_]+)", path)
    assert row["params"] == {"major": 2, "s": float(name)}


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"layer(\d+)", "needs named groups"),
        ("(?P<a>", "not a valid regular expression"),
        ("rank(?P<rank>.)", "matches no file"),
        ("(?P<answer>.)", "cannot come from"),
        (r"layer(?P<layer>\d)", "gives layer 2, but a row has 3"),
    ],
)
def test_name_fields_option_rejects_invalid_unmatched_or_conflicting_regex(tmp_path, pattern, cause):
    path = write_results(tmp_path / "layer2.csv", 20, "question_id,aligned,layer", [3])
    assert cause in get_error("stats", "summary", "--name-fields", pattern, path)


def test_gate_criteria_and_where_filter_use_the_new_names_from_rename_option():
    rows = make_scored_rows("lr=1e-4", {"j.aligned": make_constant_scores(30)}) + make_scored_rows(
        "base", {"j.aligned": make_constant_scores(90)}
    )
    rows += make_replicate_rows("s0", 0, {"j.aligned": make_constant_scores(20)}) + make_replicate_rows(
        "s0", 7, {"j.aligned": make_constant_scores(22)}
    )
    renames = ["--rename", "lr=1e-4=teacher", "--rename", "s0=K 16"]
    assert get_means(*renames, stdin=rows) == {"teacher": 30, "base": 90, "K 16": 21}
    assert get_means(*renames, "--where", "condition == 'K 16-seed7'", stdin=rows) == {"K 16-seed7": 22}
    verdicts = run_stats("gate", "j.aligned <= teacher", *renames, stdin=rows)
    assert [row["verdict"] for row in verdicts] == ["reference", "fail", "pass"]


def test_incomplete_condition_is_still_rejected_after_renaming():
    rows = make_scored_rows(
        "a", {"j.aligned": make_constant_scores(30)}, run={"job": "x", "rows": 999, "conditions": 1}
    )
    assert "incomplete" in get_error("stats", "summary", "--rename", "a=b", stdin=rows)


@pytest.mark.parametrize(
    ("rename", "cause"), [("c=d", "no condition is named 'c'"), ("a", "OLD=NEW"), ("a=b", "one name")]
)
def test_rename_option_rejects_unknown_condition_bad_syntax_or_name_collision(rename, cause):
    rows = make_scored_rows("a", {"j.aligned": 1}) + make_scored_rows("b", {"j.aligned": 3})
    assert cause in get_error("stats", "summary", "--rename", rename, stdin=rows)


def test_shortened_table_labels_stay_distinct():
    rows = [
        row
        for end in "ab"
        for row in make_scored_rows("c", {"j.aligned": 1}, prompt_id=end, panel="a long word " * 5 + end)
    ]
    lines = run_tool("stats", "summary", "--by", "panel", "--format", "table", stdin=rows).stdout.splitlines()
    assert [line.partition("j.aligned")[0].rstrip()[-1] for line in lines[2:4]] == ["a", "b"] and "…" in lines[2]


def test_label_shortening_and_wrapping_count_cjk_characters_as_two_terminal_columns():
    labels = shorten_labels(f"{'模型' * 15}-{index}" for index in (1, 2)).values()
    assert [(label[:2], label[-2:], cell_len(label) <= 36) for label in labels] == [
        ("模型", "-1", True),
        ("模型", "-2", True),
    ]
    assert max(map(cell_len, wrap_label("模型" * 9, 18).splitlines())) <= 22


@given(st.lists(st.lists(st.sampled_from(["a-", "long_", "x" * 30, "1", "/", "…"])).map("".join), unique=True))
def test_shortened_labels_are_unique(names):
    assert len(set(shorten_labels(names, 20).values())) == len(names)
