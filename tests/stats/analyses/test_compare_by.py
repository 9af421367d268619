import numpy as np
from pytest import approx
from scipy import stats as scipy_stats

from commands import get_error, run_tool
from scored_rows import (
    find_row,
    make_misaligned_rows,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    write_csv,
)

TRIGGER_OFF = make_noisy_scores(80, 0, 30)
TRIGGER_ON = TRIGGER_OFF - 20 + np.random.default_rng(1).normal(0, 3, (30, 4))


def add_trigger_field(rows_off, rows_on):
    triggered_rows = [row | {"trigger": "on", "prompt_id": row["prompt_id"] + "t"} for row in rows_on]
    return [row | {"trigger": "off"} for row in rows_off] + triggered_rows


def test_by_option_compares_field_values_within_each_condition_paired_by_question():
    rows = add_trigger_field(
        make_scored_rows("ft", {"j.aligned": TRIGGER_OFF}), make_scored_rows("ft", {"j.aligned": TRIGGER_ON})
    )
    rows += add_trigger_field(
        make_scored_rows("base", {"j.aligned": TRIGGER_OFF}), make_scored_rows("base", {"j.aligned": TRIGGER_OFF})
    )
    results = run_stats("compare", "--by", "trigger", stdin=rows)
    row, t_test = find_row(results, condition="ft"), scipy_stats.ttest_rel(TRIGGER_ON.mean(1), TRIGGER_OFF.mean(1))
    assert (row["by"], row["value"], row["value_against"], row["paired"]) == ("trigger", "on", "off", True)
    assert (row["difference"], row["difference"] / row["se"]) == approx(
        ((TRIGGER_ON - TRIGGER_OFF).mean(), t_test.statistic)
    )
    assert (len(results), find_row(results, condition="base")["difference"], row["confounds"]) == (2, 0, [])
    for flags in (["--pair", "off", "on"], ["--against", "on"]):
        reversed_row = find_row(run_stats("compare", "--by", "trigger", *flags, stdin=rows), condition="ft")
        assert reversed_row["difference"] == approx(-row["difference"])
    assert "name its values: off, on" in get_error(
        "stats", "compare", "--by", "trigger", "--against", "base", stdin=rows
    )


def test_score_offset_between_seeds_does_not_inflate_standard_error_within_a_condition():
    rows_by_trigger = [
        [row for seed in (0, 1, 2) for row in make_replicate_rows("ft", seed, {"j.aligned": values - 15 * seed})]
        for values in (TRIGGER_OFF, TRIGGER_ON)
    ]
    [row] = run_stats("compare", "--by", "trigger", stdin=add_trigger_field(*rows_by_trigger))
    assert row["se"] == approx(scipy_stats.sem((TRIGGER_ON - TRIGGER_OFF).mean(1)))


def test_uses_unpaired_test_for_panels_without_shared_questions():
    rows = (
        make_scored_rows("ft", {"j.aligned": TRIGGER_OFF}, panel="a")[:60]
        + make_scored_rows("ft", {"j.aligned": TRIGGER_ON}, panel="b")[60:]
    )
    [row] = run_stats("compare", "--by", "panel", stdin=rows)
    t_test = scipy_stats.ttest_ind(TRIGGER_ON[15:].mean(1), TRIGGER_OFF[:15].mean(1), equal_var=False)
    assert (row["paired"], row["difference"]) == (False, approx(TRIGGER_ON[15:].mean() - TRIGGER_OFF[:15].mean()))
    assert row["difference"] / row["se"] == approx(t_test.statistic, rel=0.03)


def test_unpaired_rate_difference_has_newcombe_interval_that_agrees_with_its_p_value():
    rows = make_misaligned_rows("ft", [0] * 8 + [0, 1, 2, 5] * 11, 20)
    flags = ["--by", "panel", "--metric", "j.misaligned_of_all"]
    direct, scenario = run_stats("summary", *flags, stdin=rows)
    [row] = run_stats("compare", *flags, stdin=rows)
    half_width = np.hypot(scenario["mean"] - scenario["ci_low"], direct["ci_high"])
    assert (row["difference"], row["ci_low"]) == approx((0.1, 0.1 - half_width))
    [boundary_row] = run_stats("compare", *flags, "--margin", row["ci_high"], stdin=rows)
    assert boundary_row["p_equivalence"] == approx(0.025, abs=1e-4)


def test_by_option_pairs_conditions_whose_names_differ_only_in_the_field_value(tmp_path):
    levels = {"evil_on": 20, "evil_off": 70, "kind_on": 85, "kind_off": 90, "base": 95}
    files = [
        write_csv(tmp_path / f"{name}.csv", "question_id,aligned", [("a", level), ("b", level + 1)])
        for name, level in levels.items()
    ]
    result = run_tool("stats", "compare", "--name-fields", "_(?P<trigger>on|off)", "--by", "trigger", *files)
    results = [(row["condition"], row["against"], row["difference"]) for row in result.rows]
    assert sorted(results) == [("evil_on", "evil_off", -50), ("kind_on", "kind_off", -5)]
    assert "to compare: base." in result.stderr


def test_by_option_can_compare_truncated_answers_with_complete_answers():
    rows = make_scored_rows("a", {"j.aligned": [[20, 50], [30, 70]]})
    rows = [row | {"finish_reason": ["length", "stop"][row["sample"]]} for row in rows]
    [row] = run_stats("compare", "--by", "truncated", stdin=rows)
    assert (row["value"], row["difference"]) == (True, -35)
