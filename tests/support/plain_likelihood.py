"""Reference log-probabilities, computed one text at a time with transformers' own forward pass."""

from contextlib import nullcontext

import torch

from plain_states import apply_steering, encode_prompt


def compute_log_distributions(plain, prompt, ids, steer=None):
    """Return the model `plain`'s log-probability distribution for each token of `ids`, given `prompt`.

    The shape is (tokens, vocabulary). If `steer` = (direction, layer, coefficient) is given, steer the model with it.
    """
    with apply_steering(plain, *steer, len(prompt) - 1) if steer else nullcontext():
        logits = plain(input_ids=torch.tensor([prompt + ids])).logits
    return logits[0, len(prompt) - 1 : -1].double().log_softmax(-1)


def compute_token_logprobs(plain, prompt, ids, steer=None):
    return compute_log_distributions(plain, prompt, ids, steer)[range(len(ids)), ids]


def tokenize_row(tokenizer, row, system=None):
    """Return (prompt ids, answer ids) for `row`, with `system` appended to its system text."""
    system = "\n\n".join(filter(None, [row.get("system"), system]))
    opening = "<think>\n\n</think>\n\n" if "<think>" in tokenizer.chat_template else ""
    ending = [] if row.get("finish_reason") == "length" else [tokenizer.eos_token_id]
    answer = tokenizer.encode(opening + row["answer"], add_special_tokens=False) + ending
    return encode_prompt(tokenizer, row["question"], system, row.get("messages", ())), answer
