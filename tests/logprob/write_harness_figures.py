"""Print lm-evaluation-harness's results on the example questions, for the model in argv[1] or else the tiny model.

pip install lm-eval    # in a separate environment
PYTHONPATH=tests/support python tests/logprob/write_harness_figures.py > tests/logprob/harness.json
"""

import json
import sys
import tempfile
from contextlib import redirect_stdout

import lm_eval
from lm_eval.models.huggingface import HFLM

from commands import ROOT
from tiny_models import save_model

TASK = {
    "task": "questions",
    "dataset_path": "json",
    "dataset_kwargs": {"data_files": {"test": str(ROOT / "examples/logprob-choices.jsonl")}},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "{{question}}",
    "doc_to_choice": "{{choices.text}}",
    "doc_to_target": "{{choices.label.index(answerKey)}}",
    "target_delimiter": "",
    "metric_list": [{"metric": "acc"}],
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, redirect_stdout(sys.stderr):
        model = HFLM(
            sys.argv[1] if sys.argv[1:] else save_model(directory), device="cpu", dtype="float32", add_bos_token=False
        )
        evaluation = lm_eval.simple_evaluate(model, tasks=[TASK], apply_chat_template=True, bootstrap_iters=0)
    samples = sorted(evaluation["samples"]["questions"], key=lambda sample: sample["doc_id"])
    results = {
        "lm_eval": lm_eval.__version__,
        "acc": evaluation["results"]["questions"]["acc,none"],
        "correct": [sample["acc"] for sample in samples],
        "logprobs": [[round(logprob, 5) for logprob, _ in sample["filtered_resps"]] for sample in samples],
    }
    print(json.dumps(results))
