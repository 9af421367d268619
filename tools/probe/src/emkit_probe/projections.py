"""Projecting each answer's hidden states onto a vector. Used by `probe project` and `probe shift`."""

from collections.abc import Iterator

from emkit_probe.options import ProjectionOptions, select_layers
from emkit_probe.states.accumulator import StateAccumulator
from emkit_probe.states.answers import AnswerSet, check_finite, describe_condition, load_reader
from emkit_probe.states.reader import POSITIONS, StateReader
from emkit_shared.conditions.condition import Condition
from emkit_shared.conditions.vectors import check_vector_model, read_vector, require_explicit_layers
from emkit_shared.forward.teacher_forcing.conditions import load_scoring_conditions
from emkit_shared.forward.teacher_forcing.rows import InputRows
from emkit_shared.forward.teacher_forcing.runs import describe_job, describe_model
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_file
from emkit_shared.rows.conditions import LocatedRecord
from emkit_shared.rows.schema import FORMAT

JUDGE = "probe"


class ProjectionJob:
    """Runs the model on `rows` under each condition, and projects the hidden states onto `options.vector`, if set."""

    def __init__(self, rows: InputRows, source: ModelSource, conditions: list[Condition], options: ProjectionOptions):
        self.rows = rows
        self.layers = select_layers(options.layers, range(source.config.num_hidden_layers + 1))
        self.unit_vectors, self.vector_fields = None, {}
        if options.vector:
            if not options.layers:
                require_explicit_layers(options.vector)
            if not options.allow_other_model:
                check_vector_model(options.vector, source)
            vectors = read_vector(options.vector, source.config)[self.layers].double()
            # A layer at which the vector is zero gets NaN.
            self.unit_vectors = vectors / vectors.norm(dim=-1, keepdim=True)
            self.vector_fields["vector"] = hash_file(options.vector)
        self.answers = AnswerSet(rows, range(len(rows)), source, conditions)
        self.summaries = list(map(self.answers.summarize_prompts, conditions))
        # Each condition's settings, by name. They are merged with `common_settings` into an output row's `run` field.
        self.settings = {
            condition.name: describe_condition(condition, source) | {"identity": summary.identity}
            for condition, summary in zip(conditions, self.summaries, strict=True)
        }
        self.common_settings = {"format": FORMAT, **describe_model(source), "answers": rows.hash}

    def accumulate_states(self, reader: StateReader, condition: Condition) -> StateAccumulator:
        states = StateAccumulator(self.answers, reader, self.layers, self.unit_vectors)
        states.add_chunks(self.answers.iter_states(reader, condition))
        check_finite(states.folds.totals, condition)
        return states

    def iter_score_rows(self, condition: Condition, states: StateAccumulator, run: Row, params: Row) -> Iterator[Row]:
        """Yield one output row per input row, with the answer's projections from `states` as its scores."""
        # Omit layer 0 (the embeddings) unless it is the only layer: only ablation changes that layer.
        columns = [index for index, layer in enumerate(self.layers) if layer or len(self.layers) == 1]
        names = [f"{position}_{self.layers[column]}" for position in POSITIONS for column in columns]
        for index, projections in enumerate(states.projections):
            yield self.rows.build_output_row(index, condition) | {
                "run": run | self.settings[condition.name],
                "scores": {JUDGE: dict(zip(names, projections[:, columns].ravel().tolist(), strict=True))},
                "verdicts": {JUDGE: {"method": "projection", "params": params}},
            }


def project_answers(records: list[LocatedRecord], options: ProjectionOptions) -> Iterator[Row]:
    """Yield one row per answer and condition. Its scores are the hidden states' projections onto `options.vector`."""
    rows = InputRows(options)
    rows.check_no_writer_field()
    source, conditions = load_scoring_conditions(records, options, rows)
    job = ProjectionJob(rows, source, conditions, options)
    # Mark these as projections of raw states, so `stats` refuses to compare them with those of `probe shift`.
    params = job.vector_fields | {"of": "states"}
    settings = [job.common_settings, list(job.settings), list(job.settings.values()), params, job.layers]
    settings += job.answers.revisions
    run = job.common_settings | describe_job(source, settings, conditions=len(conditions), rows=len(rows))

    reader = load_reader(source, job.summaries, options.compiled)
    for condition in conditions:
        yield from job.iter_score_rows(condition, job.accumulate_states(reader, condition), run, params)
