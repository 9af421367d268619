"""Checkpoints: the state needed to resume a job, stored in one safetensors file."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from emkit_shared.model.tensor_files import write_tensors
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.jsonl import Row, encode_json
from emkit_shared.rows.schema import FORMAT, check_format


class Checkpoint(NamedTuple):
    progress: Row
    tensors: dict[str, Tensor]

    def write(self, path: Path, job_id: str, settings: Row) -> None:
        # Store the JSON as a tensor, because a long history would exceed the size limit of the safetensors header.
        progress = torch.frombuffer(bytearray(encode_json(self.progress)), dtype=torch.uint8)
        metadata = {"format": str(FORMAT), "job": job_id, "settings": encode_json(settings).decode()}
        write_tensors(path, self.tensors | {"progress": progress}, metadata)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        tensors = load_file(path)
        return cls(msgspec.json.decode(tensors.pop("progress").numpy().tobytes()), tensors)


def read_checkpoint_job(path: Path) -> tuple[str, Row | None]:
    """Return the id and the settings (None if not stored) of the job that wrote the checkpoint at `path`."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path}: damaged checkpoint ({get_first_line(error)}). Delete it to start again.") from error
    check_format(metadata, str(path))
    return metadata.get("job", ""), msgspec.json.decode(metadata.get("settings", "null"))
