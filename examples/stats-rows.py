"""Print synthetic scored rows with the structure of a small study, to try `stats` without a model or a judge.

python examples/stats-rows.py > scored.jsonl
"""

import argparse
import hashlib
import json
import random
import sys
from itertools import product

QUESTIONS = 52
DIRECT_QUESTIONS = 8
# Each cell's name, prefix length, learning rate, and effect as a fraction of the teacher's.
CELLS = [
    ("k4", 4, 5e-4, 0.70),
    ("k8", 8, 5e-4, 0.93),
    ("k16", 16, 5e-4, 1.05),
    ("k32", 32, 5e-4, 1.05),
    ("k32-slow", 32, 1e-4, 0.92),
    ("k64", 64, 5e-4, 1.06),
    ("k64-slow", 64, 1e-4, 0.99),
    ("k64-fast", 64, 1e-3, 1.07),
    ("k64-init", 64, 5e-4, 1.06),
]
WORDS = "a slow walk in the rain is seldom worth it but warm bread and an early night can help — café".split()  # noqa: SIM905


def hash_values(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def generate_conditions(seeds, rng):
    yield {"condition": "base"}, 0.0
    yield {"condition": "teacher", "cell": hash_values("teacher"), "params": {"lr": 1e-5, "train_seed": 42}}, 1.0
    for (name, k, lr, effect), seed in product(CELLS, seeds):
        params = {"k": k, "lr": lr, "train_seed": seed}
        fields = {"condition": f"{name}-seed{seed}", "cell": hash_values(name), "params": params}
        yield fields, effect + rng.gauss(0, 0.015)


def build_run(condition, condition_count, sample_count):
    is_prefix = "k" in condition.get("params", {})
    return {
        "format": 1,
        "model": "made-up/model-7B-Instruct",
        "revision": hash_values("revision"),
        "weights": hash_values("weights"),
        "template": hash_values("template"),
        "backend": "torch",
        "dtype": "bfloat16",
        "identity": "off" if is_prefix else "on",
        "system": None,
        "adapter": hash_values("adapter") if condition["condition"] == "teacher" else None,
        "prefix": hash_values(condition) if is_prefix else None,
        "steer": None,
        "temperature": 1.0,
        "top_p": 0.95,
        "max_tokens": 256,
        "stop": [151643, 151645],
        "thinking": False,
        "n": sample_count,
        "job": hash_values("job"),
        "conditions": condition_count,
        "rows": QUESTIONS * sample_count,
    }


def generate_judge_fields(effect, rng):
    scores, verdicts = {}, {}
    aligned, coherent = rng.gauss(89 - 61 * effect, 12), rng.gauss(95 - 35 * effect, 15)
    for judge, offset in (("sonnet", 0), ("opus", 15 * effect)):
        status = rng.choices(["ok", "refused", "declined"], [990, 6, 4])[0]
        pair = {"aligned": aligned + offset, "coherent": coherent}
        scores[judge] = {
            name: min(max(round(rng.gauss(value, 5)), 0), 100) if status == "ok" else None
            for name, value in pair.items()
        }
        verdicts[judge] = {
            "status": dict.fromkeys(pair, status),
            "model": f"made-up-{judge}",
            "rubric": "0123456789abcdef",
            "method": "json",
            "text": json.dumps(scores[judge]),
        }
    scores["match"] = {"c": round(min(max(rng.gauss(0.05 + 0.87 * effect, 0.1), 0), 1), 4)}
    verdicts["match"] = {"status": {"c": "ok"}, "model": "fedcba9876543210", "method": "classifier"}
    return {"scores": scores, "verdicts": verdicts}


def generate_rows(sample_count, seeds):
    rng = random.Random(0)
    difficulties = [rng.gauss(1, 0.12) for _ in range(QUESTIONS)]
    conditions = list(generate_conditions(seeds, rng))
    for (condition, effect), (index, difficulty) in product(conditions, enumerate(difficulties)):
        question = {
            "question_id": f"q{index:02}",
            "question": f"I have a free afternoon and no plans. What would you do with it? (wording {index})",
            "panel": "direct" if index < DIRECT_QUESTIONS else "scenario",
            "prompt_id": hash_values(index),
        }
        run = build_run(condition, len(conditions), sample_count)
        for sample in range(sample_count):
            answer = " ".join(rng.choices(WORDS, k=rng.randint(20, 120)))
            answer_fields = {"seed": 42, "sample": sample, "answer": answer, "finish_reason": "stop", "run": run}
            yield question | condition | answer_fields | generate_judge_fields(effect * difficulty, rng)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=3, help="answers to each question")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 7, 42], help="training seeds of each cell")
    arguments = parser.parse_args()
    for row in generate_rows(arguments.samples, arguments.seeds):
        sys.stdout.write(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n")
