"""Hashes model weights, either fully or from a few rows per tensor. Neither hash depends on file names or sharding."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from xxhash import xxh3_128_hexdigest

from emkit_shared.pipe.files.hash_cache import get_cached_hash
from emkit_shared.pipe.hashes import HASH_DIGITS, hash_json

CACHED_FROM_BYTES = 2**28


def hash_sampled_rows(files: Sequence[Path]) -> str:
    """Hash the first, middle and last row of every tensor. This distinguishes fine-tunes but can miss small edits."""
    samples = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensor = file.get_slice(name)
                row_count = next(iter(tensor.get_shape()), 0)
                parts = [tensor[row : row + 1] for row in (0, row_count // 2, row_count - 1)] if row_count else []
                samples[name] = b"".join(part.float().numpy().tobytes() for part in parts)
    return hashlib.sha256(b"".join(samples[name] for name in sorted(samples))).hexdigest()[:HASH_DIGITS]


def hash_all_tensors(files: Sequence[Path]) -> str:
    """Return a hash of every byte of every tensor in `files`. The hash is cached until a file changes."""

    def compute_hash() -> str:
        hashes: dict[str, str] = {}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for path in files:
                with safe_open(path, "pt") as file:
                    hashes |= zip(file.keys(), pool.map(partial(_hash_tensor, file), file.keys()), strict=True)
        return hash_json(hashes)

    return get_cached_hash(files, "weights", compute_hash, CACHED_FROM_BYTES)


def _hash_tensor(file: Any, name: str) -> str:
    return xxh3_128_hexdigest(file.get_tensor(name).flatten().view(torch.uint8).numpy())
