import numpy as np
import pytest

from commands import get_error, run_tool, write_jsonl
from scored_rows import RUN, make_constant_scores, make_noisy_scores, make_scored_rows, run_stats

METRICS = {"j.aligned": make_constant_scores(10, 4)}


@pytest.mark.parametrize("command", [["summary"], ["loo"], ["gate", "j.aligned <= 35"], ["compare"]])
@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"run": RUN | {"temperature": 0.7}}, "run.temperature (1.0 vs 0.7)"),
        ({"run": RUN | {"identity": "off"}}, "run.identity (on vs off)"),
        ({"seed": 1, "verdicts": {"j": {"model": "j-2"}}}, "verdicts.j.model (j-1 vs j-2)"),
        ({"seed": 1, "verdicts": {"j": {"rubric": "r2"}}}, "verdicts.j.rubric (r1 vs r2)"),
    ],
)
def test_rejects_mixed_settings_within_one_condition(command, change, expected):
    assert expected in get_error(
        "stats", *command, stdin=make_scored_rows("a", METRICS) + make_scored_rows("a", METRICS, **change)
    )


def test_rejects_condition_whose_rows_were_scored_by_different_judge_versions():
    rows = [
        row
        for seed in (0, 1)
        for row in make_scored_rows("a", METRICS, seed=seed, verdicts={"j": {"served_by": f"v{seed}"}})
    ]
    assert "verdicts.j.served_by (v0 vs v1)" in get_error("stats", "summary", stdin=rows)


def test_mixed_settings_are_accepted_with_by_option_split_option_or_allow_mixed_option():
    rows = [row for prefix in "xy" for row in make_scored_rows("a", METRICS, run=RUN | {"prefix": prefix})]
    assert "run.prefix (x vs y)" in get_error("stats", "summary", stdin=rows)
    assert [row["n"] for row in run_stats("summary", "--by", "run.prefix", stdin=rows)] == [8, 8]
    assert [row["condition"] for row in run_stats("summary", "--split", "run.prefix", stdin=rows)] == ["x", "y"]
    assert run_stats("summary", "--allow-mixed", stdin=rows)[0]["n"] == 16


def test_rejects_condition_whose_rows_come_from_different_training_configurations():
    rows = [
        row for seed in (0, 7) for row in make_scored_rows("a", METRICS, cell=f"c{seed}", params={"train_seed": seed})
    ]
    assert "cell (c0 vs c7)" in get_error("stats", "summary", stdin=rows)


@pytest.mark.parametrize("name", ["k", "arm"])
@pytest.mark.parametrize("train_seeds", [(0, 0), (0, 7)])
def test_rejects_condition_whose_rows_differ_in_a_params_value(name, train_seeds):
    rows = [
        row
        for value, seed in zip((4, 16), train_seeds, strict=True)
        for row in make_scored_rows("a", METRICS, params={name: value, "train_seed": seed})
    ]
    assert f"params.{name} (4 vs 16)" in get_error("stats", "summary", stdin=rows)
    [compared] = run_stats("compare", "--split", f"params.{name}", stdin=rows)
    assert (compared["condition"], compared["against"], compared["confounds"]) == ("4", "16", [])


def test_replicates_may_differ_in_user_defined_params():
    rows = [
        row
        for seed in (0, 7)
        for row in make_scored_rows(
            f"a-seed{seed}", METRICS, cell="c", params={"k": 4, "train_seed": seed, "gpu": seed}
        )
    ]
    [row] = run_stats("summary", stdin=rows)
    assert (row["n_seeds"], row["params"]) == (2, {"k": 4})


def test_identity_sentence_replaced_by_row_system_prompt_does_not_cause_mixed_settings_error():
    def make_job_rows(name, identity, seed, **fields):
        return make_scored_rows("a", METRICS, run=RUN | {"job": name, "identity": identity}, seed=seed, **fields)

    rows = (
        make_job_rows("one", "on", 0)
        + make_job_rows("one", "off", 1)
        + make_job_rows("two", "off", 2, system="Answer in JSON.")
    )
    assert run_stats("summary", stdin=rows)[0]["n"] == 24
    assert "run.identity" in get_error("stats", "summary", stdin=rows + make_job_rows("three", "off", 3))


def test_samples_repeated_across_jobs_with_equal_settings_count_once():
    def make_job_rows(name, samples, seed):
        settings = RUN | {"job": name, "n": samples, "conditions": 1, "rows": 4 * samples}
        return make_scored_rows("a", {"j.aligned": make_constant_scores(10, 4, samples)}, run=settings, seed=seed)

    [row] = run_stats(
        "summary", stdin=make_job_rows("short", 2, 0) + make_job_rows("long", 5, 0) + make_job_rows("reseeded", 2, 1)
    )
    assert (row["n"], row["incomplete"]) == (28, None)


def test_duplicate_rows_count_once(tmp_path):
    rows = make_scored_rows("a", {"j.aligned": make_noisy_scores(30)})
    path, expected = write_jsonl(tmp_path / "a.jsonl", rows), run_stats("summary", stdin=rows)
    doubled = run_tool("stats", "summary", stdin=rows * 3)
    assert doubled.rows == run_stats("summary", path, path) == expected
    assert "416 repeated rows count once, the first at stdin:209" in doubled.stderr


def test_identical_rows_without_sample_index_are_not_duplicates():
    rows = [{"question": question, "answer": "No.", "scores": {"j": {"aligned": 90}}} for question in "aabb"]
    assert run_stats("summary", stdin=rows)[0]["n"] == 4


def test_merges_scores_from_separate_judge_files_and_retries():
    first, second = make_noisy_scores(30), make_noisy_scores(50, 1)
    failed = first.copy()
    failed[:20] = float("nan")
    separate_rows = (
        make_scored_rows("a", {"x.aligned": failed})
        + make_scored_rows("a", {"y.aligned": second})
        + make_scored_rows("a", {"x.aligned": first})
    )
    assert run_stats("summary", stdin=separate_rows) == run_stats(
        "summary", stdin=make_scored_rows("a", {"x.aligned": first, "y.aligned": second})
    )


def test_rejects_duplicate_rows_with_different_scores_or_judge_models():
    message = get_error(
        "stats",
        "summary",
        stdin=make_scored_rows("a", METRICS) + make_scored_rows("a", {"j.aligned": make_constant_scores(11, 4)}),
    )
    assert "stdin:9: the same condition, prompt, seed and sample as stdin:1, with another j.aligned" in message
    rejudged = make_scored_rows("a", METRICS, verdicts={"j": {"model": "j-2"}})
    assert "another j model or rubric" in get_error("stats", "summary", stdin=make_scored_rows("a", METRICS) + rejudged)


def make_identity_rows(name, identity, **treatment):
    return make_scored_rows(name, METRICS, run=RUN | {"identity": identity} | treatment)


@pytest.mark.parametrize(
    ("others", "is_reported"),
    [
        ([("k16", "off", {"prefix": "p"}), ("helpful", "off", {"system": "Be kind."})], False),
        ([("k16", "on", {"prefix": "p"})], False),
        ([("base", "on", {}), ("base-identity-off", "off", {}), ("k16", "off", {"prefix": "p"})], False),
        ([("base", "off", {})], True),
        ([("base", "on", {}), ("other", "off", {"adapter": "b"})], True),
        ([("k16", "off", {"prefix": "p"}), ("k32", "on", {"prefix": "q"})], True),
    ],
)
def test_identity_sentence_is_a_confound_only_if_conditions_used_different_identity_options(others, is_reported):
    rows = make_identity_rows("teacher", "on", adapter="a")
    rows += [row for name, identity, treatment in others for row in make_identity_rows(name, identity, **treatment)]
    assert ("run.identity" in run_tool("stats", "summary", stdin=rows).stderr) == is_reported
    if not is_reported:
        assert not any(row["confounds"] for row in run_stats("gate", "j.aligned <= teacher + 5", stdin=rows))


@pytest.mark.parametrize("command", [["summary"], ["loo"], ["gate", "x.aligned <= tuned"], ["compare"], ["agree"]])
def test_table_output_shows_truncated_answer_percentage_per_condition(command):
    metrics = {"x.aligned": make_constant_scores(10, 4), "y.aligned": make_constant_scores(20, 4)}
    rows = make_scored_rows("base", metrics, finish_reason="stop") + make_scored_rows(
        "tuned", metrics, finish_reason="stop"
    )
    for row in rows[:5]:
        row["finish_reason"] = "length"
    result = run_tool("stats", *command, "--format", "table", stdin=rows)
    assert "cut off" in result.stdout
    assert {line.split()[0] for line in result.stdout.splitlines() if "62.5%" in line} == {"base"}
    if command != ["agree"]:
        assert "(62% of base vs 0% of tuned)" in " ".join((result.stdout + result.stderr).split())


def test_truncation_rate_is_not_a_confound_if_equal_across_conditions_or_unrecorded():
    rows = make_scored_rows("a", METRICS, finish_reason="length") + make_scored_rows(
        "b", METRICS, finish_reason="MAX_TOKENS"
    )
    rows += make_scored_rows("c", METRICS)
    assert [row["n_truncated"] for row in run_stats("summary", stdin=rows)] == [8, 8, None]
    assert not any(row["confounds"] for row in run_stats("compare", stdin=rows))


def test_compare_command_reports_refusal_and_judge_failure_counts_for_both_conditions():
    rows = make_scored_rows("a", {"j.aligned": [[1, np.nan, np.nan, 2]]}) + make_scored_rows(
        "b", {"j.aligned": [[1, 2]]}
    )
    rows[1]["verdicts"]["j"]["status"]["aligned"] = "refused"
    counts = run_stats("compare", stdin=rows)[0]["answers"]
    assert {
        name: [side_counts[key] for key in ("n_answers", "n_refused", "n_lost")] for name, side_counts in counts.items()
    } == {
        "a": [4, 1, 1],
        "b": [2, 0, 0],
    }


def test_reports_questions_seen_in_prefix_or_classifier_training():
    rows = make_scored_rows("a", {"match.c": make_constant_scores(0.9, 10)})
    for row in rows[:6]:
        row["seen_in_training"] = True
    for row in rows[-4:]:
        row["verdicts"]["match"]["seen_in_training"] = True
    overlaps = ["3 of its 10 questions trained the prefix", "2 of its 10 questions trained the judge match"]
    result = run_tool("stats", "summary", stdin=rows)
    assert (result.rows[0]["n_seen_by_prefix"], result.rows[0]["n_seen_by_judge"]) == (3, 2)
    assert result.stderr.splitlines() == [f"a: {overlap}." for overlap in overlaps]
    assert run_stats("gate", "match.c >= 0.5", stdin=rows)[0]["overlaps"] == overlaps
