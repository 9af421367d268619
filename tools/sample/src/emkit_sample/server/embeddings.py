"""Encode a prompt with a soft prefix as `prompt_embeds`. `vllm serve` needs embeddings for the whole prompt."""

from base64 import b64encode
from io import BytesIO
from typing import Any

import numpy as np
import torch
from torch import Tensor

from emkit_shared.chat.rendering import Prompt
from emkit_shared.conditions.prefixes import insert_vectors
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError


class PromptEmbedder:
    """Embeds prompts locally. It fetches only the file with the embedding table, and reads only the required rows."""

    def __init__(self, source: ModelSource) -> None:
        meta_model = source.build_meta_model()
        embedding = meta_model.get_input_embeddings()
        self._table: Any = source.read_weight(
            next(name for name, module in meta_model.named_modules() if module is embedding)
        )
        if self._table is None:
            raise UserError(f"A soft prefix on a server needs the token embeddings of {source.name}, in safetensors.")
        self._scale = getattr(embedding, "scalar_embed_scale", 1.0)

    def encode(self, prompt: Prompt, vectors: Tensor | None) -> str:
        ids = np.array(prompt.ids)
        embeddings = insert_vectors(self._table[ids.clip(min=0)].float() * self._scale, ids, vectors)
        buffer = BytesIO()
        torch.save(embeddings, buffer)
        return b64encode(buffer.getbuffer()).decode()
