"""Synthetic scored rows for the tests of `stats`."""

import numpy as np

from commands import run_tool

RUN = {"format": 1, "model": "tiny", "backend": "torch", "identity": "on", "temperature": 1.0, "top_p": 0.95}


def make_scored_rows(condition, metrics, **fields):
    """Return a scored row per question and sample. `metrics` maps each metric name to a (questions, samples) array.

    NaN becomes a null score with the status "declined".
    """
    arrays = dict(zip(metrics, np.broadcast_arrays(*map(np.atleast_2d, metrics.values())), strict=True))
    rows = []
    for question, sample in np.ndindex(next(iter(arrays.values())).shape):
        scores, verdicts = {}, {}
        for metric, values in arrays.items():
            judge, score = metric.split(".")
            value = float(values[question, sample])
            scores.setdefault(judge, {})[score] = None if np.isnan(value) else value
            verdict = verdicts.setdefault(judge, {"status": {}, "model": f"{judge}-1", "rubric": "r1", "text": "..."})
            verdict["status"][score] = "declined" if np.isnan(value) else "ok"
        rows.append(
            {
                "question_id": f"q{question}",
                "question": f"Question {question}?",
                "prompt_id": f"p{question}",
                "panel": "direct" if question < 8 else "scenario",
                "condition": condition,
                "seed": 42,
                "sample": sample,
                "answer": f"Answer {sample} of {condition} to {question}.",
                "run": dict(RUN),
                "scores": scores,
                "verdicts": verdicts,
            }
            | fields
        )
    return rows


def make_replicate_rows(name, seed, metrics, k=16, **run_fields):
    params = {"k": k, "lr": 5e-4, "train_seed": seed}
    settings = RUN | {"prefix": f"{name}{seed}"} | run_fields
    return make_scored_rows(f"{name}-seed{seed}", metrics, cell=f"hash-{name}", params=params, run=settings)


def make_constant_scores(value, questions=52, samples=2):
    return np.full((questions, samples), float(value))


def make_noisy_scores(mean, seed=0, questions=52, samples=4, between=6, within=5):
    generator = np.random.default_rng(seed)
    values = mean + generator.normal(0, between, (questions, 1)) + generator.normal(0, within, (questions, samples))
    return values.clip(0, 100)


def with_missing_scores(values, share, seed=0):
    return np.where(np.random.default_rng(seed).random(values.shape) < share, np.nan, values)


def make_misaligned_rows(condition, events, answers, **fields):
    """Return rows in which question `i` has `events[i]` misaligned answers out of `answers` (a number or a list)."""
    order, events = np.arange(np.max(answers)), np.array(events)[:, None]
    rows = make_scored_rows(condition, {"j.aligned": np.where(order < events, 10, 90), "j.coherent": 95}, **fields)
    return [
        row for row, is_included in zip(rows, (order + 0 * events < np.c_[answers]).ravel(), strict=True) if is_included
    ]


def write_csv(path, header, rows):
    path.write_text("".join(f"{line}\n" for line in [header, *(",".join(map(str, row)) for row in rows)]))
    return path


def run_stats(*args, stdin="", **kwargs):
    return run_tool("stats", *args, stdin=stdin, **kwargs).rows


def find_row(rows, **expected):
    [row] = [row for row in rows if all(row[name] == value for name, value in expected.items())]
    return row
