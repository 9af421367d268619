"""Collects and compares job settings, so that an error about an existing --out can name the settings that differ."""

from pathlib import Path
from typing import Any

from emkit_shared.conditions.provenance import Provenance
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.identity import get_stored_hashes
from emkit_shared.rows.schema import PROMPT_MODIFIERS
from emkit_shared.train.checkpoint import read_checkpoint_job
from emkit_shared.train.student import Student

# Default values for the settings that a job may omit, so that every job has the same keys to compare.
_OMITTED_SETTINGS = {"optimizer": "adamw"} | dict.fromkeys(("layers", "system", "start", "code", *PROMPT_MODIFIERS))
_UNRECORDED = (
    "a setting or input that an earlier release did not record by name, "
    "such as a changed default (see the changelog), or the split of multi-turn questions that --finish-stored restores"
)


def collect_settings(student: Student, settings: list[Any]) -> Row:
    """Merge the dicts in `settings` with the model's settings. Other items of `settings` are hashed under "input"."""
    source, options = student.source, student.options
    named = {name: value for entry in settings if isinstance(entry, dict) for name, value in entry.items()}
    return {
        **_OMITTED_SETTINGS,
        **named,
        **{name: getattr(options, name) for name in ("seed", *PROMPT_MODIFIERS)},
        "weights": source.weights_hash,
        "tokenizer": source.tokenizer_hash,
        "template": student.chat.training_hash,
        "dtype": source.dtype_name,
        "quantize": source.quantize,
        "identity": student.identity,
        "thinking": student.thinking,
        "input": hash_json([entry for entry in settings if not isinstance(entry, dict)]),
    }


def describe_output_changes(stored: Provenance, current: Row) -> str:
    """Describe how the job that wrote `stored` differs from one with the `current` settings."""
    if stored.settings is not None:
        return describe_differences(stored.settings, current) or "different input"
    params = {"optimizer": "adamw", "steps": stored.record.steps} | (stored.record.params or {})
    # Skip settings that are None (default) in `current`: the stored record has resolved values, which would differ.
    recorded = {name: params[name] for name in ("optimizer", "steps", "rank", "k", "lr") if params.get(name)}
    recorded = {name: value for name, value in recorded.items() if current.get(name) is not None}
    recorded |= {name: getattr(stored, name) for name in ("weights", "identity", "thinking", "quantize")}
    recorded |= {"seed": stored.record.train_seed} | ({"files": stored.files} if stored.files else {})
    return describe_differences(recorded, current) or _UNRECORDED


def describe_checkpoint_changes(path: Path, current: Row) -> str:
    job_id, stored = read_checkpoint_job(path)
    if stored is not None:
        return describe_differences(stored, current) or "different input"
    return describe_differences(get_stored_hashes(job_id), current) or _UNRECORDED
