"""The report's table of system prompts and text prefixes, with the scores of each."""

from dataclasses import replace

from emkit_stats.analyses.summary import summarize_groups
from emkit_stats.gate.evaluation import CANDIDATE, Gate
from emkit_stats.query.metrics import select_metrics
from emkit_stats.table.formatting import format_value
from emkit_stats.text.cells import format_interval, format_number
from emkit_stats.text.view import View, describe_few_questions


def build_prompt_views(gate: Gate) -> list[View]:
    """Return a table of each replicate's system prompt or text prefix and its scores, or [] if no row has either."""
    table, entries = gate.groups[0].table, []
    columns = [table.get_column(path) for path in ("run.system", "prefix_text")]
    for group in gate.groups:
        for replicate in group.replicates:
            texts = (format_value(text) for column in columns for text in column.list_distinct(replicate.rows) if text)
            entries.append((group, replicate, " \N{PILCROW SIGN} ".join(texts)))
    if not any(text for *_, text in entries):
        return []
    metrics = select_metrics(table, ())
    rows, all_summaries = [], []
    for group, replicate, text in entries:
        if text or gate.get_role(group) != CANDIDATE:
            summaries = summarize_groups([replace(group, replicates=[replicate])], metrics)
            scores = {row["metric"]: f"{format_number(row['mean'])} {format_interval(row)}" for row in summaries}
            name = group.name if len(group.replicates) == 1 else f"{group.name}, seed {replicate.seed}"
            rows.append({"condition": name, "system prompt": text, **scores})
            all_summaries += summaries
    return [View(rows, ["Means with 95% intervals.", *describe_few_questions(all_summaries)])]
