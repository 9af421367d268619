"""The JSON data for the report's answer browser. Values shared by many rows are stored once and referenced by index."""

from collections import Counter
from collections.abc import Sequence
from typing import IO

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.groups.group import Group
from emkit_stats.groups.replicates import Replicate
from emkit_stats.query.metrics import Metric, list_flagging_judges, list_metrics
from emkit_stats.query.where import quote_value
from emkit_stats.table.formatting import format_value
from emkit_stats.table.store import OK, STATUSES
from emkit_stats.table.transcripts import read_transcripts


def build_answer_data(groups: Sequence[Group], spool: IO[bytes], limit: int) -> Row:
    """Return the answer browser's data for at most `limit` answers. `spool` is a file with the input's JSON lines."""
    table, replicates = groups[0].table, [replicate for group in groups for replicate in group.replicates]
    # If there are over `limit` rows, take a seeded random sample, so that no condition or question is favoured.
    rows = np.sort(np.random.default_rng(0).permutation(table.selected_rows)[:limit])
    transcripts, replicate_indices = read_transcripts(table, spool, rows), np.zeros(len(table.lines), int)
    for index, replicate in enumerate(replicates):
        replicate_indices[replicate.rows] = index
    # Include only the prompts of `rows`, so that the page contains nothing from rows that --where excluded.
    prompts, prompt_indices = np.unique(table.prompts.codes[rows], return_inverse=True)
    scores = [
        [
            value if status == OK else STATUSES[status]
            for value, status in zip(table.scores[metric][rows].tolist(), statuses[rows].tolist(), strict=True)
        ]
        for metric, statuses in table.statuses.items()
    ]
    columns = {
        "id": map(table.get_location, rows),
        "replicate": replicate_indices[rows].tolist(),
        "prompt": prompt_indices.tolist(),
        "truncated": map(table.truncated.get, rows),
        "scores": zip(*scores, strict=True),
        "misaligned": list_flagging_judges(table, rows),
        "verdicts": ([int(column.codes[row]) for column in table.verdicts.values()] for row in rows),
        "texts": map(transcripts.__getitem__, rows.tolist()),
    }
    metrics = list_metrics(table)
    return {
        "total": len(table.selected_rows),
        "statuses": STATUSES,
        "metrics": [_serialize_metric(metrics[name], metrics) for name in table.scores],
        "judges": [{"name": judge, "verdicts": column.values} for judge, column in table.verdicts.items()],
        "replicates": list(map(_serialize_replicate, replicates)),
        "conditions": _build_condition_menu(groups, replicates),
        "prompts": [_serialize_prompt(table.prompts.values[code]) for code in prompts],
        "fields": list(columns),
        "answers": list(zip(*columns.values(), strict=True)),
    }


def _serialize_metric(metric: Metric, metrics: dict[str, Metric]) -> Row:
    rate_name = metric.get_sibling_name("misaligned_of_scored")
    rate = rate_name if rate_name in metrics else None
    return {"name": metric.name, "judge": metric.judge, "score": metric.score, "rate": rate}


def _serialize_prompt(prompt: Row) -> Row:
    names = ("question_id", "question", "panel", "family", "seen_in_training")
    return {name: format_value(prompt[name]) for name in names if prompt[name] not in (None, "")}


def _serialize_replicate(replicate: Replicate) -> Row:
    """Return `replicate`'s id fields for downloads. Omit `run`, whose row count would mark a subset incomplete."""
    seed = {} if replicate.seed == replicate.condition else {"train_seed": replicate.seed}
    params = replicate.origin["params"] | seed
    return {"condition": replicate.condition, "cell": replicate.origin["cell"], "params": params}


def _build_condition_menu(groups: Sequence[Group], replicates: list[Replicate]) -> list[Row]:
    """Return the condition filter's menu entries: one per group and replicate, with a matching `--where` string."""
    name_counts, entries, start = Counter(replicate.condition for replicate in replicates), [], 0
    for group in groups:
        seed_entries: list[Row] = []
        for index, replicate in enumerate(group.replicates, start):
            name, where = replicate.condition, f"condition == {quote_value(replicate.condition)}"
            if name_counts[name] > 1:
                field = "params.train_seed" if "train_seed" in replicate.origin["params"] else "seed"
                seed = "null" if replicate.seed == name else quote_value(format_value(replicate.seed))
                name, where = f"{name}-seed{replicate.seed}", f"{where} and {field} == {seed}"
            seed_entries.append({"name": name, "replicates": [index], "where": where, "isSeed": True})
        indices, start = list(range(start, start + len(seed_entries))), start + len(seed_entries)
        where = " or ".join(entry["where"] for entry in seed_entries)
        entries.append({"name": group.name, "replicates": indices, "where": where, "isSeed": False})
        entries += seed_entries if len(seed_entries) > 1 else []
    return entries
