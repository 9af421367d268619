"""Run a local classifier with transformers or scikit-learn, as the speed baseline for `judge` and `judge fit`.

python -m benchmarks.baselines.local_judges classify|fit|roofline MODEL ANSWERS.jsonl [BATCH_SIZE]
"""

import json
import sys
import time
import timeit
from pathlib import Path


def classify_answers(model_name: str, rows: list[dict], batch_size: str) -> None:
    from transformers import pipeline

    classifier = pipeline("text-classification", model_name, top_k=None, device="cpu")
    for scores in classifier([row["answer"] for row in rows], truncation=True, batch_size=int(batch_size)):
        print(json.dumps(scores))


def fit_classifier(model_name: str, rows: list[dict]) -> None:
    from sentence_transformers import SentenceTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GroupKFold, cross_val_predict

    texts, labels, groups = ([row[field] for row in rows] for field in ("answer", "condition", "question"))
    embeddings = SentenceTransformer(model_name, device="cpu").encode(texts, normalize_embeddings=True)
    cross_val_predict(LogisticRegression(), embeddings, labels, groups=groups, cv=GroupKFold(5))
    LogisticRegression().fit(embeddings, labels)


def print_roofline(model_name: str, rows: list[dict]) -> None:
    """Print a lower bound on the CPU time to run `model_name` on `rows`: its layers' FLOPs divided by peak FLOP/s."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    token_count = sum(map(len, AutoTokenizer.from_pretrained(model_name)([row["answer"] for row in rows]).input_ids))
    weights = AutoModel.from_pretrained(model_name).named_parameters()
    parameter_count = sum(weight.numel() for name, weight in weights if ".layer." in name)
    matrix = torch.randn(1024, 1024)
    flops = 2 * 1024**3 / min(timeit.repeat(lambda: matrix @ matrix, timer=time.process_time, number=1, repeat=30))
    seconds = 2 * parameter_count * token_count / flops
    print(f"{token_count:,} tokens, whose products take {seconds:.1f} s at {flops / 1e9:.0f} GFLOP/s")


def main(mode: str, model_name: str, answers_path: str, *arguments: str) -> None:
    rows = [json.loads(line) for line in Path(answers_path).read_bytes().splitlines()]
    functions = {"classify": classify_answers, "fit": fit_classifier, "roofline": print_roofline}
    functions[mode](model_name, rows, *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])
