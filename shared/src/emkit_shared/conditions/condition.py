"""Conditions: ways to run the frozen model, each a combination of adapter, prefix, prompt changes and steering."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from emkit_shared.chat.rendering import Chat, PromptAdditions
from emkit_shared.chat.template import get_default_template
from emkit_shared.chat.template_files import MODEL_TEMPLATE, Template
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.conditions.prefixes import Prefix
from emkit_shared.conditions.provenance import PROVENANCE_FILE, Provenance
from emkit_shared.conditions.steering import Steering
from emkit_shared.conditions.vectors import check_vector_model
from emkit_shared.model.options import ModelOptions
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import HASH_DIGITS, hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord, LocatedRecord
from emkit_shared.rows.messages import Message
from emkit_shared.rows.questions import hash_question, hash_user_turns
from emkit_shared.rows.schema import TRAINED_FIELDS, Treatment

_CELL_HASH = re.compile(f"[0-9a-f]{{{HASH_DIGITS}}}")


@dataclass(frozen=True)
class Condition:
    name: str
    additions: PromptAdditions
    adapter: Adapter | None = None
    prefix: Prefix | None = None
    steering: Steering | None = None
    thinking: bool | None = None
    cell: str | None = None
    params: Row | None = None
    # None selects the model's default chat template.
    template: Template | None = None
    # Whether the adapter or prefix runs with a setting or intervention that it was not trained with.
    is_altered: bool = False

    def make_chat(self, source: ModelSource) -> Chat:
        return Chat(source.tokenizer, self.thinking, self.template)

    @property
    def vectors(self) -> Tensor | None:
        return self.prefix.vectors if self.prefix else None

    @property
    def train_seed(self) -> int | None:
        """The training seed, used to derive sampling seeds. None for a hard prefix, so it samples like `--system`."""
        return (self.params or {}).get("train_seed") if self.additions.hard_prefix is None else None

    @property
    def treatment(self) -> Row:
        """This condition's interventions (system text, adapter, prefix, etc.), as recorded in each row's `run`."""
        return Treatment(
            system=self.additions.system,
            adapter=self.adapter.hash if self.adapter else None,
            prefix=self.prefix.hash if self.prefix else None,
            steer=self.steering.describe() if self.steering else None,
            question_template=self.additions.question_template,
            prefill=self.additions.prefill,
        ).treatment

    def get_row_fields(self, messages: Sequence[Message]) -> Row:
        """Return the fields (`condition`, `cell`, etc.) that label an answer to `messages` with this condition."""
        is_seen = bool(self._training_question_hashes) and is_seen_in_training(messages, self._training_question_hashes)
        fields: Row = {"condition": self.name, "cell": self.cell, "params": self.params}
        fields |= {"prefix_text": self.additions.hard_prefix, "seen_in_training": is_seen or None}
        return {name: value for name, value in fields.items() if value is not None}

    def attach_adapter(self, model: Any) -> AbstractContextManager[object]:
        return self.adapter.attach_temporarily(model) if self.adapter else nullcontext()

    @cached_property
    def _training_question_hashes(self) -> set[str]:
        return {question for part in (self.adapter, self.prefix) if part for question in part.provenance.questions}


def is_seen_in_training(messages: Sequence[Message], question_hashes: set[str]) -> bool:
    """Return whether `question_hashes` has the hash of all user turns, or of the last turn (as in older files)."""
    return hash_user_turns(messages) in question_hashes or hash_question(messages[-1].content) in question_hashes


def load_conditions(
    records: Sequence[LocatedRecord], options: ModelOptions, compare_weights: bool = True
) -> tuple[ModelSource, list[Condition]]:
    """Return the base model and one condition per record. Raise UserError if a record requires another model.

    If `compare_weights` is False, models are compared by name and no weights are downloaded.
    """
    adapters = {record.adapter: Adapter.read(record.adapter) for _, record in records if record.adapter}
    prefixes = {record.prefix: Prefix.read(Path(record.prefix)) for _, record in records if record.prefix}
    artifacts = [(adapters.get(record.adapter or ""), prefixes.get(record.prefix or "")) for _, record in records]
    provenances: dict[str, Provenance] = {}
    for (location, record), (adapter, prefix) in zip(records, artifacts, strict=True):
        trained = [artifact for artifact in (prefix, adapter) if artifact]
        _check_record_current(record, trained, location)
        if record.model and all(record.model != artifact.provenance.model for artifact in trained):
            provenances[f"{location}: this condition"] = Provenance(record.model)
    provenances |= {f"The adapter {name}": adapter.provenance for name, adapter in adapters.items()}
    provenances |= {f"The prefix {name}": prefix.provenance for name, prefix in prefixes.items()}
    recorded_models = ((provenance.model, label) for label, provenance in provenances.items() if provenance.model)
    recorded_model, named_by = next(recorded_models, (None, None))
    options = replace(options, quantize=options.quantize or _infer_quantization(provenances))
    source = ModelSource.from_options(options, recorded_model, named_by)

    for prefix in prefixes.values():
        prefix.check_hidden_size(source.config.hidden_size, source.name)
    if not options.allow_other_model:
        for label, provenance in provenances.items():
            provenance.check_model(source, label, compare_weights)
        for vector in dict.fromkeys(record.steer for _, record in records if record.steer):
            check_vector_model(Path(vector), source, compare_weights)
    for adapter in adapters.values():
        adapter.check_compatible(source)

    conditions: dict[str, Condition] = {}
    for (location, record), (adapter, prefix) in zip(records, artifacts, strict=True):
        condition = _build_condition(record, adapter, prefix, source, options)
        if condition.name in conditions:
            hint = "" if record.condition or not (adapter or prefix) else " A copied directory keeps its trained name."
            raise UserError(f"{location}: a second condition named {condition.name!r}.{hint} Set a unique 'condition'.")
        conditions[condition.name] = condition
    return source, list(conditions.values())


def _infer_quantization(provenances: dict[str, Provenance]) -> str | None:
    """Return the --quantize value recorded when training the adapters and prefixes. Raise UserError if they differ."""
    labels = {provenance.quantize: label for label, provenance in provenances.items() if provenance.weights}
    if len(labels) > 1:
        raise UserError(f"{labels['4bit']} was trained on 4-bit weights, and others were not. Choose with --quantize.")
    if "4bit" in labels:
        print_notice(f"{labels['4bit']} was trained on 4-bit weights, so every condition of this job runs on them.")
    return next(iter(labels), None)


def _check_record_current(record: ConditionRecord, trained: Sequence[Adapter | Prefix], location: str) -> None:
    """Raise UserError if `record` is out of date: it contradicts the record saved with its adapter or prefix."""
    stored_records = [part.provenance.record for part in trained if (part.directory / PROVENANCE_FILE).exists()]
    if record.text is not None and all(stored.text is None for stored in stored_records):
        raise UserError(f"{location}: 'text' is valid only with a hard prefix. For a system prompt, write 'system'.")
    differences = [_list_stale_fields(record, stored) for stored in stored_records]
    if differences and all(differences):
        raise UserError(
            f"{location}: this record differs from {trained[0].directory} in {' and '.join(differences[0])}, so one of "
            "them was changed or trained again. Use the latest training's record, or name only the directory."
        )
    stored_params = {part.directory: part.provenance.record.params or {} for part in trained}
    for name, value in (record.params or {}).items():
        stored_values = {directory: params[name] for directory, params in stored_params.items() if name in params}
        if stored_values and value not in stored_values.values():
            directory, stored_value = stored_values.popitem()
            raise UserError(
                f"{location}: the parameter {name!r} is {value} here, but {stored_value} in {directory}. Give your "
                "label another name. If the directory was relabelled or trained again, use its last record."
            )


def _list_stale_fields(record: ConditionRecord, stored: ConditionRecord) -> list[str]:
    """List the quoted names of fields where `record` contradicts `stored`. A user-chosen `cell` name may differ."""
    differing = {
        "cell": bool(_CELL_HASH.fullmatch(record.cell or "")) and record.cell != stored.cell,
        "text": record.text not in (None, stored.text),
        "token_ids": record.token_ids not in (None, stored.token_ids),
    }
    return [repr(name) for name, differs in differing.items() if differs]


def _build_condition(
    record: ConditionRecord, adapter: Adapter | None, prefix: Prefix | None, source: ModelSource, options: ModelOptions
) -> Condition:
    trained = [part for part in (adapter, prefix) if part]
    provenance = trained[-1].provenance if trained else Provenance(None)
    steering = None
    if record.steer:
        steering = Steering.read(Path(record.steer), record.layer or 0, record.coef, source.config)
    additions = PromptAdditions(
        identity=record.identity or options.identity or provenance.identity,
        system=record.system,
        hard_prefix=prefix.text if prefix else None,
        soft_length=0 if prefix is None or prefix.vectors is None else len(prefix.vectors),
        question_template=record.question_template,
        prefill=record.prefill,
    )
    template, is_trained_template = _resolve_template(trained, source, options.template)
    has_extra_changes = record.prompt_changes or steering or (adapter and prefix)
    is_as_trained = is_trained_template and additions.identity == provenance.identity and not has_extra_changes
    condition = Condition(
        name=record.condition or _make_default_name(record, trained),
        additions=additions,
        adapter=adapter,
        prefix=prefix,
        steering=steering,
        thinking=provenance.thinking if options.thinking is None else options.thinking,
        cell=record.cell or provenance.record.cell,
        params=provenance.record.params if record.params is None else (provenance.record.params or {}) | record.params,
        template=template,
        is_altered=bool(trained) and not is_as_trained,
    )
    has_custom_cell = record.cell and not _CELL_HASH.fullmatch(record.cell)
    if condition.is_altered and condition.cell and not has_custom_cell:
        return replace(condition, cell=_hash_altered_cell(condition))
    return condition


def _hash_altered_cell(condition: Condition) -> str:
    """Return a new `cell` id for an adapter or prefix that runs with other settings than in training."""
    cells = [part.provenance.record.cell or part.hash for part in (condition.adapter, condition.prefix) if part]
    added = {name: value for name, value in condition.treatment.items() if name not in TRAINED_FIELDS}
    return hash_json([cells, added, condition.additions.identity, condition.template and condition.template.source])


def _resolve_template(
    trained: Sequence[Adapter | Prefix], source: ModelSource, override: Template | None
) -> tuple[Template | None, bool]:
    """Return (the chat template to use, whether an adapter or prefix in `trained` was trained with that template).

    The template is `override` if given, else the one used in training. None stands for the model's default template.
    """
    default = get_default_template(source.tokenizer)
    trained_with = {part.provenance.get_template(part.name) or default for part in trained}
    if len(trained_with) > 1 and not override:
        raise UserError(f"{trained[0].name} and {trained[1].name} have different chat templates. Pass --template.")
    selected = default if override == MODEL_TEMPLATE else override or next(iter(trained_with), default)
    if selected and default and selected != default and not override:
        print_notice(f"{selected.name} overrides the model's. Pass --template to set one for all conditions.")
    return None if selected == default else selected, selected in trained_with


def _make_default_name(record: ConditionRecord, trained: Sequence[Adapter | Prefix]) -> str:
    names = [part.provenance.record.condition or Path(part.name).absolute().name for part in trained]
    names += record.prompt_changes
    if record.steer:
        names.append("ablated" if record.coef is None else "steered")
    return "+".join(names) or "base"
