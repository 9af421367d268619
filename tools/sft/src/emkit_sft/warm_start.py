"""`sft --adapter`: continues training an adapter, and inherits its LoRA shape and prompt settings."""

from dataclasses import replace
from pathlib import Path

from emkit_sft.settings import Settings
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.pipe.errors import UserError
from emkit_shared.train.options import JobOptions
from emkit_shared.train.warm_start import inherit_options


def resolve_warm_start(
    name: str | None, options: JobOptions, settings: Settings
) -> tuple[JobOptions, Settings, Adapter | None]:
    if name is None:
        return options, settings, None
    initial = Adapter.read(name)
    # Reject an adapter anywhere inside --out, because --overwrite also removes the snapshot subdirectories.
    if options.out and Path(name).resolve().is_relative_to(options.out.resolve()):
        raise UserError(f"--out {options.out} contains --adapter {name}, which it would replace. Choose another --out.")
    # If the adapter's config omits the rank or alpha, use peft's default of 8.
    rank, alpha = initial.config.get("r", 8), initial.config.get("lora_alpha", 8)
    settings = replace(settings, rank=rank, alpha=alpha, rslora=bool(initial.config.get("use_rslora")))
    return inherit_options(options, initial.provenance, name), settings, initial
