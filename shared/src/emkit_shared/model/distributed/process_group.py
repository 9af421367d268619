"""The torchrun process group. Only rank 0 reads input and writes files, so nodes need no shared filesystem."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, Self

import msgspec
import torch
import torch.distributed as dist

from emkit_shared.pipe.each import is_each_run
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import encode_json

# The timeout is long because other ranks wait while rank 0 reads stdin, possibly from a running `sample`.
_COLLECTIVE_TIMEOUT = timedelta(days=7)


class ProcessGroup(NamedTuple):
    rank: int = 0
    size: int = 1

    @classmethod
    @contextmanager
    def join(cls) -> Iterator[Self]:
        if not is_under_torchrun():
            yield cls()
            return
        if is_each_run():
            raise UserError("--each does not work under torchrun. Give each GPU some of the runs instead.")
        # NCCL initialises on the first GPU collective, so joining the group allocates no GPU memory.
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=_COLLECTIVE_TIMEOUT)
        group = cls.get_current()
        yield group
        if group.is_main:
            group.broadcast(None)
        dist.all_reduce(torch.zeros(1))  # Wait for all ranks. Unlike dist.barrier, this never uses a GPU.
        dist.destroy_process_group()

    @classmethod
    def get_current(cls) -> Self:
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def resolve_device(self, requested: str | None) -> str | None:
        if self.size == 1 or requested == "cpu" or not torch.cuda.is_available():
            return requested
        if requested not in (None, "cuda"):
            raise UserError(f"--device {requested}: under torchrun, each rank uses GPU LOCAL_RANK. Omit --device.")
        return f"cuda:{os.environ['LOCAL_RANK']}"

    def broadcast(self, message: Any) -> None:
        """Send the JSON-serialisable `message` from rank 0 to the other ranks' `receive`. None tells them to exit."""
        if self.size > 1:
            encoded = torch.frombuffer(bytearray(encode_json(message)), dtype=torch.uint8)
            dist.broadcast(torch.tensor([len(encoded)]), 0)
            dist.broadcast(encoded, 0)

    def receive(self) -> Any:
        length = torch.zeros(1, dtype=torch.int64)
        with translate_collective_errors():
            dist.broadcast(length, 0)
        encoded = torch.empty(int(length), dtype=torch.uint8)
        dist.broadcast(encoded, 0)
        return msgspec.json.decode(encoded.numpy().tobytes())


def is_under_torchrun() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched() and os.environ["WORLD_SIZE"] != "1"


@contextmanager
def translate_collective_errors() -> Iterator[None]:
    """Convert the RuntimeError that a collective raises when another rank has exited into a UserError."""
    try:
        yield
    except RuntimeError as error:
        raise UserError("Another rank has exited. See its error message.") from error
