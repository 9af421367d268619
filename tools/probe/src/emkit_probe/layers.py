"""Choosing the layer to steer at: `probe sweep` lists the candidates, and `probe pick` selects the best one."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from emkit_probe.metrics import MetricOptions, read_scores
from emkit_probe.options import select_layers
from emkit_shared.conditions.vectors import load_vector, read_vector_metadata, require_explicit_layers
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_file
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.rows.identity import CheckedRow, ConditionKey, iter_checked_rows
from emkit_shared.rows.reader import read_results
from emkit_shared.rows.schema import Steer

MIN_SCORED_FRACTION = 0.9


def iter_sweep_records(vector: Path, spans: tuple[range, ...], coefs: Sequence[float]) -> Iterator[ConditionRecord]:
    model, last_layer = _read_vector_model(vector), len(load_vector(vector)) - 1
    if not spans:
        require_explicit_layers(vector)
    elif not model:
        # Allow any --layers, since a vector file that names no model has no known layer count. `sample` checks them.
        last_layer = max(span[-1] for span in spans)
    layers = select_layers(spans, range(1, last_layer + 1))
    yield ConditionRecord(condition="base", model=model)
    for layer in layers:
        for coef in dict.fromkeys(coefs):
            name = f"layer{layer}_x{coef:g}"
            yield ConditionRecord(condition=name, model=model, steer=str(vector), layer=layer, coef=coef)


def _read_vector_model(vector: Path) -> str | None:
    return read_vector_metadata(vector).get("model") or None


class _ConditionScores:
    def __init__(self) -> None:
        self.row_count = 0
        self.key: ConditionKey | None = None
        self.steer: Steer | None = None
        self.totals: dict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()

    def add(self, checked: CheckedRow) -> None:
        if self.key and (differing := self.key.list_differences(checked.condition_key)):
            problem = f"earlier rows of this condition have another {differing[0]}"
            raise UserError(f"{checked.location}: {problem}. Give each condition its own name.")
        self.row_count += 1
        self.key, self.steer = checked.condition_key, checked.condition_key.steer
        for metric, value in read_scores(checked.row, checked.location).items():
            self.totals[metric] += value or 0
            self.counts[metric] += value is not None

    def compute_mean(self, metric: str | None) -> float | None:
        """Return the mean of `metric`, or None if fewer than `MIN_SCORED_FRACTION` of the rows have a score for it."""
        if metric is None or self.counts[metric] < MIN_SCORED_FRACTION * self.row_count:
            return None
        return self.totals[metric] / self.counts[metric]


def pick_layer(
    files: Sequence[Path], allow_incomplete: bool, vector: Path, metrics: MetricOptions, coherence_drop: float
) -> ConditionRecord:
    """Return the steered condition that raises the trait most and lowers coherence by at most `coherence_drop`."""
    conditions: dict[str, _ConditionScores] = defaultdict(_ConditionScores)
    for checked in iter_checked_rows(read_results(files, only_scores=True), allow_incomplete, one_condition=False):
        conditions[str(checked.condition_key.condition)].add(checked)
    metric_names = {metric for scores in conditions.values() for metric in scores.totals}
    trait = metrics.resolve_trait(metric_names)
    coherence = metrics.resolve_coherence(metric_names, trait)
    unsteered = [scores for scores in conditions.values() if scores.steer is None]
    if len(unsteered) != 1 or len(conditions) == 1:
        raise UserError("The input needs one condition without steering, and others with it, as from `probe sweep`.")
    base_trait, base_coherence = unsteered[0].compute_mean(trait), unsteered[0].compute_mean(coherence)
    if base_trait is None or (coherence and base_coherence is None):
        raise UserError("Over 10% of the unsteered answers have no score. Run `judge` again with --retry-failed.")
    if coherence is None:
        print_notice("Coherence is not checked, so the selected layer may give incoherent answers. Read some of them.")

    candidates: list[Row] = []
    file_hash = hash_file(vector)
    for name, scores in conditions.items():
        if scores.steer is None:
            continue
        if scores.steer.vector != file_hash:
            raise UserError(f"{name} was not steered with {vector}. Pass the sweep's vector as --vector.")
        mean_trait, mean_coherence = scores.compute_mean(trait), scores.compute_mean(coherence)
        effect = None if mean_trait is None else (mean_trait - base_trait) * (-1 if metrics.lower_is_more else 1)
        is_coherent = None
        if base_coherence is not None:
            is_coherent = mean_coherence is not None and mean_coherence >= base_coherence - coherence_drop
        steering = {"condition": name, "layer": scores.steer.layer, "coef": scores.steer.coef}
        candidates.append(steering | {"effect": effect, "coherence": mean_coherence, "coherence_kept": is_coherent})
    effective = [item for item in candidates if item["coef"] is not None and (item["effect"] or 0) > 0]
    if not effective:
        raise UserError(f"No layer with 90% of its answers scored raises the trait by {trait}. Raise the coefficient.")
    eligible = [item for item in effective if item["coherence_kept"] or coherence is None]
    if not eligible:
        problem = f"{coherence} falls by over {coherence_drop:g} or is missing"
        raise UserError(f"Wherever steering raises the trait, {problem}. Lower the coefficient.")
    best = max(eligible, key=lambda candidate: candidate["effect"])
    return ConditionRecord(
        **{name: best[name] for name in ("condition", "layer", "coef", "coherence")},
        selection_effect=best["effect"],
        model=_read_vector_model(vector),
        steer=str(vector),
        judged_by={"trait": trait, "coherence": coherence},
        baseline={"trait": base_trait, "coherence": base_coherence},
        tried=candidates,
    )
