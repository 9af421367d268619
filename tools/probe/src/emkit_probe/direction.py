"""`probe direction`: the mean hidden state of the positive answers, minus that of their paired negative answers."""

import torch
from torch import Tensor

from emkit_probe.options import DirectionOptions
from emkit_probe.pairs import Side, select_pairs
from emkit_probe.states.answers import AnswerSet, check_finite, describe_condition, load_reader
from emkit_probe.states.reader import POSITIONS, StateReader
from emkit_probe.vector_files import check_safetensors_suffix, is_already_complete, read_vector_record
from emkit_shared.chat.rendering import PromptAdditions
from emkit_shared.conditions.condition import Condition, load_conditions
from emkit_shared.conditions.vectors import write_vector
from emkit_shared.forward.teacher_forcing.conditions import check_sampled_template, infer_model_options
from emkit_shared.forward.teacher_forcing.rows import InputRows
from emkit_shared.forward.teacher_forcing.runs import describe_job, describe_model
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord, LocatedRecord, read_condition_records
from emkit_shared.rows.schema import PROMPT_MODIFIERS, TREATMENT_FIELDS

# Settings, such as the adapter, that sampled rows record only as hashes. --conditions must supply their real values.
_HASHED_FIELDS = [name for name in TREATMENT_FIELDS if name not in ("system", *PROMPT_MODIFIERS)]


def save_direction(options: DirectionOptions) -> Row:
    """Compute the persona vector of the input rows and save it to `options.out`. Return the file's metadata."""
    check_safetensors_suffix(options.out)
    records = read_condition_records(options.conditions) if options.conditions else []
    rows = InputRows(options)
    sides, pair_summary = select_pairs(rows, options)
    records = records or _build_base_records(sides)
    source, loaded = load_conditions(records, infer_model_options(options, records, rows))
    conditions = [_resolve_condition(side, loaded, source, options) for side in sides]
    with_identity = sorted(item.name for item, (_, record) in zip(loaded, records, strict=True) if record.identity)

    metadata, answer_sets = describe_model(source) | pair_summary, []
    for name, side, condition in zip(("positive", "negative"), sides, conditions, strict=True):
        inherit_identity = not options.identity and condition.name not in with_identity
        answer_sets.append(AnswerSet(rows, side.row_indices, source, [condition], inherit_identity))
        metadata[name] = {"condition": side.condition, "read_with": describe_condition(condition, source)}
    identities = [options.identity, with_identity, [condition.additions.identity for condition in conditions]]
    revisions = answer_sets[0].revisions + answer_sets[1].revisions
    metadata["job"] = describe_job(source, [metadata, rows.hash, identities, *revisions])["job"]

    if not is_already_complete(options.out, metadata, options.overwrite):
        reader = load_reader(source, list(map(AnswerSet.summarize_prompts, answer_sets, conditions)), options.compiled)
        positive, negative = (_compute_mean_state(reader, *side) for side in zip(answer_sets, conditions, strict=True))
        vector = positive - negative
        write_vector(options.out, vector, metadata | {"norms": vector.norm(dim=-1).tolist()})
    return read_vector_record(options.out)


def _build_base_records(sides: list[Side]) -> list[LocatedRecord]:
    """Return the records to use without --conditions: the base model, with each side's sampling prompt settings."""
    records = {}
    for side in sides:
        name, run = side.condition, side.run
        if field := next((field for field in _HASHED_FIELDS if run.treatment[field]), None):
            if sides[0].condition == sides[1].condition:
                raise UserError(
                    f"The answers of {name} were sampled with a run.{field}, and a persona vector is computed with "
                    "the model that generated them. Give its record with --conditions."
                )
            print_notice(f"The base model reads the answers of {name}. To use {name} itself, pass --conditions.")
        records[name] = ConditionRecord(condition=name, system=run.system, question_template=run.question_template)
    return [(f"The rows of {name}", record) for name, record in records.items()]


def _resolve_condition(
    side: Side, conditions: list[Condition], source: ModelSource, options: DirectionOptions
) -> Condition:
    """Return the condition to run on `side`'s answers. Raise UserError if it conflicts with how they were sampled."""
    run, subject = side.run, f"The answers of {side.condition}"
    condition = next((condition for condition in conditions if condition.name == side.condition), None)
    if condition is None:
        if any(run.treatment[field] for field in _HASHED_FIELDS):
            raise UserError(
                f"--conditions has no record named {side.condition!r}, the condition that sampled these answers."
            )
        additions = PromptAdditions(options.identity or "auto", run.system, question_template=run.question_template)
        template = conditions[0].template if options.template else None
        condition = Condition(side.condition, additions, thinking=conditions[0].thinking, template=template)
    for field in _HASHED_FIELDS:
        if (value := condition.treatment[field]) and run.treatment[field] not in (None, value):
            raise UserError(f"{subject} were sampled with another {field} than its record names.")
    if run.weights not in (None, source.weights_hash):
        print_notice(f"{subject} come from other weights than {source.name}, which reads them.")
    if not (options.template or condition.template):
        check_sampled_template(run, subject, source, [condition.make_chat(source)])
    return condition


def _compute_mean_state(reader: StateReader, answers: AnswerSet, condition: Condition) -> Tensor:
    total = torch.zeros(reader.shape[1:], dtype=torch.float64, device=reader.device)
    for _, states in answers.iter_states(reader, condition):
        total += states[:, POSITIONS.index("answer")].sum(0, dtype=torch.float64)
    check_finite(total, condition)
    return total.cpu() / answers.nonempty_count
