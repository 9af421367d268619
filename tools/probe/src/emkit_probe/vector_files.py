"""The `probe random` command, and the --out file checks used by both `probe random` and `probe direction`."""

from pathlib import Path

import numpy as np
import torch

from emkit_shared.conditions.vectors import TORCH_SUFFIXES, load_vector, read_vector_metadata, write_vector
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import check_not_input
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_file, hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.identity import get_stored_hashes, is_same_job_id


def save_random_direction(reference: Path, seed: int, out: Path, overwrite: bool) -> Row:
    """Save a random vector to `out`, with the same per-layer norms as `reference`. Return the file's metadata."""
    check_safetensors_suffix(out)
    vector = load_vector(reference).double()
    check_not_input(out, [reference])
    model = read_vector_metadata(reference).get("model")
    metadata = {"model": model, "random": {"like": hash_file(reference), "seed": seed}}
    metadata["job"] = hash_json(metadata)
    if not is_already_complete(out, metadata, overwrite):
        norms = vector.norm(dim=-1)
        noise = torch.from_numpy(np.random.default_rng(seed).standard_normal(vector.shape))
        write_vector(out, noise * (norms / noise.norm(dim=-1))[:, None], metadata | {"norms": norms.tolist()})
    return read_vector_record(out)


def check_safetensors_suffix(out: Path) -> None:
    if out.suffix.lower() in TORCH_SUFFIXES:
        raise UserError(f"{out}: the vector is saved as safetensors. Name it {out.with_suffix('.safetensors')}.")


def is_already_complete(out: Path, metadata: Row, overwrite: bool) -> bool:
    """Return whether the vector file `out` was already written by the job in `metadata`. If so, update its mtime.

    Raise UserError if `out` has other content. With `overwrite`, always return False.
    """
    if overwrite or not out.exists():
        return False
    stored, remedy = read_vector_metadata(out), "Choose another --out, or pass --overwrite."
    if "job" not in stored:
        raise UserError(f"{out} was not written by `probe direction` or `probe random`. {remedy}")
    if not is_same_job_id(stored["job"], metadata["job"]):
        old, new = (fields | get_stored_hashes(fields["job"]) | {"job": None} for fields in (stored, metadata))
        differences = describe_differences(old, new) or "different input, or another --identity"
        raise UserError(f"{out} was made with other settings or input: {differences}. {remedy}")
    print_notice(f"{out} is already complete.")
    out.touch()
    return True


def read_vector_record(path: Path) -> Row:
    return {"vector": str(path), "hash": hash_file(path), **read_vector_metadata(path)}
