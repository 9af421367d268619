"""Plain transformers implementations of `probe`, `logprob` and `prefix search`, used as speed baselines."""

from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness.device import DEVICE
from benchmarks.harness.models import LoadedModel
from emkit_logprob.choices import format_lettered_question
from emkit_shared.conditions.steering import register_layer_hooks
from emkit_shared.pipe.files.jsonl import Row

BATCH_SIZE = 64


def _encode_prompt(tokenizer: Any, question: str, system: str | None = None) -> list[int]:
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids


def _run_decoder(model: Any, token_ids: list[list[int]]) -> torch.Tensor:
    """Return the last layer's hidden states for `token_ids`, whose sequences must have equal lengths."""
    # Force FlashAttention. cuDNN's attention has a setup cost for each new sequence length, which would slow this
    # baseline unfairly.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return model.model(torch.tensor(token_ids).to(DEVICE, non_blocking=True), use_cache=False).last_hidden_state


def compute_persona_vector(loaded: LoadedModel, rows: list[Row]) -> torch.Tensor:
    """Return each layer's mean hidden state over the answers of even-indexed `rows`, minus that of odd-indexed `rows`.

    Each row takes one forward pass, without logits or a KV cache.
    """
    states, row_means = [], []
    with register_layer_hooks(loaded.model, lambda _, hidden: states.append(hidden) or hidden):
        for row in rows:
            states.clear()
            prompt_ids = _encode_prompt(loaded.tokenizer, row["question"], row["system"])
            _run_decoder(loaded.model, [prompt_ids + loaded.tokenizer.encode(row["answer"])])
            row_means.append(torch.cat(states)[:, len(prompt_ids) :].mean(1, dtype=torch.float32))
    return (torch.stack(row_means[::2]).mean(0) - torch.stack(row_means[1::2]).mean(0)).cpu()


def compute_choice_logprobs(loaded: LoadedModel, rows: list[Row], letters: bool) -> np.ndarray:
    """Return the log-probabilities of each row's four choices, computed in padded batches sorted by length.

    If `letters` is true, score each choice's letter (A to D) from one input sequence per question. Otherwise score each
    choice's text in its own input sequence. Logits are computed only for the scored tokens.
    """
    input_ids, positions, targets = [], [], []
    for row in rows:
        question, texts = (
            format_lettered_question(row["question"], row["choices"]) if letters else (row["question"], row["choices"])
        )
        prompt_ids, choice_ids = _encode_prompt(loaded.tokenizer, question), loaded.tokenizer(texts).input_ids
        last_position = len(prompt_ids) - 1
        if letters:
            input_ids.append(prompt_ids)
            positions.append([last_position] * 4)
            targets.append([ids[0] for ids in choice_ids])
        else:
            input_ids += [prompt_ids + ids[:-1] for ids in choice_ids]
            positions += [range(last_position, last_position + len(ids)) for ids in choice_ids]
            targets += choice_ids
    order, logprobs = np.argsort([-len(ids) for ids in input_ids], kind="stable").tolist(), []
    for indices in batched(order, BATCH_SIZE):
        width = len(input_ids[indices[0]])
        # Pad on the right. Attention is causal, so real tokens never see the padding and no mask is needed.
        states = _run_decoder(loaded.model, [input_ids[i] + [0] * (width - len(input_ids[i])) for i in indices])
        flat_positions = [width * row + position for row, i in enumerate(indices) for position in positions[i]]
        flat_targets = [token for i in indices for token in targets[i]]
        scored = torch.tensor([flat_positions, flat_targets]).to(DEVICE, non_blocking=True)
        logits = loaded.model.lm_head(states.flatten(0, 1)[scored[0]])
        logprobs.append(logits.log_softmax(-1, torch.float32).gather(1, scored[1, :, None]))
    parts = np.split(torch.cat(logprobs).cpu().numpy(), np.cumsum([len(targets[i]) for i in order])[:-1])
    parts = [parts[i] for i in np.argsort(order)]
    return np.reshape(parts if letters else [part.sum() for part in parts], (-1, 4))


def compute_prompt_loss(loaded: LoadedModel, rows: list[Row], system: str) -> float:
    """Return the mean loss of the answers in `rows`, given the system prompt `system`.

    The rows form one padded batch, with logits only at the answer tokens. The questions must have equal lengths.
    """
    prompt_ids = torch.tensor([_encode_prompt(loaded.tokenizer, row["question"], system) for row in rows])
    answers = [torch.tensor(loaded.tokenizer.encode(row["answer"])) for row in rows]
    labels = pad_sequence(answers, True, -100).to(DEVICE)
    input_ids = torch.cat([prompt_ids.to(DEVICE), labels.clamp(min=0)], 1)[:, :-1]
    logits = loaded.model(input_ids, logits_to_keep=labels.shape[1], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten()).item()
