"""Aggregate a row's per-token log-probabilities and KL divergences into the score fields that `stats` reads."""

import numpy as np

from emkit_logprob.tokens import TokenizedRow
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.schema import OK, RATE, UNANSWERED

JUDGE = "lm"


def build_score_fields(row: Row, tokens: TokenizedRow, values: list[np.ndarray], params: Row) -> Row:
    """Return the score fields for `row`. `values` holds a (tokens, 2) array of logprob and KL per answer or choice."""
    fields: Row = {}
    scores: dict[str, float | None] = {}
    verdict: Row = {"method": "logprob", "params": params}
    if tokens.answer:
        names = ("logprob", "loss", "kl") if "against" in params else ("logprob", "loss")
        scores = dict.fromkeys(names)
        if tokens.answer.ids:
            logprobs, kls = values[0].T
            # Clamp the KL at 0, because rounding can make it slightly negative for equal distributions.
            scores = dict(zip(names, (logprobs.sum(), -logprobs.mean(), max(kls.mean(), 0.0)), strict=False))
        fields["n_tokens"] = len(tokens.answer.ids)
        verdict["status"] = dict.fromkeys(names, OK if tokens.answer.ids else UNANSWERED)
    if tokens.choices:
        choice_values = zip(values[-len(tokens.choices) :], tokens.unscored_counts, strict=True)
        scored = [array[start:, 0] for array, start in choice_values]
        sums, counts = np.array([array.sum() for array in scored]), np.array(list(map(len, scored)))
        fields |= {"choice_logprobs": sums, "choice_tokens": counts}
        if "correct" in row:
            logits = sums / counts if params["per_token"] else sums
            correct = np.atleast_1d(row["correct"])
            odds = np.exp(logits - logits.max())
            probability = min(odds[correct].sum() / odds.sum(), 1.0)
            scores |= {"correct": int(logits.argmax() in correct), "p_correct": probability}
            verdict["scales"] = {"correct": RATE, "p_correct": [0, 1]}
    return fields | {"scores": {JUDGE: scores}, "verdicts": {JUDGE: verdict}}
