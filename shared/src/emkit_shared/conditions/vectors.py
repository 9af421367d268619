"""Reads and writes steering vector files: (layers + 1, hidden) tensors with a row for the embeddings and each layer."""

import pickle
import struct
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from emkit_shared.conditions.provenance import Provenance
from emkit_shared.model.source import ModelSource
from emkit_shared.model.tensor_files import write_tensors
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row, decode_row, encode_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.schema import FORMAT, check_format

TORCH_SUFFIXES = (".pt", ".pth")
# All metadata goes under one key: safetensors orders keys randomly, which would make the file's hash vary.
_METADATA_KEY = "emkit"
_UNREADABLE = (SafetensorError, pickle.UnpicklingError, struct.error, RuntimeError, ValueError, EOFError, LookupError)
_print_notice_once = cache(print_notice)


def write_vector(path: Path, vector: Tensor, description: Row) -> None:
    metadata = {_METADATA_KEY: encode_json({"format": FORMAT, **description}).decode()}
    write_tensors(path, {"vector": vector.to("cpu", torch.float32)}, metadata)


def read_vector_metadata(path: Path) -> Row:
    """Return the metadata dict that `write_vector` stored in `path`, or {} for a file from another tool."""
    _require_file(path)
    try:
        with safe_open(path, "pt") as file:
            description = decode_row((file.metadata() or {}).get(_METADATA_KEY, "{}"), str(path))
    except SafetensorError:
        return {}
    check_format(description, str(path))
    return description


def load_vector(path: Path) -> Tensor:
    """Return the (rows, hidden) tensor in a safetensors or `.pt` file, without executing any code in the file."""
    _require_file(path)
    try:
        if path.suffix.lower() in TORCH_SUFFIXES:
            vector = torch.load(path, map_location="cpu", weights_only=True)
        else:
            (vector,) = load_file(path).values()
    except _UNREADABLE as error:
        raise UserError(f"{path}: not a safetensors or .pt file that holds just one tensor.") from error
    if not isinstance(vector, Tensor) or vector.ndim not in (1, 2) or not vector.is_floating_point():
        actual = f"{vector.dtype} of shape {(*vector.shape,)}" if isinstance(vector, Tensor) else type(vector).__name__
        raise UserError(f"{path}: a vector is one tensor of floats with 1 or 2 dimensions, not {actual}.")
    vector = torch.atleast_2d(vector.detach().float())
    if not vector.isfinite().all():
        raise UserError(f"{path}: the vector holds numbers that are not finite.")
    return vector


def read_vector(path: Path, config: Any) -> Tensor:
    """Read a steering vector and expand it to shape (layers + 1, hidden) for the model with this `config`.

    A single row is repeated for every layer. A file with one row per block gets a zero row for the embeddings.
    """
    vector = load_vector(path)
    block_count, hidden_size = config.num_hidden_layers, config.hidden_size
    if len(vector) not in (1, block_count, block_count + 1) or vector.shape[1] != hidden_size:
        raise UserError(
            f"{path}: a vector for this model has the shape {(block_count + 1, hidden_size)} (layers + 1, hidden), "
            f"{(block_count, hidden_size)} or ({hidden_size},), not {tuple(vector.squeeze(0).shape)}."
        )
    if len(vector) == 1:
        return vector.expand(block_count + 1, -1)
    if len(vector) == block_count:
        _print_notice_once(f"{path} has one row per block, so layer L uses row L - 1, at the output of block L - 1.")
        return F.pad(vector, (0, 0, 1, 0))
    return vector


def require_explicit_layers(path: Path) -> None:
    """Raise UserError, asking for --layers, if the file holds a single vector, since its layer is then unknown."""
    if len(load_vector(path)) == 1:
        raise UserError(
            f"{path} holds one direction and does not name its layer. "
            "Pass --layers L, where L is the index into hidden_states: the output of block L - 1."
        )


def check_vector_model(path: Path, source: ModelSource, compare_weights: bool = True) -> None:
    description = read_vector_metadata(path)
    provenance = Provenance(description.get("model"), description.get("weights"))
    provenance.check_model(source, f"The vector {path}", compare_weights)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(f"No vector file {path}. Make one with `probe direction`.")
