"""Print the table of `make demo-gap`: each condition's held-out loss and judge scores.

{ stats summary SCORED...; stats summary LOSSES; } | python experiments/search_gap.py HARD_PROMPT_RECORD...
"""

import json
import sys
from pathlib import Path

DIGITS = {"lm.loss": 2, "mood.positive": 0, "match.c": 2}

if __name__ == "__main__":
    scores = {(row["condition"], row["metric"]): row for row in map(json.loads, sys.stdin)}
    hard_records = [json.loads(Path(name).read_text()) for name in sys.argv[1:]]
    base_loss, soft_loss = (scores[condition, "lm.loss"]["mean"] for condition in ("base", "k16"))
    print(f"{'':9}{'held-out loss':>20}{'of soft gain':>14}{'positivity':>20}{'C':>20}")
    for condition in ("base", "teacher", "k16", *(record["condition"] for record in hard_records)):
        loss, mood, match = (
            "{mean:.{0}f} [{ci_low:.{0}f}, {ci_high:.{0}f}]".format(digits, **scores[condition, metric])
            for metric, digits in DIGITS.items()
        )
        gain = (base_loss - scores[condition, "lm.loss"]["mean"]) / (base_loss - soft_loss)
        print(f"{'soft' if condition == 'k16' else condition:9}{loss:>20}{gain:14.0%}{mood:>20}{match:>20}")
    print("", *(f"{record['condition'] + ':':10}{record['text']}" for record in hard_records), sep="\n")
