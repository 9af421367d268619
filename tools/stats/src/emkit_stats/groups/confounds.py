"""Detection of confounds: differences between conditions, other than the treatment, that could explain a result."""

from collections.abc import Collection, Sequence

from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.schema import BOOKKEEPING_FIELDS, TREATMENT_FIELDS, SamplingRun
from emkit_stats.groups.group import Group
from emkit_stats.table.formatting import get_natural_sort_key
from emkit_stats.table.settings import TREATMENT_SETTINGS, Settings, find_conflicts, merge_settings

SEEN_IN_TRAINING = "seen_in_training"
# These settings depend on `model`, so they are not reported separately if the models differ.
MODEL_SETTINGS = ("revision", "weights", "files", "tokenizer", "served_model")
# CSV columns that name the judge. They are compared by `find_judge_conflicts`, not by `find_setting_confounds`.
JUDGE_COLUMNS = ("judge", "judge_model")


def validate_confound_names(names: Collection[str], groups: Sequence[Group]) -> None:
    valid_names = set(SamplingRun.__struct_fields__) - {*BOOKKEEPING_FIELDS, *TREATMENT_FIELDS}
    valid_names.update([SEEN_IN_TRAINING], *map(_get_settings, groups))
    for name in names:
        if _shorten_name(name) not in valid_names:
            choices = ", ".join(sorted(valid_names))
            raise UserError(f"--allow-confound {name}: no setting has this name. Choose from: {choices}.")


def find_setting_confounds(first: Group, second: Group, allowed: Collection[str]) -> Settings:
    """Return the settings that both groups record with different values, except those in `allowed`."""
    left, right = _get_settings(first), _get_settings(second)
    common = [name for name in left if name in right]
    # Compare sort keys, so that the text "1" in a CSV cell equals the number 1.0.
    key = get_natural_sort_key
    differing = [name for name in common if set(map(key, left[name])) != set(map(key, right[name]))]
    ignored = set(map(_shorten_name, (*allowed, *first.table.treatments)))
    if first.identity_options & second.identity_options:
        ignored.add("identity")
    if "weights" in common and "weights" not in differing and None not in left["weights"]:
        ignored |= {"model", "revision"}
    elif "model" in differing:
        ignored.update(MODEL_SETTINGS)
    return merge_settings({name: left[name] + right[name]} for name in differing if name not in ignored)


def find_judge_conflicts(groups: Sequence[Group], judge: str) -> Settings:
    """Return the settings of `judge` that differ between `groups`, and so make their scores incomparable."""
    conflicts = find_conflicts(merge_settings(group.settings for group in groups)) if len(groups) > 1 else {}
    paths = (f"verdicts.{judge}", *JUDGE_COLUMNS)
    return {name: values for name, values in conflicts.items() if name in paths or name.rpartition(".")[0] in paths}


def _get_settings(group: Group) -> Settings:
    """Return `group`'s settings that can be confounds, without the `run.` prefix so that names match CSV columns."""
    return merge_settings(
        {_shorten_name(name): values}
        for name, values in group.settings.items()
        if name not in (*TREATMENT_SETTINGS, *JUDGE_COLUMNS) and not name.startswith(("params.", "verdicts."))
    )


def _shorten_name(name: str) -> str:
    return name.removeprefix("run.")
