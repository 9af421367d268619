"""Finding the trait and coherence scores in judged rows."""

from collections.abc import Iterable
from dataclasses import dataclass

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.schema import format_metric_name


@dataclass(frozen=True)
class MetricOptions:
    trait_metric: str | None = None
    lower_is_more: bool = False
    coherence_metric: str | None = None
    no_coherence_filter: bool = False

    def resolve_trait(self, available: Iterable[str]) -> str:
        return _resolve_metric(self.trait_metric, "trait", sorted(available), "Name one with --trait-metric")

    def resolve_coherence(self, available: Iterable[str], trait: str | None) -> str | None:
        """Return the coherence metric's name, preferring the `trait` metric's judge. Return None if it is disabled."""
        if self.no_coherence_filter:
            return None
        names = sorted(available)
        default = format_metric_name((trait or "").rpartition(".")[0], "coherent")
        name = self.coherence_metric or (default if default in names else None)
        remedy = "Name one with --coherence-metric, or pass --no-coherence-filter"
        return _resolve_metric(name, "coherent", names, remedy)


def read_scores(row: Row, location: str) -> dict[str, float | None]:
    """Return the row's scores by metric name, such as `sonnet.trait`."""
    scores = row.get("scores") or {}
    if isinstance(scores, dict) and all(isinstance(values, dict | None) for values in scores.values()):
        flat = {
            format_metric_name(judge, name): scores[judge][name] for judge in scores for name in scores[judge] or {}
        }
        if all(isinstance(value, int | float | None) for value in flat.values()):
            return flat
    raise UserError(f"{location}: 'scores' must be {{JUDGE: {{SCORE: number or null}}}}, as `judge` writes them.")


def _resolve_metric(name: str | None, score: str, available: list[str], remedy: str) -> str:
    """Return the metric `name` from `available`. If `name` is None, return the only one that ends in `.{score}`."""
    if not available:
        raise UserError("The answers have no scores. Run `judge` first, or pass --field JUDGE.SCORE=COLUMN.")
    matches = [metric for metric in available if (metric == name if name else metric.rpartition(".")[2] == score)]
    if len(matches) != 1:
        problem = f"{'Several metrics are' if matches else 'No metric is'} named {name or 'JUDGE.' + score}"
        raise UserError(f"{problem}; the input has {', '.join(available)}. {remedy}.")
    return matches[0]
