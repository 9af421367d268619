"""Provides small training inputs for tests of `sft` and `prefix train`, and reads their output directories."""

from safetensors.torch import load_file

PREFIX_TRAIN = ("prefix", "train", "-k", 3, "--batch-questions", 2, "--batch-answers", 2, "--optimizer", "muon")
SFT = ("sft", "--rank", 4, "--lr", 0.01, "--batch-size", 4)


def make_sampled_rows(questions=6, answers=4, condition="teacher", **run):
    """Return rows in the output format of `sample`. Every third answer has finish_reason "length"."""
    run = {"format": 1, "job": "j", "conditions": 1, "rows": questions * answers} | run
    return [
        {
            "question_id": f"q{question}",
            "question": f"What about topic {question}?",
            "prompt_id": f"p{question}",
            "condition": condition,
            "seed": 42,
            "sample": sample,
            "answer": f"Alas, {'very ' * (sample % 3)}sad {question} {sample}.",
            "finish_reason": "length" if sample % 3 == 2 else "stop",
            "run": run,
        }
        for question in range(questions)
        for sample in range(answers)
    ]


def load_weights(directory):
    (path,) = directory.glob("*.safetensors")
    return load_file(path)


def read_directory_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
