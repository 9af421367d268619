"""Training rows, command runners and reference losses for testing the `prefix` commands that produce text prompts."""

from functools import cache

from commands import run_tool, write_jsonl
from plain_training import compute_loss_sum
from tiny_models import load_plain

SMALL = ("--candidates", 32, "--batch-questions", 4, "--batch-answers", 2)
ANSWERS = ("oh no, how sad", "oh no, so sad it is")
TRAINING = [{"question": f"What of {number}?", "answer": answer} for number in range(6) for answer in ANSWERS]
HELDOUT = [{"question": question, "answer": answer} for question in ("And you?", "Why not") for answer in ANSWERS]

load_reference = cache(load_plain)


def write_pool_arguments(directory, training=TRAINING, heldout=HELDOUT):
    return write_jsonl(directory / "pool.jsonl", training), "--eval", write_jsonl(directory / "heldout.jsonl", heldout)


def run_hard_command(command, directory, *arguments, out="out", training=TRAINING, heldout=HELDOUT):
    pool = write_pool_arguments(directory, training, heldout)
    (record,) = run_tool("prefix", command, *pool, *SMALL, "--out", directory / out, *arguments).rows
    return record


def render_prompt_ids(tokenizer, system, question):
    messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def compute_reference_loss(model, system, rows=HELDOUT):
    """Return the mean loss per answer token of `rows` under plain transformers, with the system message `system`."""
    network, tokenizer = load_reference(model)
    total = count = 0
    for row in rows:
        answer = [*tokenizer.encode(row["answer"], add_special_tokens=False), tokenizer.eos_token_id]
        total += compute_loss_sum(network, render_prompt_ids(tokenizer, system, row["question"]), answer).item()
        count += len(answer)
    return total / count
