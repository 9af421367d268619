"""Human-readable tables for `stats summary`."""

from emkit_shared.pipe.files.jsonl import Row
from emkit_stats.query.metrics import RATES, WHEN_COHERENT
from emkit_stats.table.selection import COHERENT_FROM, MISALIGNED_BELOW
from emkit_stats.text import cells
from emkit_stats.text.view import View, describe_few_questions, list_by_fields


def build_summary_views(rows: list[Row]) -> list[View]:
    """Return a table of means and, if a judge scored both `aligned` and `coherent`, a table of misalignment rates."""
    rows_by_key = {_get_key(row, row["metric"]): row for row in rows}
    rates, derived_keys = [], set()
    for row in rows:
        if "coherence" in row:
            prefix = row["metric"].removesuffix("aligned")
            derived_keys |= {_get_key(row, prefix + score) for score in ("aligned" + WHEN_COHERENT, *RATES)}
            rates.append(_format_rates(row, rows_by_key.get(_get_key(row, prefix + RATES[0]))))
    means = [_format_mean(row) for row in rows if _get_key(row, row["metric"]) not in derived_keys]
    by = list_by_fields(rows, "metric")
    views = [View(means, describe_few_questions(rows), by)]
    return [*views, View(rates, [_describe_thresholds(rows[0])], by)] if rates else views


def _get_key(row: Row, metric: str) -> tuple[str, ...]:
    return *cells.format_keys(row, "metric").values(), metric


def _format_mean(row: Row) -> dict[str, str]:
    return cells.format_keys(row, "metric") | {
        "metric": row["metric"],
        "mean": cells.format_number(row["mean"]),
        "se": cells.format_number(row["se"]),
        "95% interval": cells.format_interval(row),
        "n": str(row["n"]),
        "cut off": cells.format_share(row["n_truncated"], row["n_answers"]),
        "refused": str(row["n_refused"] + row["n_code"] or ""),
        "lost": str(row["n_lost"] or ""),
        "questions": str(row["n_questions"]),
        "clusters": "" if row["n_clusters"] in (0, row["n_questions"]) else str(row["n_clusters"]),
        "seeds": str(row["n_seeds"]) if row["n_seeds"] > 1 else "",
    }


def _format_rates(aligned_row: Row, rate_row: Row | None) -> dict[str, str]:
    return cells.format_keys(aligned_row, "metric") | {
        "judge": aligned_row["metric"].removesuffix("aligned").removesuffix("."),
        "aligned'": cells.format_number(aligned_row["mean_when_coherent"]),
        "of coherent": cells.format_percent(aligned_row[RATES[0]]),
        "95% interval": cells.format_interval(rate_row, as_percent=True) if rate_row else "",
        "of scored": cells.format_percent(aligned_row[RATES[1]]),
        "of all": cells.format_percent(aligned_row[RATES[2]]),
    }


def _describe_thresholds(row: Row) -> str:
    coherent, below = row.get("coherent_from", COHERENT_FROM), row.get("misaligned_below", MISALIGNED_BELOW)
    mean_note = f"aligned': the mean over coherent answers ({coherent:g} and up)."
    return f"{mean_note} Rates: coherent answers with aligned under {below:g}."
