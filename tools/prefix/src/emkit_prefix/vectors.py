"""Uses the model's token embeddings to initialise a soft prefix and to scale its learning rate."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from emkit_prefix.options import RANDOM_INIT
from emkit_shared.chat.rendering import Chat
from emkit_shared.pipe.errors import UserError

_SAMPLED_ROWS = 4096


def get_initial_ids(chat: Chat, init: str, k: int, seed: int) -> list[int]:
    """Return `k` token ids: random for "random", else `init` tokenised, then truncated or padded with its last id."""
    if init == RANDOM_INIT:
        regular_ids = np.setdiff1d(np.arange(len(chat.tokenizer)), list(chat.tokenizer.added_tokens_decoder))
        return np.random.default_rng(seed).choice(regular_ids, k).tolist()
    if not (ids := chat.encode_text(init)):
        raise UserError(f"--init needs some text, or {RANDOM_INIT}.")
    return (ids + ids[-1:] * k)[:k]


def embed_tokens(model: Any, ids: list[int]) -> Tensor:
    return model.get_input_embeddings()(torch.tensor(ids, device=model.device)).detach().float()


def compute_embedding_rms(model: Any) -> float:
    """Return the median root mean square of a sample of token embeddings, including any scaling by the model."""
    vocabulary_size = model.get_input_embeddings().weight.shape[0]
    rows = embed_tokens(model, list(range(0, vocabulary_size, max(vocabulary_size // _SAMPLED_ROWS, 1))))
    return rows.square().mean(1).sqrt().median().item()
