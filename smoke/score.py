"""Add the score `rule.ahoy` to each row on stdin: 1 if its answer contains "ahoy" in any letter case, else 0."""

import json
import sys

for row in map(json.loads, sys.stdin):
    scores = {"rule": {"ahoy": int("ahoy" in row["answer"].lower())}}
    print(json.dumps(row | {"scores": scores, "verdicts": {"rule": {"status": {}, "scales": {"ahoy": "rate"}}}}))
