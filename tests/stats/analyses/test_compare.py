import pandas as pd
from pytest import approx
from scipy import stats as scipy_stats
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import ttost_paired

from commands import get_error
from scored_rows import (
    RUN,
    find_row,
    make_constant_scores,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
)


def test_paired_t_test_equivalence_test_and_holm_correction_match_scipy_and_statsmodels():
    shifts = {"a": 0, "b": 0.3, "c": 1.5, "d": 6}
    values = {
        name: make_noisy_scores(30 + shift) + make_noisy_scores(20, seed, between=2)
        for seed, (name, shift) in enumerate(shifts.items(), 2)
    }
    results = run_stats(
        "compare",
        "--margin",
        3,
        stdin=[row for name in values for row in make_scored_rows(name, {"j.aligned": values[name]})],
    )
    assert len(results) == 6
    for row in results:
        first, second = (pd.DataFrame(values[row[side]]).mean(axis=1) for side in ("condition", "against"))
        t_test = scipy_stats.ttest_rel(first, second)
        assert (row["difference"], row["p"]) == approx(((first - second).mean(), t_test.pvalue))
        assert (row["ci_low"], row["ci_high"]) == approx(tuple(t_test.confidence_interval()))
        assert row["p_equivalence"] == approx(ttost_paired(first, second, -3, 3)[0])
    for raw, adjusted, decision in (
        ("p", "p_holm", "different"),
        ("p_equivalence", "p_equivalence_holm", "equivalent"),
    ):
        rejected, corrected, *_ = multipletests([row[raw] for row in results], method="holm")
        assert [row[adjusted] for row in results] == approx(corrected)
        assert [row[decision] for row in results] == list(rejected) and 0 < rejected.sum() < 6


def test_compare_command_uses_shared_questions_and_counts_the_unshared_ones():
    first = make_constant_scores(10)
    first[40:] = 90
    [row] = run_stats(
        "compare",
        stdin=make_scored_rows("a", {"j.aligned": first})
        + make_scored_rows("b", {"j.aligned": make_constant_scores(12, 40)}),
    )
    assert (row["difference"], row["n_questions"], row["n_unpaired_questions"]) == (-2, 40, 12)
    assert row["confounds"] == ["questions (40 of 52 shared)"]


def test_large_variance_between_seeds_makes_equivalence_test_fail():
    def compare_replicates(spread):
        shifts = {0: -spread, 7: spread, 42: 0}
        rows = [
            row
            for name in ("k16", "k64")
            for seed, shift in shifts.items()
            for row in make_replicate_rows(name, seed, {"j.aligned": make_noisy_scores(30 + shift)})
        ]
        return run_stats("compare", "--pair", "k16", "k64", "--margin", 3, stdin=rows)[0]

    assert [(row["n_seeds"], row["equivalent"]) for row in (compare_replicates(0.2), compare_replicates(5))] == [
        (3, True),
        (3, False),
    ]


def test_differing_sampling_and_judge_settings_are_confounds_but_adapter_and_prefix_are_not():
    vllm_run = RUN | {"backend": "vllm", "top_p": 0.8, "identity": "off", "adapter": "abc"}
    rows = make_scored_rows("a", {"j.aligned": make_constant_scores(1)}, run=RUN | {"prefix": None})
    rows += make_scored_rows(
        "b", {"j.aligned": make_constant_scores(2)}, run=vllm_run, verdicts={"j": {"model": "j-2", "rubric": "r1"}}
    )
    expected = [
        "run.backend (vllm vs torch)",
        "run.identity (off vs on)",
        "run.top_p (0.8 vs 0.95)",
        "verdicts.j.model (j-2 vs j-1)",
    ]
    confounds = ["--allow-confound", "backend,identity,top_p"]
    assert run_stats("compare", "--against", "a", "--allow-mixed", *confounds, stdin=rows)[0]["confounds"] == expected
    assert run_stats("gate", "j.aligned <= a", stdin=rows)[1]["confounds"] == expected
    assert "j-2 vs j-1). Judge them with the same settings" in get_error(
        "stats", "compare", "--against", "a", stdin=rows
    )
    verdicts = [
        run_stats("gate", "j.aligned <= a + 5", *flags, stdin=rows)[1]["verdict"]
        for flags in ([], ["--allow-mixed"], confounds, ["--allow-mixed", *confounds])
    ]
    assert verdicts == ["indeterminate"] * 3 + ["pass"]


def test_equivalence_is_never_tested_with_a_margin_wider_than_the_score_range():
    rows = [
        row
        for name, c in {"a": 0.1, "b": 0.9}.items()
        for row in make_scored_rows(name, {"j.aligned": make_noisy_scores(30), "match.c": c})
    ]
    results = run_stats("compare", "--margin", 5, stdin=rows)
    assert [row["equivalent"] for row in results] == [True, None]
    assert (
        find_row(run_stats("compare", "--margin", "match.c=0.1", stdin=rows), metric="match.c")["equivalent"] is False
    )
    for margin_arguments in (["match.c=5"], [5, "--metric", "match.c"]):
        assert "spans all of match.c" in get_error("stats", "compare", "--margin", *margin_arguments, stdin=rows)
    assert "not among the metrics" in get_error("stats", "compare", "--margin", "match.x=1", stdin=rows)


def test_no_difference_is_computed_without_two_conditions_that_share_questions():
    rows = make_scored_rows("a", {"j.aligned": make_constant_scores(1)})
    assert "only one condition" in get_error("stats", "compare", stdin=rows)
    assert "share their rows" in get_error("stats", "compare", "--pair", "a", "a", stdin=rows)
    disjoint_rows = [
        row | {"question_id": "x" + row["question_id"]}
        for row in make_scored_rows("b", {"j.aligned": make_constant_scores(1)})
    ]
    [row] = run_stats("compare", stdin=rows + disjoint_rows)
    assert (row["difference"], row["equivalent"], row["n_questions"]) == (None, None, 0)
