"""Condition records: JSON objects that say how to run a model, such as with which adapter, prefix or system text."""

import math
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from msgspec import UNSET, Struct, UnsetType, structs

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.validation import convert_value
from emkit_shared.rows.prompt_modifiers import check_question_template
from emkit_shared.rows.reader import read_stored_rows
from emkit_shared.rows.schema import IDENTITIES, SamplingRun


class ConditionRecord(Struct, frozen=True, kw_only=True, omit_defaults=True):
    condition: str | None = None
    cell: str | None = None
    model: str | None = None
    adapter: str | None = None
    prefix: str | None = None
    identity: str | None = None
    system: str | None = None
    question_template: str | None = None
    prefill: str | None = None
    steer: str | None = None
    layer: int | None = None
    coef: int | float | None = None
    ablate: bool = False
    params: Row | None = None

    # Training commands report these statistics and outputs, from `text` to `pool`. They do not affect sampling.
    text: str | None = None
    token_ids: list[int] | None = None
    heldout_loss: float | UnsetType | None = UNSET
    initial_heldout_loss: float | UnsetType | None = UNSET
    nearest_heldout_loss: float | None = None
    base_heldout_loss: float | None = None
    prompt_loss: float | None = None
    heldout_answers: int | None = None
    steps: int | None = None
    kept_step: int | None = None
    levelled_off: bool | None = None
    rows: Row | None = None
    pool: Row | None = None
    # `probe pick` reports the fields below. `selection_effect` is the chosen steering setting's change in score. It is
    # an overestimate, because it was the best of those tried.
    selection_effect: float | None = None
    # The former name of `selection_effect`, which stored records may have.
    effect: float | None = None
    coherence: float | UnsetType | None = UNSET
    judged_by: Row | None = None
    baseline: Row | None = None
    tried: list[Row] | None = None

    @classmethod
    def from_row(cls, row: Row, location: str) -> Self:
        values = {name: value for name, value in row.items() if value is not None}
        for name in sorted(values.keys() - cls.__struct_fields__):
            raise UserError(f"{location}: unknown field {name!r}, which would be ignored. {_get_remedy(name)}")
        record = convert_value(values, cls, location)
        if record.identity not in (None, *IDENTITIES):
            raise UserError(f"{location}: 'identity' must be auto, on or off.")
        for name in ("condition", "adapter", "prefix", "steer", "prefill"):
            if values.get(name) == "":
                raise UserError(f"{location}: {name!r} is empty.")
        if record.question_template is not None:
            check_question_template(record.question_template, location)
        if record.steer is None:
            if record.layer is not None or record.coef is not None or record.ablate:
                raise UserError(f"{location}: layer, coef and ablate need a vector in steer.")
        elif record.layer is None or (record.coef is not None) == record.ablate:
            raise UserError(f"{location}: steer needs a layer, and either coef or ablate.")
        elif not math.isfinite(record.coef or 0):
            raise UserError(f"{location}: coef must be a finite number.")
        return record

    def with_params(self, params: Row) -> Self:
        return structs.replace(self, params=(self.params or {}) | params) if params else self

    @property
    def train_seed(self) -> Any:
        return (self.params or {}).get("train_seed")

    @property
    def prompt_changes(self) -> list[str]:
        """The labels ("system", "templated", "prefilled") of this record's prompt settings, for its default name."""
        changes = {"system": self.system, "templated": self.question_template, "prefilled": self.prefill}
        return [label for label, value in changes.items() if value is not None]


# A record's location, such as `file:line`, and the record.
LocatedRecord = tuple[str, ConditionRecord]


def read_condition_records(files: Sequence[Path]) -> list[LocatedRecord]:
    return [(location, ConditionRecord.from_row(row, location)) for location, row in read_stored_rows(files)]


def _get_remedy(name: str) -> str:
    if name in (*SamplingRun.__struct_fields__, "seed"):
        return "It is one setting for the whole job: give it as an option."
    settings = ConditionRecord.__struct_fields__[: ConditionRecord.__struct_fields__.index("text")]
    matches = ["adapter"] if "lora" in name.lower() else get_close_matches(name.lower(), settings, 1, 0.6)
    return f"Write {matches[0]!r}, or keep labels in 'params'." if matches else "Remove it, or keep labels in 'params'."
