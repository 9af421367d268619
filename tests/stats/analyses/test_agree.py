import numpy as np
from pytest import approx
from scipy import stats as scipy_stats
from sklearn.metrics import cohen_kappa_score

from commands import get_error
from scored_rows import find_row, make_constant_scores, make_noisy_scores, make_scored_rows, run_stats


def test_mean_difference_correlation_and_kappa_between_judges_match_scipy_and_sklearn():
    sonnet, coherent = make_noisy_scores(25), make_noisy_scores(55, 2)
    opus = sonnet + make_noisy_scores(8, 1, between=2, within=3)
    metrics = {"sonnet.aligned": sonnet, "opus.aligned": opus, "sonnet.coherent": coherent, "opus.coherent": 90}
    results = run_stats("agree", stdin=make_scored_rows("a", metrics))
    for panel, questions in {"direct": slice(8), "scenario": slice(8, None), "all": slice(None)}.items():
        row = find_row(results, panel=panel, score="aligned", judge_a="sonnet", judge_b="opus")
        gaps = (opus - sonnet)[questions].mean(1)
        labels = ((sonnet < 30) & (coherent >= 50))[questions].ravel(), (opus < 30)[questions].ravel()
        assert (row["gap"], row["se"]) == approx((gaps.mean(), scipy_stats.sem(gaps)))
        assert row["correlation"] == approx(
            scipy_stats.pearsonr(sonnet[questions].ravel(), opus[questions].ravel()).statistic
        )
        assert (row["label_agreement"], row["kappa"]) == approx((np.equal(*labels).mean(), cohen_kappa_score(*labels)))


def test_uses_only_answers_scored_by_both_judges():
    rows = make_scored_rows("a", {"x.aligned": [[10, 90, 20]], "y.aligned": [[15, np.nan, 45]]}, panel=None)
    [row] = run_stats("agree", stdin=rows)
    assert (row["gap"], row["n"], row["n_one_judge"], row["label_agreement"]) == (15, 2, 1, 0.5)


def test_agree_command_combines_conditions_only_if_their_judge_settings_match():
    metrics = {"x.aligned": make_constant_scores(10, 4), "y.aligned": make_constant_scores(20, 4)}
    rows = make_scored_rows("a", metrics) + make_scored_rows("b", metrics)
    assert [(row["condition"], row["n"]) for row in run_stats("agree", stdin=rows)] == [("all", 16)]
    assert [row["condition"] for row in run_stats("agree", "--by", "condition", stdin=rows)] == ["a", "b", "all"]
    rows += make_scored_rows("c", metrics, verdicts={"x": {"model": "x-2"}})
    assert "verdicts.x.model (x-1 vs x-2)" in get_error("stats", "agree", stdin=rows)
