"""Warm starts: jobs that initialise from a previously trained adapter or prefix."""

from dataclasses import replace

from emkit_shared.conditions.provenance import Provenance
from emkit_shared.train.options import JobOptions


def inherit_options(options: JobOptions, provenance: Provenance, owner: str) -> JobOptions:
    """Return `options` with unset values copied from `provenance`. `owner` names the initial weights in errors."""
    return replace(
        options,
        # Inherit "auto" as None: it is the default, and must not count as an explicit --identity.
        identity=options.identity or (None if provenance.identity == "auto" else provenance.identity),
        thinking=provenance.thinking if options.thinking is None else options.thinking,
        template=options.template or provenance.get_template(owner),
        quantize=options.quantize or provenance.quantize,
    )


def get_warm_start_key(provenance: Provenance, weights_hash: str, seed: int) -> str:
    """Return the value that identifies the initial weights in a job's settings: normally `weights_hash`.

    If the weights were trained with the same `seed`, return their cell instead, so that replicates share a cell.
    """
    record = provenance.record
    return record.cell if record.cell and record.train_seed == seed else weights_hash
