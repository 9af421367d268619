"""Selecting and configuring the torch device that a model runs on."""

import torch

from emkit_shared.pipe.errors import UserError, get_first_line


def choose_device(requested: str | None) -> torch.device:
    """Return the torch device for --device `requested`, without creating a CUDA context (vLLM may need the GPU)."""
    try:
        device = torch.device(requested or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError as error:
        raise UserError(f"--device {requested}: use a name such as cpu, cuda or cuda:1.") from error
    if device.type == "cpu":
        return device
    # Reject other accelerators: emkit needs float64, and uses non-blocking copies that are safe only on CUDA.
    if device.type != "cuda":
        raise UserError(f"--device {requested}: emkit runs only on cpu and cuda. Use --device cpu.")
    check_driver()
    if (device.index or 0) >= torch.cuda.device_count():
        raise UserError(f"--device {device}: only {torch.cuda.device_count()} GPUs are visible.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def activate_device(device: torch.device) -> None:
    """Make `device` the current CUDA device, and disable cuDNN attention and TF32. Do nothing for the CPU."""
    if device.type != "cuda":
        return
    # Triton kernels and CUDA graphs run on the current device, regardless of their tensors' device.
    torch.cuda.set_device(device)
    # Disable cuDNN attention: it builds a plan for each new input shape, and nearly every batch has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Disable TF32, which rounds float32 to a 10-bit mantissa. It is on by default for convolutions and some matmuls.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False


def check_driver() -> None:
    """Raise UserError if a GPU is visible but torch cannot initialise it, for example because the driver is too old."""
    if torch.cuda.is_available() or not torch.cuda.device_count():
        return
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"torch cannot use this machine's GPU: {get_first_line(error).rstrip('.')}. "
            "Install a torch that is built for its driver, or pass --device cpu."
        ) from error
