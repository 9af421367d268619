"""The sampling, training and judging settings of rows, which must agree for the rows to be pooled or compared."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.formats.score_columns import GROUP_COLUMNS
from emkit_shared.rows.schema import BOOKKEEPING_FIELDS, IDENTITIES, JUDGE_SETTINGS, TRAINED_FIELDS, TREATMENT_FIELDS
from emkit_stats.inference.types import Integers
from emkit_stats.table.formatting import format_value
from emkit_stats.table.store import Table, split_rows

# Maps a setting's dotted name, such as `run.temperature`, to its distinct values in a set of rows.
Settings = dict[str, list[Any]]

# The settings that identify one training run, and so differ between replicates.
TRAINED_SETTINGS = (*(f"run.{name}" for name in TRAINED_FIELDS), "run", "run_id", "run_name", "replicate", "adapter")
MAX_DESCRIBED_VALUES = 4
# The settings that define a treatment, and so are expected to differ between conditions.
TREATMENT_SETTINGS = (*(f"run.{name}" for name in TREATMENT_FIELDS), *GROUP_COLUMNS, "cell", "named_after")


def get_run_settings(origin: Row) -> Row:
    # Fill in None for absent TREATMENT_FIELDS, so that an absent field equals a null one.
    recorded = origin["run"] and dict.fromkeys(TREATMENT_FIELDS) | origin["run"]
    run = {f"run.{name}": value for name, value in recorded.items() if name not in BOOKKEEPING_FIELDS}
    metadata = {name: origin[name] for name in ("cell", "named_after")} | origin["columns"]
    metadata |= {f"params.{name}": value for name, value in origin["params"].items() if name != "train_seed"}
    return run | {name: value for name, value in metadata.items() if value is not None}


def get_judge_settings(verdict: Row | None) -> Row:
    return {name: verdict[name] for name in JUDGE_SETTINGS if verdict and name in verdict}


def collect_settings(table: Table, rows: Integers) -> Settings:
    recorded = [get_run_settings(origin) for origin in table.origins.list_distinct(rows)]
    for judge, verdicts in table.verdicts.items():
        for verdict in verdicts.list_distinct(rows):
            recorded.append({f"verdicts.{judge}.{name}": value for name, value in get_judge_settings(verdict).items()})
    settings = merge_settings({name: [value] for name, value in record.items()} for record in recorded)
    if len(settings.get("run.identity", ())) > 1:
        settings["run.identity"] = _collect_identities(table, rows)
    return settings


def _collect_identities(table: Table, rows: Integers) -> list[Any]:
    """Return the distinct `run.identity` values of `rows`, ignoring `off` in rows that have their own system prompt."""
    identity, systems = table.get_column("run.identity"), table.get_column("system")
    has_system = np.array([system is not None for system in systems.values])[systems.codes[rows]]
    is_off = np.array([value == "off" for value in identity.values])[identity.codes[rows]]
    jobs, job_settings = table.get_column("run.job"), []
    for job_rows in split_rows(rows[~(has_system & is_off)], jobs):
        values = identity.list_distinct(job_rows)
        job_settings.append({"identity": ["on"] if "on" in values and jobs.get(job_rows[0]) is not None else values})
    return merge_settings(job_settings)["identity"]


def infer_identity_options(settings: Settings, has_row_system: bool) -> set[str]:
    """Return the `--identity` values (`on`, `off`, `auto`) that are consistent with the recorded `run.identity`.

    `auto` is recorded as `off` if the run has a prefix or a system prompt, or if `has_row_system` (the rows have their
    own system prompt). Otherwise it is recorded as `on`.
    """
    recorded = settings.get("run.identity", [])
    if recorded not in (["on"], ["off"]):
        return set(IDENTITIES)
    system_inputs = (value for name in ("run.prefix", "run.system") for value in settings.get(name, ()))
    is_replaced = has_row_system or any(value is not None for value in system_inputs)
    return {*recorded, *(["auto"] if is_replaced == (recorded == ["off"]) else [])}


def merge_settings(all_settings: Iterable[Settings]) -> Settings:
    merged: Settings = {}
    for settings in all_settings:
        for name, values in settings.items():
            merged_values = merged.setdefault(name, [])
            merged_values.extend(value for value in values if value not in merged_values)
    return merged


def find_conflicts(settings: Settings, ignored: Iterable[str] = ()) -> Settings:
    if any(settings.get("run.files", ())):
        # Compare models by their content hashes, not by revision: even a README edit creates a new revision.
        ignored = [*ignored, "run.revision"]
    return {name: values for name, values in settings.items() if len(values) > 1 and name not in ignored}


def describe_settings(settings: Settings) -> list[str]:
    return [f"{name} ({_describe_values(values)})" for name, values in settings.items()]


def _describe_values(values: list[Any]) -> str:
    return " vs ".join(map(format_value, values)) if len(values) <= MAX_DESCRIBED_VALUES else f"{len(values)} values"
