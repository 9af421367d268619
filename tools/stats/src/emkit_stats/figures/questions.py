"""The `questions` figure: a metric's mean for each question, with one subplot per condition."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.formats.score_columns import STANDARD_SCORES
from emkit_stats.figures.axis import list_caption_notes, set_rate_formatter
from emkit_stats.figures.fonts import build_labels
from emkit_stats.figures.style import BASELINE_COLOUR, COLOURS, add_caption, create_figure
from emkit_stats.groups.group import Group
from emkit_stats.groups.group_metric import GroupMetric
from emkit_stats.inference.estimator import estimate_sum
from emkit_stats.inference.intervals import Interval
from emkit_stats.inference.types import Floats, Integers
from emkit_stats.query.metrics import WHEN_COHERENT, Metric
from emkit_stats.table.formatting import wrap_label
from emkit_stats.table.store import Column

MAX_QUESTIONS = 100
MAX_CONDITIONS = 42
MAX_COLUMNS = 7


def plot_questions(groups: Sequence[Group], metric: Metric) -> Figure:
    table, questions = groups[0].table, groups[0].table.get_column("question_id")
    means = {group: values for group in groups if not np.isnan(values := _compute_question_means(group, metric)).all()}
    if not means:
        raise UserError(f"No row has a {metric.name} score.")
    stacked = np.array(list(means.values()))
    scored_codes = np.flatnonzero(~np.isnan(stacked).all(0))
    scored_codes = np.array(sorted(scored_codes, key=lambda code: str(questions.values[code])))
    indices, extremes_label = _select_extreme_questions(stacked[:, scored_codes], metric)
    plotted_codes = scored_codes[indices][np.argsort(np.nanmean(stacked[:, scored_codes[indices]], 0), kind="stable")]
    plotted_groups = list(means)[:MAX_CONDITIONS]
    rows = math.ceil(len(plotted_groups) / MAX_COLUMNS)
    columns = math.ceil(len(plotted_groups) / rows)
    titles = build_labels(group.name for group in plotted_groups)
    names = list(build_labels(str(questions.values[question]) for question in plotted_codes).values())
    width = max(0.6 + 0.06 * max(map(len, names)) + 1.5 * columns, 6.5)
    figure = create_figure(width, rows * (0.8 + 0.125 * len(plotted_codes)) + 0.7)
    grid = figure.subplots(rows, columns, squeeze=False, sharex=True).ravel()
    # Give each answer its own cluster id for the confidence intervals: answers to one question are independent.
    answer_clusters = Column(np.arange(len(table.lines)), [None] * len(table.lines))
    for index, (group, axes) in enumerate(zip(plotted_groups, grid, strict=False)):
        unclustered = replace(group, cluster_column=answer_clusters)
        intervals = np.array([_compute_interval(unclustered, metric, questions.codes, code) for code in plotted_codes])
        lows, highs = np.clip(intervals, *metric.scale[:2]).T
        axes.hlines(range(len(plotted_codes)), lows, highs, color=COLOURS[0], linewidth=0.9, alpha=0.55)
        axes.plot(means[group][plotted_codes], range(len(plotted_codes)), "o", color=COLOURS[0], markersize=3)
        axes.axvline(GroupMetric(group, metric).mean, color=BASELINE_COLOUR, linewidth=0.7, linestyle="--")
        axes.set_title(wrap_label(titles[group.name], 18 if columns > 2 else 36), fontsize=9)
        ticks = names if index % columns == 0 else []
        axes.set_yticks(range(len(ticks)), ticks, fontsize=7)
        set_rate_formatter(axes.xaxis, metric)
        axes.set_ylim(len(plotted_codes), -1)
        axes.tick_params(axis="x", labelbottom=True, labelsize=7)
    for axes in grid[len(plotted_groups) :]:
        axes.remove()
    caption = f"{metric.name}, with 95% intervals over each question's answers. Dashed: the condition's mean."
    if len(plotted_codes) < len(scored_codes) or len(plotted_groups) < len(means):
        caption += f"\nThe {extremes_label} {len(plotted_codes)} of {len(scored_codes)} questions; "
        caption += f"{len(plotted_groups)} of {len(means)} conditions."
    add_caption(figure, "\n".join([caption, *list_caption_notes(groups)]))
    return figure


def _select_extreme_questions(means: Floats, metric: Metric) -> tuple[Integers, str]:
    """Return the indices of up to MAX_QUESTIONS questions with extreme means, and "lowest", "highest" or both."""
    lowest, highest = (np.argsort(np.nanmin(sign * means, 0), kind="stable") for sign in (1, -1))
    if metric.score.removesuffix(WHEN_COHERENT) in STANDARD_SCORES:
        return lowest[:MAX_QUESTIONS], "lowest"
    if metric.is_derived and metric.scale.is_rate:
        return highest[:MAX_QUESTIONS], "highest"
    interleaved = dict.fromkeys(np.stack([lowest, highest], 1).ravel().tolist())
    return np.array(list(interleaved)[:MAX_QUESTIONS]), "lowest and highest"


def _compute_question_means(group: Group, metric: Metric) -> Floats:
    """Return the mean of `metric` for each question in the input, or NaN where `group` has no score for it."""
    aggregates = GroupMetric(group, metric).aggregates
    means = np.full(len(group.table.get_column("question_id").values), np.nan)
    means[aggregates.scored_questions] = aggregates.question_means
    return means


def _compute_interval(group: Group, metric: Metric, codes: Integers, question: int) -> Interval:
    replicates = [
        replace(replicate, rows=rows, excluded_rows=rows[:0])
        for replicate in group.replicates
        if len(rows := replicate.rows[codes[replicate.rows] == question])
    ]
    if not replicates:
        return math.nan, math.nan
    return estimate_sum([(1, GroupMetric(replace(group, replicates=replicates), metric).aggregates)]).compute_interval()
