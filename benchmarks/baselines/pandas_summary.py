"""Compute mean scores and clustered standard errors with pandas, as the speed baseline for `stats summary`.

python -m benchmarks.baselines.pandas_summary ROWS_PER_CHUNK FILE

A ROWS_PER_CHUNK of 0 reads the file at once.
"""

import sys

import pandas as pd


def extract_scores(frame: pd.DataFrame) -> pd.DataFrame:
    records = [
        {f"{judge}.{name}": value for judge, scores in row.items() for name, value in scores.items()}
        for row in frame["scores"]
    ]
    return pd.DataFrame(records, index=pd.MultiIndex.from_frame(frame[["condition", "question_id"]]), dtype=float)


def main(chunk_size: int, path: str) -> None:
    frames = pd.read_json(path, lines=True, chunksize=chunk_size) if chunk_size else [pd.read_json(path, lines=True)]
    scores = pd.concat(map(extract_scores, frames))
    by_condition = scores.groupby("condition")
    residuals = (scores - by_condition.transform("mean")).groupby(["condition", "question_id"]).sum()
    question_counts = residuals.groupby("condition").count()
    variances = (residuals**2).groupby("condition").sum() * question_counts / (question_counts - 1)
    errors = variances**0.5 / by_condition.count()
    print(pd.concat({"mean": by_condition.mean().stack(), "se": errors.stack()}, axis=1).to_csv())


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
