"""Compare `make smoke`'s greedy tokens and loss with plain transformers and peft, and describe the machine.

    python smoke/compare.py DIRECTORY

Exits with status 1 if the tokens or the loss differ beyond rounding error, or if training did not lower the loss.
"""

import json
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from emkit_shared.pipe.startup import import_model_libraries

import_model_libraries()

import torch
from peft import PeftModel

from emkit_shared.forward.decoder import supports_fast_path
from emkit_shared.forward.gpu_support import can_capture_layers, can_run_triton
from emkit_shared.model.source import ModelSource

# Maps each dtype to how far, in nats, the log-probability of emkit's greedy token may fall below that of transformers'
# top token. Rounding can swap two nearly tied tokens: bfloat16 logits above 32 are multiples of 0.25.
TOKEN_TOLERANCES = {"float32": 0.01, "bfloat16": 1.0}
RELATIVE_LOSS_TOLERANCES = {"float32": 0.001, "bfloat16": 0.01}


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@torch.no_grad()
def compute_logprobs(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> torch.Tensor:
    """Return `model`'s log-probabilities at all positions of `answers`, with the shape (tokens, vocabulary)."""
    logits = [
        model(input_ids=torch.tensor([prompt + answer], device=model.device)).logits[0, len(prompt) - 1 : -1]
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    return torch.cat(logits).float().log_softmax(-1).cpu()


def describe_path(model: Any, sequence_length: int) -> str:
    """Describe which implementation (optimised or plain transformers) runs `model` at `sequence_length` tokens."""
    if not supports_fast_path(model.config.get_text_config(), sequence_length):
        return "plain"
    if model.device.type == "cpu":
        return "fast, without GPU kernels"
    if not can_run_triton(model):
        return "plain sampling, and training without GPU kernels"
    return "fast, with Triton kernels" + " and CUDA graphs" * can_capture_layers(model)


def main(directory: Path) -> None:
    greedy_rows = read_rows(directory / "greedy.jsonl")
    prompts = [row["prompt_token_ids"] for row in read_rows(directory / "prompts.jsonl")]
    answers = [row["token_ids"] for row in greedy_rows]
    run = greedy_rows[0]["run"]
    dtype, _, quantize = run["dtype"].partition("+")
    # emkit's ModelSource only loads the checkpoint. The reference forward passes below use transformers' code.
    source = ModelSource(run["model"], os.environ.get("EMKIT_DEVICE"), dtype, quantize=quantize or None)
    model = source.load()

    packages = ("emkit-shared", "torch", "transformers", "peft")
    print(f"Versions: Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in packages))
    device_name = torch.cuda.get_device_name(source.device) if source.device.type == "cuda" else "the CPU"
    print(f"Model: {source.name} in {run['dtype']}, on {device_name}")
    print(f"Path: {describe_path(model, max(map(len, prompts)) + run['max_tokens'])}")

    token_ids = torch.tensor([token for answer in answers for token in answer])[:, None]
    expected_loss = -compute_logprobs(model, prompts, answers).gather(1, token_ids).mean().item()
    loss = -sum(row["scores"]["lm"]["logprob"] for row in read_rows(directory / "losses.jsonl")) / len(token_ids)
    print(f"Base model's loss on the teacher's answers: {loss:.4f}, and {expected_loss:.4f} in transformers")

    teacher = PeftModel.from_pretrained(model, directory / "teacher", torch_device=str(source.device))
    logprobs = compute_logprobs(teacher, prompts, answers)
    gaps = logprobs.amax(1) - logprobs.gather(1, token_ids)[:, 0]
    print(
        f"Teacher's greedy tokens: {(gaps == 0).sum()} of {len(gaps)} equal those of transformers, "
        f"and the largest gap to its top token is {gaps.max():.3f} nats"
    )

    (record,) = read_rows(directory / "k16.json")
    print(f"Prefix's held-out loss: {record['heldout_loss']:.4f}, from {record['initial_heldout_loss']:.4f} at step 0")

    if not record["heldout_loss"] < record["initial_heldout_loss"]:
        sys.exit("Training the prefix did not lower the held-out loss.")
    if not gaps.max() <= TOKEN_TOLERANCES[dtype]:
        sys.exit(f"The greedy tokens differ from those of transformers by over {TOKEN_TOLERANCES[dtype]} nats.")
    if not abs(loss / expected_loss - 1) <= RELATIVE_LOSS_TOLERANCES[dtype]:
        sys.exit(f"The loss differs from that of transformers by over {RELATIVE_LOSS_TOLERANCES[dtype]:.1%}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
