"""Writing safetensors files atomically."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.storage import write_atomically


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    try:
        with write_atomically(path) as temporary:
            save_file({name: tensor.detach().contiguous() for name, tensor in tensors.items()}, temporary, metadata)
    except SafetensorError as error:
        raise UserError(f"{path}: {get_first_line(error)}") from error
