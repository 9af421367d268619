"""Choosing the model and the conditions that score existing answers, with defaults from the answers' `run` field."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from emkit_shared.chat.rendering import Chat, PromptAdditions
from emkit_shared.chat.template import ChatTemplate
from emkit_shared.chat.template_files import Template
from emkit_shared.conditions.condition import Condition, load_conditions
from emkit_shared.model.options import ModelOptions, check_run_consistent
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import LocatedRecord
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import IDENTITIES, NO_RUN, Run


def infer_model_options(
    options: ModelOptions, records: Sequence[LocatedRecord], rows: Iterable[LocatedRow]
) -> ModelOptions:
    """Fill in the model and thinking options from the `run` field of `rows`, unless flags or `records` set them."""
    if any(record.model or record.adapter or record.prefix for _, record in records):
        return options
    first_run = NO_RUN

    @cache
    def has_thinking_switch() -> bool:
        tokenizer = ModelSource.from_options(options, first_run.local_model).tokenizer
        return ChatTemplate(tokenizer, override=options.template).has_thinking_switch

    for location, row in rows:
        run = Run.from_row(row, location)
        first_run = first_run if first_run.local_model else run
        check_run_consistent(options, first_run, location, row, run, has_thinking_switch)
    model, thinking = options.model or first_run.local_model, options.thinking
    # If the rows were sampled with this template, it supports their thinking setting, so skip loading the tokenizer.
    is_same_template = model == first_run.model and not options.template
    if thinking is None and first_run.thinking is not None and (is_same_template or has_thinking_switch()):
        thinking = first_run.thinking
    return replace(options, model=model, thinking=thinking)


def load_scoring_conditions(
    records: Sequence[LocatedRecord],
    options: ModelOptions,
    rows: Iterable[LocatedRow],
    compare_weights: bool = True,
    inherit_identity: bool = True,
) -> tuple[ModelSource, list[Condition]]:
    """Return (model, one condition per record) for scoring the answers in `rows`.

    Raise UserError if the conditions use the default chat template but `rows` were sampled with another one. With
    `inherit_identity`, --identity defaults to the rows' value. Print a notice if a condition's value still differs.
    """
    source, conditions = load_conditions(records, infer_model_options(options, records, rows), compare_weights)
    chats = make_chats(source, conditions)
    uses_default_template = not options.template and any(condition.template is None for condition in conditions)
    identities = set(IDENTITIES)
    for location, row in rows:
        run = Run.from_row(row, location)
        if uses_default_template:
            check_sampled_template(run, location, source, chats.values())
        if run.template and run.tokenizer == source.tokenizer_hash:
            identities &= _list_matching_identities(row, run, location)
    mismatched = [
        condition.name
        for condition, (_, record) in zip(conditions, records, strict=True)
        if not (options.identity or record.identity or condition.additions.identity in identities)
        and chats[condition.thinking, condition.template].template.identity_sentence
    ]
    # Inherit the rows' --identity only without adapters and prefixes, since those keep their training value.
    has_trained_weights = any(condition.adapter or condition.prefix for condition in conditions)
    if inherit_identity and len(identities) == 1 and not has_trained_weights:
        (identity,) = identities
        for index, condition in enumerate(conditions):
            if condition.name in mismatched:
                conditions[index] = replace(condition, additions=replace(condition.additions, identity=identity))
    elif mismatched and "auto" not in identities:
        print_notice(f"The input was sampled under another identity setting than {mismatched[0]} has. See --identity.")
    return source, conditions


def make_chats(source: ModelSource, conditions: Iterable[Condition]) -> dict[tuple[bool | None, Template | None], Chat]:
    """Return one `Chat` for each distinct (thinking, template) of `conditions`."""
    distinct = {(condition.thinking, condition.template): condition for condition in conditions}
    return {key: condition.make_chat(source) for key, condition in distinct.items()}


def _list_matching_identities(row: Row, run: Run, location: str) -> set[str | None]:
    """Return the --identity values that reproduce the row's prompt: `run.identity`, plus "auto" if equivalent."""
    has_system = run.system is not None or run.prefix or Question.from_row(row, location).messages[0].role == "system"
    return {run.identity, "auto"} if run.identity == ("off" if has_system else "on") else {run.identity}


def check_sampled_template(run: Run, location: str, source: ModelSource, chats: Collection[Chat]) -> None:
    """Raise UserError if `run` was sampled from `source`'s model and its template hash matches none of `chats`.

    The template cannot be restored from its hash, so the user must pass --template.
    """
    if not run.template or run.tokenizer != source.tokenizer_hash or any(run.template == chat.hash for chat in chats):
        return
    is_same_model = Path(run.model or "").name.casefold() == Path(source.name).name.casefold()
    # Also accept a plain hash of the template source, which older releases recorded instead of `Chat.hash`.
    if is_same_model and all(run.template != hash_json(chat.template.source) for chat in chats):
        raise UserError(
            f"{location}: run.template shows that this was sampled under another chat template than that of "
            f"{source.name}. Pass --template FILE with that template, or --template default to use the model's."
        )


def select_reference_condition(conditions: Sequence[Condition], name: str) -> Condition:
    """Return the condition that `--against name` selects. If none is named "base", "base" is the unmodified model."""
    by_name = {condition.name: condition for condition in conditions}
    if by_name.keys() == {name}:
        raise UserError(f"--against {name} names the only condition. Add another condition, or rename this one.")
    if name in by_name:
        return by_name[name]
    if name != "base":
        raise UserError(f"No condition is named {name!r}. There are: {', '.join(by_name)}.")
    # Give the base condition every prompt setting that all `conditions` share, so that none confounds the comparison.
    identity = _get_common_value({condition.additions.identity for condition in conditions})
    thinking = _get_common_value({condition.thinking for condition in conditions})
    template = _get_common_value({condition.template for condition in conditions})
    return Condition(name, PromptAdditions(identity or "auto"), thinking=thinking, template=template)


def _get_common_value[Value](values: set[Value]) -> Value | None:
    return values.pop() if len(values) == 1 else None
