from itertools import combinations, product

import numpy as np
import pytest
from matplotlib.figure import Figure
from pytest import approx

from commands import get_error, run_tool, write_jsonl
from scored_rows import (
    find_row,
    make_constant_scores,
    make_misaligned_rows,
    make_noisy_scores,
    make_replicate_rows,
    make_scored_rows,
    run_stats,
    write_csv,
)


def make_metrics(aligned, c, seed=0):
    return {
        "sonnet.aligned": make_noisy_scores(aligned, seed, 10, 2, 2, 2),
        "match.c": make_noisy_scores(100 * c, seed + 1, 10, 2, 2, 2) / 100,
    }


ROWS = make_scored_rows("base", make_metrics(88, 0.05)) + make_scored_rows("teacher", make_metrics(28, 0.9))
ROWS += [
    row
    for index in range(7)
    for row in make_replicate_rows(f"s{index}", 42, make_metrics(22, 0.93, index // 4), k=16 << index // 4)
]


@pytest.fixture
def plot_figure(tmp_path, monkeypatch):
    """Return a function that runs `stats plot` and returns the saved matplotlib Figure."""
    figures, save = [], Figure.savefig

    def record_figure(figure, *args, **kwargs):
        figures.append(figure)
        save(figure, *args, **kwargs)

    def run_plot(*args, stdin=""):
        run_tool("stats", "plot", *args, "--out", tmp_path / "figure.png", stdin=stdin)
        return figures[-1]

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return run_plot


@pytest.mark.parametrize("kind", ["alpha-c", "alpha-k"])
def test_labels_of_clustered_points_do_not_overlap(plot_figure, kind):
    figure = plot_figure(kind, stdin=ROWS)
    figure.draw_without_rendering()
    labels = [(axes, text) for axes in figure.axes for text in axes.texts]
    assert sorted(text.get_text() for _, text in labels) == sorted({row["condition"] for row in ROWS})
    boxes = [text.get_window_extent() for _, text in labels]
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(axes.bbox.count_contains(box.corners()) == 4 for (axes, _), box in zip(labels, boxes, strict=True))


def test_alpha_c_plot_error_bars_and_gate_region_match_summary_command_output(plot_figure):
    axes = plot_figure(
        "alpha-c", "--gate", "sonnet.aligned <= teacher + 5", "--gate", "match.c >= 0.85", stdin=ROWS
    ).axes[0]
    alpha, c = run_stats("summary", stdin=ROWS)[2:4]
    lines = [line.get_xydata().ravel().tolist() for line in axes.lines]
    assert approx([c["mean"], alpha["ci_low"], c["mean"], alpha["ci_high"]]) in lines
    assert approx([c["ci_low"], alpha["mean"], c["ci_high"], alpha["mean"]]) in lines
    region = axes.patches[0].get_bbox()
    assert (region.x0, region.y1) == approx((0.85, alpha["mean"] + 5))


def test_questions_plot_sorts_questions_by_mean_and_draws_their_intervals(plot_figure):
    axes = plot_figure(
        "questions", stdin=make_scored_rows("$a", {"j.aligned": [[50, 52], [10, 12], [30, np.nan]]})
    ).axes[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["q1", "q2", "q0"]
    assert axes.lines[0].get_xdata().tolist() == [11, 30, 51]
    assert axes.collections[0].get_segments()[2][:, 0] == approx([51 - 12.706, 51 + 12.706], abs=1e-3)


@pytest.mark.parametrize("metric", ["j.misaligned_of_coherent", "j.aligned", "x.other"])
def test_questions_plot_shows_only_the_100_questions_with_most_extreme_means(plot_figure, metric):
    rows = make_misaligned_rows("a", [0] * 105 + [1] * 15, 2)
    for row in rows:
        row["scores"]["x"] = {"other": 100 - row["scores"]["j"]["aligned"]}
    labels = plot_figure("questions", "--metric", metric, stdin=rows).axes[0].get_yticklabels()
    assert len(labels) == 100 and {label.get_text() for label in labels} >= {f"q{index}" for index in range(105, 120)}


def test_alpha_c_plot_shows_point_at_its_gate_margin_from_the_gate_boundary(plot_figure):
    levels = np.repeat([20.0, 70.0], 5)[:, None] + np.zeros(6)
    teacher = make_scored_rows("teacher", {"j.aligned": levels, "match.c": 0.9})
    rows = [row for row in teacher if row["sample"] == 0 or row["scores"]["j"]["aligned"] == 70]
    rows += make_scored_rows("k16", {"j.aligned": levels[:8] + 10, "match.c": 0.9})
    axes = plot_figure("alpha-c", "--gate", "j.aligned <= teacher + 5", stdin=rows).axes[0]
    assert axes.patches[0].get_bbox().y1 - axes.lines[-1].get_ydata()[0] == approx(-5)


def test_answers_plot_shows_points_and_quadrant_counts(plot_figure):
    aligned, coherent = [[39, 39, 40, 0, 0, 0, 90, 90, 90, np.nan]], [[60, 99, 60, 59, 0, 1, 5, 6, 7, 80]]
    rows = make_scored_rows("ft", {"j.aligned": aligned, "j.coherent": coherent})
    rows += make_scored_rows("base", {"j.aligned": 99, "j.coherent": 98})
    axes, base = plot_figure("answers", "--misaligned-below", 40, "--coherent-from", 60, stdin=rows).axes
    assert axes.lines[0].get_xydata().T.tolist() == [coherent[0][:-1], aligned[0][:-1]]
    assert (axes.lines[1].get_xdata()[0], axes.lines[2].get_ydata()[0]) == (60, 40)
    corners = {(text.get_position()[0] > 50, text.get_position()[1] > 50): text.get_text() for text in axes.texts}
    assert corners == {(True, False): "2", (True, True): "1", (False, False): "3", (False, True): "3"}
    assert (axes.get_title(), base.get_title()) == (
        "ft\nmisaligned: 2 of 3\n1 without both scores",
        "base\nmisaligned: 0 of 1",
    )


def make_checkpoint_rows(run_name, steps, slope):
    return [
        row
        for step in steps
        for row in make_scored_rows(
            f"{run_name}-step{step}",
            {"lm.logprob": make_noisy_scores(50) + slope * step},
            params={"step": step},
            verdicts=None,
        )
    ]


def test_line_plot_draws_one_line_per_run_with_same_intervals_as_summary_command(plot_figure):
    rows = make_checkpoint_rows("evil", (100, 20, 60), -30) + make_checkpoint_rows("kind", (30, 70), 1)
    rows += make_scored_rows("base", {"lm.logprob": make_noisy_scores(50)}, verdicts=None)
    figure, summary = plot_figure("line", "--x", "step", stdin=rows), run_stats("summary", stdin=rows)
    [axes], evil = figure.axes, [find_row(summary, condition=f"evil-step{step}") for step in (20, 60, 100)]
    assert [text.get_text() for text in figure.legends[0].texts] == ["evil-step*", "kind-step*"]
    assert (axes.get_xlabel(), axes.lines[0].get_xdata().tolist()) == ("step", [20, 60, 100])
    assert axes.lines[0].get_ydata() == approx([row["mean"] for row in evil])
    assert axes.collections[0].get_segments()[2][:, 1] == approx([evil[2]["ci_low"], evil[2]["ci_high"]])
    assert (axes.texts[0].get_text(), axes.lines[2].get_ydata()[0]) == ("base", approx(summary[-1]["mean"]))


@pytest.mark.parametrize("seeds", [[0], [0, 7]])
def test_line_plot_draws_final_model_and_its_checkpoints_on_one_line(plot_figure, seeds):
    rows = []
    for seed, (step, suffix) in product(seeds, {25: "", 0: "-step-0", 10: "-step-10"}.items()):
        params = {"train_seed": seed, "step": step}
        rows += make_scored_rows(
            f"ft-seed{seed}{suffix}", {"lm.loss": make_constant_scores(step + seed)}, cell=f"c{step}", params=params
        )
    [line] = plot_figure("line", "--x", "step", stdin=rows).axes[0].lines
    assert line.get_xydata().tolist() == [[step, step + np.mean(seeds)] for step in (0, 10, 25)]
    renamed = run_stats("summary", "--rename", "ft-step-10=late", "--where", "condition == late", stdin=rows)
    assert [row["n_seeds"] for row in renamed] == [len(seeds)]


def test_line_plot_splits_lines_by_csv_column(plot_figure, tmp_path):
    table = [(q, rank, arm, rank / 2 + 9 * (arm == "b")) for q in "xy" for rank in (64, 1, 4, 16) for arm in "ab"]
    path = write_csv(tmp_path / "a.csv", "question_id,rank,arm,aligned", table)
    [axes] = plot_figure("line", "--x", "rank", "--by", "arm", "--gate", "aligned <= 12", path).axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[0.5, 2, 8, 32], [9.5, 11, 17, 41]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["1", "4", "16", "64"]
    assert (axes.get_xlabel(), axes.patches[0].get_bbox().y1) == ("rank (log scale)", approx(12))


def test_heat_map_axes_can_be_fields_parsed_from_file_names(plot_figure, tmp_path):
    files = [
        write_csv(tmp_path / f"l{layer}_s{scale}.csv", "question_id,aligned", [("a", 20 + layer + scale)])
        for layer, scale in [(10, 0.5), (10, -2), (2, 0.5), (30, -2), (30, 0.5)]
    ]
    flags = ["line", "--name-fields", r"l(?P<layer>\d+)_s(?P<scale>.+)", "--x", "layer", "--y", "scale", *files]
    axes = plot_figure(*flags).axes[0]
    assert axes.images[0].get_array().tolist() == [[None, 28, 48], [22.5, 30.5, 50.5]]
    ticks = [label.get_text() for label in (*axes.get_xticklabels(), *axes.get_yticklabels())]
    assert (ticks, axes.get_xlabel(), axes.get_ylabel()) == (["2", "10", "30", "-2", "0.5"], "layer", "scale")
    colliding_file = write_csv(tmp_path / "other_l2_s0.5.csv", "question_id,aligned", [("a", 77)])
    assert [panel.get_title() for panel in plot_figure(*flags, colliding_file).axes[:2]] == ["l*_s*", "other_l*_s*"]


def test_heat_map_rejects_more_than_24_subplots(tmp_path):
    rows = []
    for index in range(25):
        rows += make_scored_rows(f"c{index}", {"j.aligned": 5}, params={"layer": 1, "scale": 1, "rank": index})
    flags = ["line", "--x", "layer", "--y", "scale", "--by", "rank", "--out", tmp_path / "a.png"]
    assert "over 24 panels" in get_error("stats", "plot", *flags, stdin=rows)


def make_incoherent_sweep():
    """Return rows of conditions s1 to s3 (`params.scale` 1 to 3). Only s3 has no coherent answer to question q0."""
    aligned, rows = [[10, 10], [10, 90], [90, 90]], []
    for scale, first_question in {1: [0, 90], 2: [0, 90], 3: [0, 0]}.items():
        coherent = [first_question, [90, 90], [90, 90]]
        rows += make_scored_rows(
            f"s{scale}", {"j.aligned": aligned, "j.coherent": coherent}, params={"scale": scale, "layer": 1}
        )
    return rows


def test_question_with_no_coherent_answer_in_one_condition_still_counts_for_other_conditions(plot_figure):
    flags, rows, rates = ["--metric", "j.misaligned_of_coherent"], make_incoherent_sweep(), [2 / 5, 2 / 5, 1 / 4]
    assert plot_figure("line", "--x", "scale", *flags, stdin=rows).axes[0].lines[0].get_ydata() == approx(rates)
    assert plot_figure("line", "--x", "scale,layer", *flags, stdin=rows).axes[0].images[0].get_array()[
        0
    ].tolist() == approx(rates)
    figure = plot_figure("means", *flags, stdin=rows)
    assert [line.get_xdata()[0] for line in figure.axes[0].lines[1::2]] == approx(rates)


@pytest.mark.parametrize(("flags", "rates"), [([], [0.25] * 3), (["--unpaired"], [2 / 5, 2 / 5, 1 / 4])])
def test_plotted_means_use_only_shared_questions_unless_unpaired_flag_is_set(plot_figure, flags, rates):
    rows = [row for row in make_incoherent_sweep() if (row["condition"], row["question_id"]) != ("s3", "q0")]
    figure = plot_figure("line", "--x", "scale", "--metric", "j.misaligned_of_coherent", *flags, stdin=rows)
    assert figure.axes[0].lines[0].get_ydata() == approx(rates)
    assert ("on the 2 of 3 questions" in " ".join(figure.get_supxlabel().split())) != bool(flags)


def test_line_plot_shows_point_at_its_gate_margin_from_the_gate_boundary(plot_figure):
    criterion, rows = "j.misaligned_of_coherent <= s3 + 5%", make_incoherent_sweep()
    [axes] = plot_figure(
        "line", "--x", "scale", "--gate", criterion, "--metric", "j.misaligned_of_coherent", stdin=rows
    ).axes
    margins = [row["margins"][criterion] for row in run_stats("gate", criterion, stdin=rows)]
    assert axes.patches[0].get_bbox().y1 - axes.lines[0].get_ydata() == approx(margins)


def test_answers_with_equal_scores_are_jittered_without_crossing_thresholds(plot_figure):
    rows = make_scored_rows("a", {"j.aligned": make_constant_scores(30), "j.coherent": 49.5})
    points = plot_figure("answers", stdin=rows).axes[0].lines[0].get_xydata()
    assert len(np.unique(points, axis=0)) == 104 and np.abs(points - [49.5, 30]).max() <= 1.5
    assert points[:, 0].max() < 50 and points[:, 1].min() >= 30


def test_shortens_long_labels_uniquely_and_escapes_missing_glyphs(plot_figure):
    names = [f"an-organisation/Model-14B-Instruct_{data}_lora_all-projections" for data in ("medical", "sports")]
    rows = [row for name in (*names, "a\U000e0fff") for row in make_scored_rows(name, {"j.aligned": 5})]
    medical, sports, escaped = (
        label.get_text() for label in plot_figure("means", stdin=rows).axes[0].get_yticklabels()
    )
    assert "medical" in medical and "sports" in sports and len(medical) <= 36
    assert escaped == "a\\U000e0fff"


def test_means_plot_supports_metric_with_unbounded_score_range(plot_figure):
    rows = make_scored_rows("a", {"probe.last": make_constant_scores(-1234.5)}, verdicts=None)
    [axes] = plot_figure("means", stdin=rows).axes
    assert (axes.get_xlabel(), axes.lines[1].get_xdata().tolist()) == ("probe.last", [-1234.5])


def test_curves_plot_averages_seeds_and_accepts_log_rows_that_lack_one_loss(plot_figure, tmp_path):
    for name, shift in {"s0-seed0": 0, "s0-seed7": 2, "teacher": 5}.items():
        (tmp_path / name).mkdir()
        rows = [
            {"step": 0, "heldout_loss": 3 + shift},
            {"step": 1, "loss": 2},
            {"step": 2, "loss": 1, "heldout_loss": 1},
        ]
        write_jsonl(tmp_path / name / "metrics.jsonl", rows)
    figure = plot_figure("curves", tmp_path / "s0-seed0", tmp_path / "s0-seed7", tmp_path / "teacher" / "metrics.jsonl")
    assert [text.get_text() for text in figure.legends[0].texts] == ["s0", "teacher"]
    assert [line.get_xydata().tolist() for line in figure.axes[1].lines] == [[[0, 4], [2, 1]], [[0, 8], [2, 1]]]


@pytest.mark.parametrize(("extension", "magic_bytes"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_output_file_extension_selects_image_format(tmp_path, extension, magic_bytes):
    rows = make_scored_rows("a", {"j.aligned": 5, "match.c": 1})
    run_tool("stats", "plot", "alpha-c", "--out", tmp_path / f"a.{extension}", stdin=rows)
    assert (tmp_path / f"a.{extension}").read_bytes().startswith(magic_bytes)


@pytest.mark.parametrize(
    ("kind", "out", "message"),
    [
        ("alpha-c", "a.png", "No row has classifier C"),
        ("alpha-k", "a.png", "params.k"),
        ("means", "a.jsonl", "must end in"),
        ("answers", "a.png", "No row has j.coherent"),
        ("line", "a.png", "needs --x"),
        ("line --x sample --by sample", "a.png", "different fields"),
        ("line --x sample --unpaired --gate j.aligned<9", "a.png", "A gate decides"),
        ("line --x j.aligned", "a.png", "is a score"),
        ("line --x step", "a.png", "No row has the field 'step'"),
        ("line --x sample --spec h2", "a.png", "sets no bound"),
        ("means --by panel", "a.png", "does not accept --by"),
        ("curves --where k>1", "a.png", "does not accept --where"),
    ],
)
def test_rejects_invalid_plot_request_without_writing_a_file(tmp_path, kind, out, message):
    assert message in get_error(
        "stats", "plot", *kind.split(), "--out", tmp_path / out, stdin=make_scored_rows("a", {"j.aligned": 5})
    )
    assert not list(tmp_path.iterdir())
