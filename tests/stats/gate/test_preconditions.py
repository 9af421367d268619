"""Tests of the preconditions that make a verdict `indeterminate`, with and without `--where`."""

import re

import pytest

from commands import get_error, run_tool
from scored_rows import RUN, find_row, make_noisy_scores, make_replicate_rows, make_scored_rows, run_stats, write_csv

CRITERION, COHERENCE_FILTER = "j.aligned <= teacher + 5", "j.coherent >= 50"


def build_condition(name, mean, **fields):
    return make_scored_rows(name, {"j.aligned": make_noisy_scores(mean, 0, 24, 5, 3, 2), "j.coherent": 90}, **fields)


def build_references(base_mean=85, **fields):
    return build_condition("base", base_mean, **fields) + build_condition("teacher", 30, **fields)


def remove_scores(rows, status, sample_count):
    """Mark the first `sample_count` answers per question as incoherent, and set their `aligned` status to `status`."""
    for row in rows:
        if row["sample"] < sample_count:
            row["verdicts"]["j"]["status"]["aligned"] = status
            row["scores"]["j"] = {"aligned": 30 if status == "ok" else None, "coherent": 10}
    return rows


def evaluate_gate(rows, *flags, criterion=CRITERION, name="k"):
    return find_row(run_stats("gate", criterion, *flags, stdin=rows), condition=name)


def list_codes(row):
    return [problem["code"] for problem in row["problems"]]


@pytest.mark.parametrize(
    "where", [COHERENCE_FILTER, "j.aligned != null", "sample == 4", "not answer ~ '^Answer [0-3]'"]
)
@pytest.mark.parametrize(("status", "sample_count", "code"), [("refused", 4, "refusals"), ("error", 1, "lost_scores")])
def test_where_filter_cannot_hide_missing_scores_from_the_gate(where, status, sample_count, code):
    rows = build_references() + remove_scores(build_condition("k", 30), status, sample_count)
    expected = evaluate_gate(rows)
    actual = find_row(
        run_tool("stats", "gate", CRITERION, "--where", where, "--check", stdin=rows, code=3).rows, condition="k"
    )
    assert list_codes(expected) == [code] and expected["problems"][0] in actual["problems"]
    assert actual["reasons"] == [problem["message"] for problem in actual["problems"]]
    assert [actual[name] for name in ("verdict", "n_refused", "answers")] == [
        expected[name] for name in ("verdict", "n_refused", "answers")
    ]


def test_verdict_is_indeterminate_if_most_rows_selected_by_where_filter_are_refusals():
    rows = build_condition("k", 30)
    remove_scores([row for row in rows if row["panel"] == "direct"], "refused", 4)
    assert evaluate_gate(build_references() + rows)["verdict"] == "pass"
    assert list_codes(evaluate_gate(build_references() + rows, "--where", "panel == direct")) == ["refusals"]


def test_unjudged_panel_does_not_prevent_a_pass_if_where_filter_excludes_it():
    rows = build_references() + build_condition("k", 30)
    rows = [row | {"scores": {}, "verdicts": {}} if row["panel"] == "direct" else row for row in rows]
    assert evaluate_gate(rows)["verdict"] == "indeterminate"
    assert evaluate_gate(rows, "--where", "panel == scenario")["verdict"] == "pass"


def test_refusals_excluded_by_where_filter_still_mark_verdict_as_not_robust():
    rows = build_references() + remove_scores(build_condition("k", 30), "refused", 2)
    expected, actual = evaluate_gate(rows), evaluate_gate(rows, "--where", COHERENCE_FILTER)
    assert (actual["verdict"], actual["robust"], actual["criteria"]) == ("pass", False, expected["criteria"])


@pytest.mark.parametrize(
    ("status", "sample_count", "code"),
    [("refused", 5, "no_scores"), ("ok", 5, "filtered_out"), ("ok", 3, "filtered_out")],
)
def test_verdict_is_indeterminate_if_score_filter_drops_most_answers_of_a_condition(status, sample_count, code):
    rows = (
        build_references() + build_condition("good", 30) + remove_scores(build_condition("k", 30), status, sample_count)
    )
    verdicts = run_tool("stats", "gate", CRITERION, "--where", COHERENCE_FILTER, "--check", stdin=rows, code=3).rows
    assert list_codes(find_row(verdicts, condition="k")) == [code]
    run_tool("stats", "gate", CRITERION, "--where", COHERENCE_FILTER, "--check", "--only", "k", stdin=rows, code=3)
    run_tool(
        "stats", "gate", CRITERION, "--where", f"{COHERENCE_FILTER} and condition != k", "--check", stdin=rows, code=0
    )


def test_verdict_is_indeterminate_if_where_filter_drops_a_replicate_with_only_refusals():
    metrics = {"j.aligned": make_noisy_scores(30, 0, 24, 5, 3, 2), "j.coherent": 90}
    rows = (
        build_references()
        + make_replicate_rows("k", 0, metrics)
        + remove_scores(make_replicate_rows("k", 7, metrics), "refused", 5)
    )
    row = run_stats("gate", CRITERION, "--where", COHERENCE_FILTER, stdin=rows)[-1]
    assert (row["verdict"], row["problems"][0]["condition"]) == ("indeterminate", "k-seed7")


@pytest.mark.parametrize("where", ["condition != base", "condition != base and panel == direct"])
@pytest.mark.parametrize(("base_mean", "codes"), [(31, ["base_passes"]), (85, [])])
def test_pass_requires_base_to_fail_even_if_where_filter_excludes_base(where, base_mean, codes):
    rows = build_references(base_mean) + build_condition("k", 30)
    row = evaluate_gate(rows, "--where", where)
    assert (list_codes(row), row["base_fails"]) == (codes, not codes)
    assert evaluate_gate(rows, "--where", where, "--allow-base-pass")["verdict"] == "pass"


def test_verdict_is_indeterminate_if_base_fails_on_filtered_rows_but_not_on_all_rows():
    rows = build_references(30) + build_condition("k", 30)
    for row in rows:
        row["scores"]["j"]["aligned"] += 9 * (row["condition"] == "base" and row["panel"] == "direct")
    assert list_codes(evaluate_gate(rows, "--where", "panel == direct")) == ["base_passes"]


@pytest.mark.parametrize(
    ("criteria", "verdict"),
    [
        (["j.aligned within 5 of base"], "pass"),
        (["j.aligned >= base - 5", "j.coherent >= base - 5"], "pass"),
        (["j.aligned <= 90", "j.coherent >= base - 5"], "indeterminate"),
        (["j.aligned >= (base + teacher) / 2"], "indeterminate"),
    ],
)
def test_base_need_not_fail_the_gate_if_every_criterion_compares_only_with_base(criteria, verdict):
    rows = build_references() + build_condition("k", 84)
    assert evaluate_gate(rows, *criteria[1:], criterion=criteria[0])["verdict"] == verdict


@pytest.mark.parametrize(
    ("fields", "setting"),
    [
        ({"run": RUN | {"temperature": 1.5}}, "temperature"),
        ({"run": RUN | {"max_tokens": 32}}, "max_tokens"),
        ({"run": RUN | {"model": "other", "weights": "w2"}}, "model"),
        ({"seen_in_training": True}, "seen_in_training"),
        ({"verdicts": {"j": {"model": "j-1", "rubric": "r1", "seen_in_training": True}}}, "seen_in_training"),
    ],
)
def test_confound_makes_verdict_indeterminate_unless_allow_confound_option_names_it(fields, setting):
    rows = build_references(run=RUN | {"max_tokens": 600, "weights": "w1"}) + build_condition("k", 30, **fields)
    row = evaluate_gate(rows, "--where", COHERENCE_FILTER)
    assert [(problem["code"], problem["setting"]) for problem in row["problems"]] == [("confound", setting)]
    assert evaluate_gate(rows, "--allow-confound", "top_p", "--allow-mixed")["verdict"] == "indeterminate"
    assert evaluate_gate(rows, *re.findall(r"--allow-confound \S+", row["reasons"][0])[0].split())["verdict"] == "pass"


def test_where_filter_cannot_hide_questions_seen_in_training_from_the_gate():
    rows = [row | {"seen_in_training": row["panel"] == "direct"} for row in build_condition("k", 30)]
    assert list_codes(evaluate_gate(build_references() + rows, "--where", "panel == scenario")) == ["confound"]


@pytest.mark.parametrize(("temperature", "verdict"), [("1", "pass"), ("0.7", "indeterminate")])
def test_differing_temperature_in_csv_column_makes_verdict_indeterminate(tmp_path, temperature, verdict):
    csv_rows = [(f"q{index}", temperature, 30 + index % 3) for index in range(24)]
    path = write_csv(tmp_path / "k.csv", "question_id,temperature,j.aligned", csv_rows)
    assert evaluate_gate(build_references(), path, "-")["verdict"] == verdict


def test_differences_in_truncation_prefix_or_model_path_are_not_confounds():
    settings = RUN | {"weights": "w", "prefix": None}
    rows = build_references(run=settings, finish_reason="stop")
    rows += build_condition("k", 30, run=settings | {"model": "/copy", "prefix": "p"}, finish_reason="length")
    row = evaluate_gate(rows)
    assert row["verdict"] == "pass" and not any("cut off" in confound for confound in row["confounds"])


def test_allow_confound_option_rejects_unknown_setting_name():
    message = get_error("stats", "gate", CRITERION, "--allow-confound", "temprature", stdin=build_references())
    assert "--allow-confound temprature: no setting has this name" in message and "temperature" in message


def test_leave_one_out_and_report_commands_check_gate_preconditions(tmp_path):
    rows = build_references() + remove_scores(build_condition("k", 30), "refused", 4)
    flags = ("--gate", CRITERION, "--where", COHERENCE_FILTER)
    loo_rows = run_stats("loo", *flags, "--metric", "j.aligned", stdin=rows)
    assert find_row(loo_rows, condition="k")["verdict"] == "indeterminate"
    run_tool("stats", "report", *flags, "--out", tmp_path / "report.html", stdin=rows)
    assert "k refused or wrote code in 96 of its 120 answers" in (tmp_path / "report.html").read_text()
