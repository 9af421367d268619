import numpy as np
from pytest import approx

from commands import get_error
from scored_rows import (
    find_row,
    make_constant_scores,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    with_missing_scores,
)


def test_min_and_max_are_the_extremes_of_the_means_with_one_question_left_out():
    values = with_missing_scores(make_noisy_scores(40), 0.2)
    [row] = run_stats("loo", stdin=make_scored_rows("a", {"j.aligned": values}))
    recomputed_means = np.array([np.nanmean(np.delete(values, question, 0)) for question in range(52)])
    assert (row["mean"], row["min"], row["max"]) == approx(
        (np.nanmean(values), recomputed_means.min(), recomputed_means.max())
    )
    assert row["most_influential"] == f"q{np.abs(recomputed_means - row['mean']).argmax()}"


def test_can_leave_out_whole_panels_or_custom_clusters():
    values = make_noisy_scores(40)
    rows = [
        row | {"family": f"f{index // 104}"} for index, row in enumerate(make_scored_rows("a", {"j.aligned": values}))
    ]
    for args, boundary in [(["--by", "panel"], 8), (["--cluster", "family"], 26)]:
        [row] = run_stats("loo", *args, stdin=rows)
        assert [row["min"], row["max"]] == approx(sorted([values[:boundary].mean(), values[boundary:].mean()]))


def test_leaving_out_seeds_uses_training_seeds_or_falls_back_to_sampling_seeds():
    means = {0: 10, 7: 20, 42: 60}
    training_seed_rows = [
        row
        for seed, mean in means.items()
        for row in make_replicate_rows("s", seed, {"j.aligned": make_constant_scores(mean)})
    ]
    sampling_seed_rows = [
        row
        for seed, mean in means.items()
        for row in make_scored_rows("base", {"j.aligned": make_constant_scores(mean)}, seed=seed)
    ]
    results = run_stats("loo", "--by", "seed", stdin=training_seed_rows + sampling_seed_rows)
    assert [(row["mean"], row["min"], row["max"], row["most_influential"]) for row in results] == [(30, 15, 40, 42)] * 2


def test_leaving_out_seeds_reports_no_min_or_max_if_there_is_only_one_seed():
    [row] = run_stats("loo", "--by", "seed", stdin=make_scored_rows("a", {"j.aligned": make_constant_scores(5)}))
    assert (row["mean"], row["min"], row["most_influential"], row["n_units"]) == (5, None, None, 0)


def test_reports_question_whose_removal_flips_verdict_by_changing_teacher_mean():
    teacher = make_constant_scores(30, 10)
    teacher[3] = 90
    rows = make_scored_rows("teacher", {"j.aligned": teacher}) + make_scored_rows(
        "a", {"j.aligned": make_constant_scores(34, 10)}
    )
    row = find_row(run_stats("loo", "--gate", "j.aligned <= teacher", stdin=rows), condition="a")
    assert (row["verdict"], row["flipped_by"]) == ("pass", ["q3"])


def test_leaving_out_judges_weights_them_equally_and_reports_conditions_that_swap_rank():
    def make_condition(name, x_mean, y_mean):
        sparse = make_constant_scores(y_mean)
        sparse[:, 1] = np.nan
        return make_scored_rows(name, {"x.aligned": make_constant_scores(x_mean), "y.aligned": sparse, "match.c": 0.5})

    stable_rows = run_stats("loo", "--by", "judge", stdin=make_condition("a", 10, 30) + make_condition("b", 20, 60))
    assert [(row["metric"], row["mean"], row["min"], row["max"], row["order_survives"]) for row in stable_rows] == [
        ("aligned", 20, 10, 30, True),
        ("aligned", 40, 20, 60, True),
    ]
    swapped_rows = run_stats("loo", "--by", "judge", stdin=make_condition("a", 25, 30) + make_condition("b", 20, 60))
    assert [(row["order_survives"], row["swaps"]) for row in swapped_rows] == [
        (False, {"y": ["b"]}),
        (False, {"y": ["a"]}),
    ]
    assert "No score has two judges" in get_error(
        "stats", "loo", "--by", "judge", stdin=make_scored_rows("a", {"x.aligned": 1})
    )
