"""Seeds and validation that the vllm and server backends share."""

import re

from safetensors import safe_open

from emkit_sample.backend import Request
from emkit_sample.job import SamplingJob
from emkit_sample.settings import check_temperature
from emkit_shared.conditions.adapters import WEIGHTS_FILE, Adapter
from emkit_shared.pipe.errors import UserError

_USE_TORCH = "Use --backend torch."
_UNSUPPORTED_FIELDS = ("use_dora", "lora_bias", "modules_to_save", "use_qalora", "use_bdlora", "target_parameters")
_PLAIN_LORA_WEIGHT = re.compile(r".*\.\d+\..*\.lora_[AB]\.weight")


def derive_row_seeds(request: Request) -> list[int]:
    """Return each answer's seed in `request.keys`, reduced to 53 bits so that every JSON parser reads it exactly."""
    return (request.keys >> 11).tolist()


def list_adapters(job: SamplingJob) -> list[Adapter]:
    adapters = [condition.adapter for condition in job.conditions if condition.adapter]
    return list({adapter.hash: adapter for adapter in adapters}.values())


def check_job(job: SamplingJob) -> None:
    """Raise UserError if `job` needs a feature that only --backend torch supports."""
    check_temperature(job.sampling)
    error_prefix = f"--backend {job.sampling.backend} cannot"
    for condition in job.conditions:
        if condition.steering:
            raise UserError(f"{error_prefix} steer or ablate, which {condition.name} requires. {_USE_TORCH}")
        if condition.vectors is not None and job.source.has_per_layer_embeddings:
            raise UserError(
                f"{error_prefix} use the prefix of {condition.name} with per-layer embeddings. {_USE_TORCH}"
            )
    for adapter in list_adapters(job):
        with safe_open(adapter.directory / WEIGHTS_FILE, "pt") as file:
            extras = [field for field in _UNSUPPORTED_FIELDS if adapter.config.get(field)]
            extras += [key for key in file.keys() if not _PLAIN_LORA_WEIGHT.fullmatch(key)]  # noqa: SIM118
        if extras:
            raise UserError(f"{error_prefix} apply {adapter.name}: it is not plain LoRA ({extras[0]}). {_USE_TORCH}")


def check_adapter_effect(adapter: Adapter, output: object, base_output: object) -> None:
    """Raise UserError if `output` equals `base_output` though `adapter` is nonzero, as when vLLM skips its weights."""
    if output != base_output:
        return
    with safe_open(adapter.directory / WEIGHTS_FILE, "pt") as file:
        if any(file.get_tensor(key).any() for key in file.keys() if ".lora_B." in key):  # noqa: SIM118
            raise UserError(f"The backend ignores {adapter.name}, giving exactly the base model's output. {_USE_TORCH}")
