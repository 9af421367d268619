"""The report's provenance section: the sampling and judging settings that each condition's rows record."""

import re
from collections.abc import Sequence
from importlib.metadata import version

from emkit_shared.rows.schema import TRAINED_FIELDS, get_rubric_path
from emkit_stats.groups.group import Group
from emkit_stats.groups.replicates import Replicate
from emkit_stats.table.formatting import format_value
from emkit_stats.table.settings import Settings, merge_settings
from emkit_stats.table.store import Table
from emkit_stats.text.view import View


def build_provenance_views(groups: Sequence[Group], spec_hash: str | None) -> list[View]:
    """Return a table of the settings by condition, and a table of the settings that are specific to each replicate."""
    table = groups[0].table
    metadata = {"stats": version("emkit-stats"), "answers": f"{len(table.selected_rows):,}", "gate sha256": spec_hash}
    metadata |= {name.replace("_", " "): format_value(value) for name, value in table.selection.to_fields().items()}
    rows = [{"setting": name, "value": value, "conditions": "all"} for name, value in metadata.items() if value]
    recorded = {group.name: _get_group_settings(group) for group in groups}
    for name in dict.fromkeys(["model", *(name for settings in recorded.values() for name in settings)]):
        by_value: dict[str, list[str]] = {}
        for condition, settings in recorded.items():
            text = ", ".join("none" if value is None else format_value(value) for value in settings.get(name, ()))
            by_value.setdefault(text or "not recorded", []).append(condition)
        for text, conditions in by_value.items():
            scope = "all" if len(by_value) == 1 else ", ".join(conditions)
            rows.append({"setting": name, "value": text, "conditions": scope})
    replicate_rows = [_format_replicate(table, replicate) for group in groups for replicate in group.replicates]
    return [View(rows), View(replicate_rows)]


def _is_per_replicate(name: str) -> bool:
    trained_settings = (f"run.{field}" for field in TRAINED_FIELDS)
    return name in ("cell", "named_after", *trained_settings) or name.startswith("params.")


def _get_group_settings(group: Group) -> Settings:
    """Return the group's settings with `run.` stripped from their names, so `run.model` matches a CSV's `model`."""
    items = ((name, values) for name, values in (group.settings | group.mixed).items() if not _is_per_replicate(name))
    settings = merge_settings({name.removeprefix("run."): values} for name, values in items)
    has_judge = any(name.startswith(("verdicts.", "judge")) for name in settings)
    return settings if has_judge else settings | {"judge": []}


def _format_replicate(table: Table, replicate: Replicate) -> dict[str, str]:
    rows = replicate.rows
    settings: Settings = {"answers": [len(rows)], "files": table.files.list_distinct(rows)}
    settings |= {name: table.get_column(name).list_distinct(rows) for name in ("params.train_seed", "seed", "run.job")}
    settings |= {name: values for name, values in replicate.settings.items() if _is_per_replicate(name)}
    return {"condition": replicate.condition} | {
        name: ", ".join(format_value(value) for value in values if value is not None)
        for name, values in settings.items()
    }


def load_rubrics(table: Table) -> dict[str, str | None]:
    """Return the rubric texts by display label. A text is None if the rubric is not in this machine's cache."""
    names: dict[tuple[str, str], set[str]] = {}
    for judge, verdicts in table.verdicts.items():
        for verdict in filter(None, verdicts.list_distinct(table.selected_rows)):
            if verdict.get("rubric"):
                names.setdefault((judge, verdict["rubric"]), set()).update(filter(None, [verdict.get("rubric_name")]))
    return {
        f"{judge}: {', '.join(sorted(rubric_names)) or 'no name recorded'} ({digest})": _read_rubric(digest)
        for (judge, digest), rubric_names in names.items()
    }


def _read_rubric(digest: str) -> str | None:
    try:
        return get_rubric_path(digest).read_text("utf-8", "replace") if re.fullmatch("[0-9a-f]+", digest) else None
    except OSError:
        return None
