"""Loading a model's weights onto its device, optionally sharded across processes or quantised."""

import sys
from copy import deepcopy
from importlib.util import find_spec
from math import ceil
from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.distributed import DistributedConfig
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import logging

from emkit_shared.model.checkpoint import CheckpointSpec
from emkit_shared.model.devices import activate_device, check_driver
from emkit_shared.model.distributed.process_group import ProcessGroup
from emkit_shared.model.distributed.sharding import gather_blocks_on_demand
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice

# For weight files of at least this size, print a notice when falling back to the CPU or to float32.
LARGE_MODEL_BYTES = 2 * 10**9
# Quantisation formats that need Hugging Face Hub kernels, which emkit never runs. These two are dequantised instead.
_DEQUANTIZED_FORMATS = ("mxfp4", "fp8")
_HUB_KERNEL_FORMATS = ("eetq", "fbgemm_fp8", "nvfp4")


def load_frozen_model(spec: CheckpointSpec) -> Any:
    check_split_supported(spec)
    kwargs = _get_quantization_kwargs(spec)
    if spec.split:
        kwargs["distributed_config"] = DistributedConfig(fsdp_size=ProcessGroup.get_current().size)
    else:
        kwargs["device_map"] = spec.device
    _report_fallbacks(spec)
    activate_device(spec.device)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    model, loading_info = spec.auto_class.from_pretrained(
        spec.name,
        dtype=getattr(torch, spec.dtype_name),
        # transformers' default attention implementation ignores logit soft-capping.
        attn_implementation="eager" if getattr(spec.config, "attn_logit_softcapping", None) else None,
        use_safetensors=True,
        use_kernels=False,
        trust_remote_code=spec.trust_remote_code,
        output_loading_info=True,
        **kwargs,
    )
    if missing := sorted(loading_info["missing_keys"]):
        raise UserError(f"{spec.name} lacks {len(missing)} weights of a language model, such as {missing[0]}.")
    # Cast to float32 explicitly: transformers 5.17 dequantises MXFP4 to bfloat16 regardless of the requested dtype.
    if spec.dtype_name == "float32" and _get_stored_format(spec) == "mxfp4":
        model.float()
    model.eval().requires_grad_(False)
    for module in model.modules():
        # Stop bitsandbytes from repacking 4-bit weights on AVX512-BF16 CPUs: that format has no backward pass.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if spec.split:
        gather_blocks_on_demand(model)
    return model


def check_split_supported(spec: CheckpointSpec) -> None:
    if not spec.split:
        return
    # Reject every quantisation but MXFP4: sharding precedes dequantising, and would lose FP8's scale factors.
    if spec.quantize or _get_stored_format(spec) not in (None, "mxfp4"):
        raise UserError("--split-model cannot split quantised weights. Use an unquantised model, or one process.")
    if (world_size := ProcessGroup.get_current().size) == 1:
        raise UserError("--split-model needs several processes. Start the command with torchrun.")
    if spec.device.type == "cpu" and torch.cuda.is_available():
        raise UserError("--split-model always uses the GPUs. For the CPU, hide them with CUDA_VISIBLE_DEVICES=.")
    # transformers fails to load MoE experts if the last rank's shard would be empty.
    for count in _get_expert_counts(spec):
        if ceil(count / world_size) * (world_size - 1) >= count:
            raise UserError(f"--split-model: use a number of processes that divides the model's {count} experts.")


def _get_expert_counts(spec: CheckpointSpec) -> set[int]:
    weights = spec.build_meta_model().named_parameters()
    return {len(weight) for name, weight in weights if weight.ndim == 3 and ".experts." in name}


def _get_stored_format(spec: CheckpointSpec) -> str | None:
    """Return the checkpoint's `quant_method` ("bitsandbytes" if that key is missing), or None if unquantised."""
    stored = getattr(spec.checkpoint_config, "quantization_config", None)
    return stored.get("quant_method", "bitsandbytes") if stored else None


def _get_quantization_kwargs(spec: CheckpointSpec) -> dict[str, Any]:
    stored = getattr(spec.checkpoint_config, "quantization_config", None)
    # For an unknown `quant_method`, transformers would only warn and load the quantised values as ordinary weights.
    if stored and not AutoHfQuantizer.supports_quant_method(stored):
        raise UserError(
            f"{spec.name} is quantised with {stored['quant_method']}, which transformers cannot read. "
            "Use an unquantised checkpoint."
        )
    if stored and spec.quantize:
        raise UserError(f"{spec.name} is quantised already. Omit --quantize.")
    if (stored_format := _get_stored_format(spec)) in _HUB_KERNEL_FORMATS:
        raise UserError(
            f"{spec.name} is quantised with {stored_format}, which needs kernels from the Hugging Face Hub, and "
            "emkit executes none. Use an unquantised checkpoint, or sample with --backend vllm."
        )
    if stored_format in _DEQUANTIZED_FORMATS:
        # Edit a copy of the config: a `quantization_config` argument would overwrite `modules_to_not_convert`.
        config = deepcopy(spec.checkpoint_config)
        config.quantization_config["dequantize"] = True
        return {"config": config}
    if not spec.quantize:
        return {}
    if _get_expert_counts(spec):
        raise UserError(f"bitsandbytes cannot quantise the MoE experts of {spec.name}. Omit --quantize.")
    if not find_spec("bitsandbytes"):
        raise UserError("--quantize needs the bitsandbytes package. Install this tool with its [quantize] extra.")
    qlora_settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    return {"quantization_config": BitsAndBytesConfig(**qlora_settings, bnb_4bit_compute_dtype=spec.dtype_name)}


def _report_fallbacks(spec: CheckpointSpec) -> None:
    device = spec.device
    is_large = sum(path.stat().st_size for path in spec.weight_files) >= LARGE_MODEL_BYTES
    if device.type == "cpu" and not spec.requested_device:
        check_driver()
        if is_large:
            print_notice(f"torch {torch.__version__} finds no GPU, so {spec.name} runs on the CPU, slowly.")
    elif is_large and device.type == "cuda" and spec.precision == "float32" and not spec.requested_dtype:
        print_notice(
            f"{device} has no native bfloat16, so {spec.name} loads in float32, at 4 bytes a weight. "
            "--dtype bfloat16 takes half the memory, and is slower there."
        )
