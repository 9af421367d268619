"""Reading and applying a prefix, which is either soft (a sequence of input embeddings) or hard (text)."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from emkit_shared.conditions.provenance import PROVENANCE_FILE, Provenance
from emkit_shared.model.tensor_files import write_tensors
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.hashes import hash_file, hash_json

VECTORS_FILE = "prefix.safetensors"


@dataclass(frozen=True)
class Prefix:
    directory: Path
    provenance: Provenance
    # The soft prefix's embeddings, as a (length, hidden) float32 tensor. None for a hard prefix.
    vectors: Tensor | None
    hash: str

    @property
    def name(self) -> str:
        return str(self.directory)

    @property
    def text(self) -> str | None:
        return self.provenance.record.text

    @classmethod
    def read(cls, directory: Path) -> Self:
        if not (directory / PROVENANCE_FILE).is_file():
            raise UserError(f"{directory} is not a finished prefix. Pass the --out of a completed `prefix` command.")
        provenance = Provenance.read(directory)
        if provenance.record.text is not None:
            return cls(directory, provenance, None, hash_json(provenance.record.text))
        path = directory / VECTORS_FILE
        if not path.is_file():
            raise UserError(f"{directory} holds no {VECTORS_FILE}. For an adapter, use --adapter.")
        try:
            vectors = load_file(path)["prefix"]
        except (SafetensorError, KeyError) as error:
            raise UserError(f"{path}: not a prefix ({get_first_line(error)}).") from error
        if vectors.ndim != 2 or not len(vectors) or not vectors.isfinite().all():
            raise UserError(f"{path}: a prefix must be a non-empty (length, hidden) matrix of finite numbers.")
        weights_hash = hash_file(path)
        return cls(directory, provenance.drop_stale_record(weights_hash), vectors.float(), weights_hash)

    def check_hidden_size(self, hidden_size: int, model: str) -> None:
        if self.vectors is not None and self.vectors.shape[1] != hidden_size:
            raise UserError(
                f"The prefix {self.directory} was made for {self.provenance.model}: its vectors have "
                f"{self.vectors.shape[1]} dimensions, and those of {model} have {hidden_size}."
            )


def write_prefix_vectors(directory: Path, vectors: Tensor) -> str:
    """Write a soft prefix's `vectors` and return the file's hash. Call `Provenance.write` afterwards."""
    write_tensors(directory / VECTORS_FILE, {"prefix": vectors.to("cpu", torch.float32)})
    return hash_file(directory / VECTORS_FILE)


def replace_soft_ids_with_pad(ids: NDArray[np.int64], config: Any) -> NDArray[np.int64]:
    """Return `ids` with the negative placeholder ids of a soft prefix replaced by the pad token id."""
    return np.where(ids < 0, max(getattr(config.get_text_config(), "pad_token_id", None) or 0, 0), ids)


def insert_vectors(embeddings: Tensor, ids: NDArray[np.int64], vectors: Tensor | None) -> Tensor:
    """Return `embeddings` with the soft prefix `vectors` substituted at the positions where `ids` is negative."""
    positions = np.flatnonzero(ids < 0)
    if not len(positions):
        return embeddings
    assert vectors is not None
    indices = torch.from_numpy(np.stack([positions, -1 - ids.ravel()[positions]]))
    indices = indices.to(embeddings.device, non_blocking=True)  # Non-blocking, so as not to wait for queued GPU work.
    rows = vectors.to(embeddings.device).index_select(0, indices[1]).to(embeddings.dtype)
    return embeddings.flatten(0, -2).index_copy(0, indices[0], rows).view_as(embeddings)
