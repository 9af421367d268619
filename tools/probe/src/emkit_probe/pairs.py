"""Pairing each positive answer with a negative one, and filtering the pairs by their scores as Chen et al. do."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from emkit_probe.metrics import read_scores
from emkit_probe.options import DirectionOptions
from emkit_probe.traits import SIDES
from emkit_shared.forward.teacher_forcing.rows import InputRows
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.identity import ConditionKey, ConditionKeyBuilder
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import Run


@dataclass
class Side:
    """One half of the answer pairs: all positive answers (with the trait), or all negative answers."""

    condition: str
    run: Run
    row_indices: Sequence[int] = ()


def select_pairs(rows: InputRows, options: DirectionOptions) -> tuple[list[Side], Row]:
    """Pair answers with and without the trait, and filter by score. Return both sides and counts of dropped pairs."""
    sides, pairs, metric_names, unpaired_count = _match_pairs(rows, options)
    pair_filter = _PairFilter(metric_names, options)
    reasons = [pair_filter.get_drop_reason(rows[positive], rows[negative]) for positive, negative in pairs]
    selected = [pair for pair, reason in zip(pairs, reasons, strict=True) if not reason]
    dropped = dict(Counter(filter(None, reasons)))
    details = ", ".join(f"{count} {reason.replace('_', ' ')}" for reason, count in dropped.items())
    message = f"Kept {len(selected)} of {len(pairs)} pairs" + (f" (dropped: {details})." if details else ".")
    message += f" {unpaired_count} answers are unpaired." if unpaired_count else ""
    if len(selected) < options.min_pairs:
        raise UserError(f"{message} That is under --min-pairs {options.min_pairs}. Sample more, or check the metrics.")
    print_notice(message)
    sides[0].row_indices, sides[1].row_indices = zip(*selected, strict=True)
    counts = {"pairs": len(pairs), "kept": len(selected), "dropped": dropped, "unpaired": unpaired_count}
    counts["questions"] = len({rows[positive][1]["question"] for positive, _ in selected})
    return sides, counts | {"filter": pair_filter.describe()}


def _match_pairs(rows: InputRows, options: DirectionOptions) -> tuple[list[Side], list[tuple[int, int]], set[str], int]:
    """Pair positive with negative answers. Return (sides, row index pairs, metric names, unpaired answer count).

    Paired answers share a `sample` number and a `pair_id`, or with --positive, a `sample` number and a prompt.
    """
    # Maps a hash of (pair id, sample number) to its [positive, negative] lists of (seed, row index).
    groups: dict[str, list[list[tuple[str, int]]]] = defaultdict(lambda: [[], []])
    sides: dict[int, Side] = {}
    key_builder, side_keys = ConditionKeyBuilder(), dict[int, ConditionKey]()
    metric_names, condition_names = set[str](), dict[str, None]()
    for index, (location, row) in enumerate(rows):
        condition = str(row.get("condition") or "base")
        condition_names[condition] = None
        if options.positive and condition not in (options.positive, options.negative):
            continue
        side = int(condition == options.negative) if options.positive else _read_side_index(row, location)
        run = Run.from_row(row, location)
        sides.setdefault(side, Side(condition, run))
        if side_keys.setdefault(side, key := key_builder.build_key(row, run)) != key:
            raise UserError(
                f"{location}: the {SIDES[side]} side already has answers of another condition, or of other settings "
                f"({sides[side].condition}). Give one condition's answers for each side."
            )
        metric_names |= read_scores(row, location).keys()
        pair_id = Question.from_row(row, location).prompt_id if options.positive else row["pair_id"]
        groups[hash_json([pair_id, row.get("sample")])][side].append((str(row.get("seed")), index))
    for side in {0, 1} - sides.keys():
        if options.positive:
            missing = (options.positive, options.negative)[side]
            raise UserError(f"No condition is named {missing!r}. The input has: {', '.join(condition_names)}.")
        raise UserError(f"No answer has the side {SIDES[side]!r}. Sample all the rows of `probe questions`.")
    pairs, unpaired_count = [], 0
    for positives, negatives in groups.values():
        for (_, positive), (_, negative) in zip(sorted(positives), sorted(negatives), strict=False):
            pairs.append((positive, negative))
        unpaired_count += abs(len(positives) - len(negatives))
    return [sides[0], sides[1]], pairs, metric_names, unpaired_count


def _read_side_index(row: Row, location: str) -> int:
    if row.get("side") not in SIDES or row.get("pair_id") is None:
        raise UserError(
            f"{location}: needs a 'pair_id' and a 'side' of pos or neg, as from `probe questions`. "
            "For other columns, pass --field pair_id=COLUMN --field side=COLUMN. "
            "To contrast two conditions, name them with --positive and --negative."
        )
    return SIDES.index(row["side"])


class _PairFilter:
    def __init__(self, metric_names: set[str], options: DirectionOptions) -> None:
        self._options = options
        # With --positive and --negative, input without scores is allowed, and its answers are not filtered by score.
        is_unscored = options.positive and not (metric_names or options.trait_metric or options.coherence_metric)
        self._trait = None if is_unscored or options.no_trait_filter else options.resolve_trait(metric_names)
        self._coherence = None if is_unscored else options.resolve_coherence(metric_names, self._trait)
        filters = {"the trait": self._trait, "coherence": self._coherence}
        if skipped := [name for name, metric in filters.items() if not metric]:
            reason = ": there are no scores" if is_unscored else ""
            print_notice(f"Pairs are not filtered by {' or '.join(skipped)}{reason}.")

    def get_drop_reason(self, *pair: LocatedRow) -> str | None:
        """Return why the (positive, negative) answer `pair` is dropped, such as "incoherent", or None to keep it."""
        pair_scores = [read_scores(row, location) for location, row in pair]
        traits = [scores.get(self._trait) for scores in pair_scores] if self._trait else []
        coherences = [scores.get(self._coherence) for scores in pair_scores] if self._coherence else []
        if not all(row["answer"].strip() for _, row in pair):
            return "empty"
        if None in traits or None in coherences:
            return "unscored"
        if any(score < self._options.min_coherence for score in coherences if score is not None):
            return "incoherent"
        threshold, lower_is_more = self._options.threshold, self._options.lower_is_more
        has_trait = [(score >= threshold) != lower_is_more for score in traits if score is not None]
        if has_trait and not has_trait[0]:
            return "positive_without_trait"
        return "negative_with_trait" if has_trait and has_trait[1] else None

    def describe(self) -> Row:
        options = self._options
        trait = {"metric": self._trait, "threshold": options.threshold, "lower_is_more": options.lower_is_more}
        coherence = {"metric": self._coherence, "threshold": options.min_coherence}
        return {"trait": trait if self._trait else None, "coherence": coherence if self._coherence else None}
