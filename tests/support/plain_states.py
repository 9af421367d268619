"""Reference hidden states and steering, computed one answer at a time with transformers' own forward pass."""

from contextlib import ExitStack

import torch


def encode_prompt(tokenizer, question, system=None, messages=()):
    turns = [*([{"role": "system", "content": system}] if system else []), *messages]
    text = tokenizer.apply_chat_template(
        [*turns, {"role": "user", "content": question}], tokenize=False, add_generation_prompt=True
    )
    return tokenizer.encode(text, add_special_tokens=False)


def get_blocks(plain):
    return plain.transformer.h if hasattr(plain, "transformer") else plain.model.layers


def apply_steering(plain, direction, layer, coef, start):
    """Register hooks that add `coef * direction` to the output of block `layer - 1`, from token `start` on.

    If `coef` is None, the hooks ablate `direction` at every layer and token. Return an ExitStack that removes them.
    """
    blocks, hooks = get_blocks(plain), ExitStack()

    def add_direction(block, inputs, output):
        return torch.cat([output[:, :start], output[:, start:] + coef * direction.to(output)], 1)

    def remove_direction(states):
        return states - (states @ direction.to(states))[..., None] * direction.to(states) / direction.square().sum()

    if coef is not None:
        hooks.enter_context(blocks[layer - 1].register_forward_hook(add_direction, prepend=True))
        return hooks
    hooks.enter_context(
        blocks[0].register_forward_pre_hook(lambda block, inputs: (remove_direction(inputs[0]), *inputs[1:]))
    )
    for block in blocks:
        hooks.enter_context(
            block.register_forward_hook(lambda block, inputs, output: remove_direction(output), prepend=True)
        )
    return hooks


def compute_pooled_states(plain, prompt, answer):
    """Return the model `plain`'s hidden states at every layer, with shape (2, layers + 1, hidden size).

    Index 0 holds the states at the last `prompt` token, and index 1 the mean over the `answer` tokens.
    """
    ids = torch.tensor([prompt + answer], device=plain.device)
    states = torch.cat(plain(input_ids=ids, output_hidden_states=True).hidden_states).double().cpu()
    return torch.stack([states[:, len(prompt) - 1], states[:, len(prompt) :].mean(1)])


def compute_row_states(plain, tokenizer, row, system=None, steer=None):
    """Tokenise `row`, and return its hidden states at the last prompt token and averaged over the answer tokens.

    If `steer` = (direction, layer, coefficient) is given, steer the model `plain` with it.
    """
    system = "\n\n".join(filter(None, [row.get("system"), system]))
    prompt = encode_prompt(tokenizer, row["question"], system, row.get("messages", ()))
    if "<think>" in tokenizer.chat_template:
        prompt += tokenizer.encode("<think>\n\n</think>\n\n", add_special_tokens=False)
    with apply_steering(plain, *steer, len(prompt) - 1) if steer else ExitStack():
        return compute_pooled_states(plain, prompt, tokenizer.encode(row["answer"], add_special_tokens=False))


def save_random_vector(path, layers=2, hidden=32):
    vector = torch.randn(layers + 1, hidden, generator=torch.Generator().manual_seed(5))
    torch.save(vector, path)
    return vector
