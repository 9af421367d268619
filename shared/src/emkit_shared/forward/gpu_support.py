"""Checks whether a model can use the Triton kernels, compiled layers and CUDA graphs on its GPU."""

import os
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from shutil import which
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper

from emkit_shared.model.distributed.sharding import estimate_all_gather_bytes
from emkit_shared.pipe.terminal import print_notice

# The Triton kernels' limit on head_dim * dtype size. Larger heads overflow the 99 KB shared memory of many GPUs.
_MAX_HEAD_BYTES = 1024
_print_notice_once = cache(print_notice)


def can_run_triton(model: Any, attention: bool = True) -> bool:
    """Return whether Triton kernels can run on `model`'s GPU. If a requirement is missing, print a notice once.

    If `attention` is True, also check the attention head size. That check needs a model that `Decoder` supports.
    """
    if model.device.type != "cuda":
        return False
    if requirement := _find_missing_requirement(model, attention):
        _print_notice_once(f"The fast GPU kernels need {requirement}. This job runs without them, more slowly.")
    return not requirement


def can_capture_layers(model: Any) -> bool:
    """Return whether the layers, with the current adapter, can be compiled and captured in a CUDA graph."""
    if feature := _find_uncapturable_feature(model):
        _print_notice_once(f"Layers are not compiled or recorded in CUDA graphs for {feature}. The job will be slower.")
    return not feature


def can_capture_training(model: Any) -> bool:
    """Return whether training can use CUDA graphs. It cannot if the model is sharded or quantised."""
    is_plain = not estimate_all_gather_bytes() and not getattr(model, "hf_quantizer", None)
    return model.device.type == "cuda" and is_plain and can_capture_layers(model)


def has_grouped_kernel(model: Any) -> bool:
    """Return whether the GPU and dtype support grouped matmul, which runs all MoE experts without synchronising."""
    on_gpu = model.device.type == "cuda"
    return on_gpu and model.dtype == torch.bfloat16 and torch.cuda.get_device_capability(model.device)[0] in (9, 10)


def _find_uncapturable_feature(model: Any) -> str | None:
    quantizer, classes = getattr(model, "hf_quantizer", None), {type(module) for module in model.modules()}
    if quantizer and not getattr(quantizer.quantization_config, "load_in_4bit", False):
        return "this format of quantised weights"
    if any(cls.__name__.endswith("Experts") for cls in classes) and not has_grouped_kernel(model):
        return "a mixture of experts, except in bfloat16 on a Hopper or Blackwell datacentre GPU"
    # peft's ParamWrapper cannot be compiled, because it changes a module's class on every forward pass.
    return "an adapter on a mixture's router" if ParamWrapper in classes else None


def _find_missing_requirement(model: Any, attention: bool) -> str | None:
    if torch.cuda.get_device_capability(model.device) < (8, 0):
        return "an Ampere GPU or a later one"
    head_dim = max(layer.self_attn.head_dim for layer in model.get_decoder().layers) if attention else 0
    if head_dim * model.dtype.itemsize > _MAX_HEAD_BYTES:
        return f"--dtype bfloat16 for attention heads of {head_dim}"
    if not find_spec("triton"):
        return "the package triton"
    # Triton needs a C compiler and Python's headers, because it builds a Python extension on first use.
    if not (os.environ.get("CC") or which("gcc") or which("clang")):
        return "a C compiler (gcc, clang, or one named in CC)"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Python's C headers (python3-dev)"
    return None
