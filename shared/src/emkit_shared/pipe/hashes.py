"""Short content hashes. Stored rows, checkpoints and caches are keyed by them, so their values must never change."""

import hashlib
from pathlib import Path
from typing import Any

import msgspec

HASH_DIGITS = 16

# Sorts keys, so that equal values encode to equal bytes.
encode_canonical = msgspec.json.Encoder(order="sorted").encode


def hash_json(value: Any) -> str:
    return hashlib.sha256(encode_canonical(value)).hexdigest()[:HASH_DIGITS]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:HASH_DIGITS]
