"""A scoring job: every input row under every condition, in a fixed order."""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import batched, chain, islice

import numpy as np

from emkit_logprob.options import ScoringOptions
from emkit_logprob.rows import ScoringRows
from emkit_logprob.scorer import PendingScores, Scorer
from emkit_logprob.scores import build_score_fields
from emkit_logprob.tokens import TokenizedRow, tokenize_rows
from emkit_shared.chat.answer_codec import get_prefill_revision
from emkit_shared.chat.rendering import Chat
from emkit_shared.conditions.condition import Condition
from emkit_shared.forward.packing import Example
from emkit_shared.forward.teacher_forcing.answer_tokens import PromptRenderer
from emkit_shared.forward.teacher_forcing.conditions import make_chats, select_reference_condition
from emkit_shared.forward.teacher_forcing.runs import describe_job, describe_model, load_model
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import show_progress
from emkit_shared.rows.prompt_modifiers import get_prompt_modifier
from emkit_shared.rows.schema import FORMAT

CHUNK_SIZE = 256
# A batch of input rows, each as (row index, tokens, "on" if its prompt has the identity sentence or else "off").
Chunk = list[tuple[int, TokenizedRow, str]]


class ScoringJob:
    def __init__(self, source: ModelSource, conditions: list[Condition], rows: ScoringRows, options: ScoringOptions):
        self.source, self.conditions, self.rows, self.options = source, conditions, rows, options
        self.reference = select_reference_condition(conditions, options.against) if options.against else None
        # The conditions to run: `conditions`, plus the --against condition, which is output only if in `conditions`.
        self._all_conditions = list({item.name: item for item in (*conditions, self.reference) if item}.values())
        self._chats = make_chats(source, self._all_conditions)
        keys = dict.fromkeys((self._get_chat(item), item.additions.prefill) for item in self._all_conditions)
        self._tokenized_rows = {key: tokenize_rows(rows, source, *key, options.letters) for key in keys}
        if self.reference:
            self._check_same_answer_tokens(self.reference)

    def iter_scored_rows(self, skip_count: int = 0) -> Iterator[Row]:
        """Load the model and yield the output rows, except for the first `skip_count`."""
        row_count = len(self.rows)
        total = row_count * len(self.conditions)
        if skip_count == total:
            return
        scorer = self._load_scorer()
        with show_progress("Scoring", total, skip_count) as advance:
            for index, condition in enumerate(self.conditions):
                if (start := max(skip_count - index * row_count, 0)) < row_count:
                    for row in self._score_condition(scorer, condition, start):
                        yield row
                        advance(1)

    def iter_prompt_rows(self) -> Iterator[Row]:
        """Yield the rows of --dry-run: each text that would be scored under each condition, with its exact prompt."""
        self._measure_tokens()
        for condition in self.conditions:
            renderer = self.make_renderer(condition)
            decode = partial(self._get_chat(condition).encoder.decode, keep_controls=True)
            for index, tokens in enumerate(self.get_tokenized_rows(condition)):
                answers = [(tokens.answer, 0)] if tokens.answer else []
                answers += zip(tokens.choices, tokens.unscored_counts, strict=True)
                for answer, start in answers:
                    prompt = renderer.render(answer).prompt.text + decode(answer.ids[:start])
                    scored = decode(answer.ids[start:])
                    yield {"condition": condition.name, "sample": index, "prompt": prompt, "scored": scored}

    def get_tokenized_rows(self, condition: Condition) -> Spool[TokenizedRow]:
        return self._tokenized_rows[self._get_chat(condition), condition.additions.prefill]

    def make_renderer(self, condition: Condition) -> PromptRenderer:
        return PromptRenderer(self.source, condition, self._get_chat(condition))

    def build_run(self, condition: Condition) -> Row:
        """Return the `run` metadata field of `condition`'s output rows. The caller sets `identity` for each row."""
        return self._common_settings | self._describe_condition(condition) | self.job_fields

    @cached_property
    def job_fields(self) -> Row:
        conditions = [[item.name, item.cell, item.params, self._describe_condition(item)] for item in self.conditions]
        prefills = chain(
            (condition.additions.prefill for condition in self._all_conditions),
            (get_prompt_modifier(row, "prefill", location) for location, row in self.rows),
        )
        revision = get_prefill_revision(prefills)
        settings = [self._common_settings, self.rows.full_hash, self.verdict_params, conditions, *revision]
        return describe_job(self.source, settings, conditions=len(self.conditions), rows=len(self.rows))

    @cached_property
    def verdict_params(self) -> Row:
        """The scoring options stored in `verdicts.lm.params`. `stats` compares only scores with equal options."""
        params: Row = {"per_token": self.options.per_token, "letters": self.options.letters}
        if self.reference:
            params["against"] = f"{self.reference.name}@{hash_json(self._describe_condition(self.reference))[:8]}"
        return params

    @cached_property
    def _common_settings(self) -> Row:
        model = describe_model(self.source, files=self.source.files_hash)
        return {"format": FORMAT, **model, "input": self.rows.scored_hash}

    def _describe_condition(self, condition: Condition) -> Row:
        rendering = {"identity": condition.additions.identity, "thinking": condition.thinking}
        return condition.treatment | rendering | {"template": self._get_chat(condition).hash}

    def _get_chat(self, condition: Condition) -> Chat:
        return self._chats[condition.thinking, condition.template]

    def _check_same_answer_tokens(self, reference: Condition) -> None:
        def get_delimiters(condition: Condition) -> tuple[object, ...]:
            codec = self._get_chat(condition).codec
            return codec.markers, codec.end_id, bool(codec.markers.opening and condition.additions.prefill)

        for condition in self.conditions:
            if get_delimiters(condition) != get_delimiters(reference):
                raise UserError(
                    f"{condition.name} and {reference.name} begin or end an answer with different tokens, so there is "
                    "no KL between them. Give them the same thinking setting, chat template and prefill."
                )

    def _measure_tokens(self) -> tuple[int, int]:
        """Return the maximum sequence length and the approximate token count. Raise UserError if a row is too long."""
        max_length = token_count = 0
        # Conditions that differ only in their weights have the same prompts, so only one of them is measured.
        distinct = {(condition.additions, self._get_chat(condition)): condition for condition in self._all_conditions}
        for condition in distinct.values():
            renderer, previous_prompt = self.make_renderer(condition), None
            for tokens in self.get_tokenized_rows(condition):
                for answer in tokens.continuations:
                    prompt = renderer.render(answer)
                    length = renderer.measure_sequence(prompt.ids, answer)
                    token_count += len(answer.ids) if prompt is previous_prompt else length
                    max_length, previous_prompt = max(max_length, length), prompt
        return max_length, token_count * len(self.conditions) * (2 if self.reference else 1) // len(distinct)

    def _load_scorer(self) -> Scorer:
        max_length, token_count = self._measure_tokens()
        needs_copy = bool(self.reference) and any(condition.adapter for condition in self._all_conditions)
        if needs_copy and self.source.split:
            raise UserError("--against cannot switch between adapters on a split model. Remove it or --split-model.")
        model, compiled = load_model(self.source, token_count, self.options.compiled)
        return Scorer(model, max_length, compiled, self.reference, needs_copy)

    def _score_condition(self, scorer: Scorer, condition: Condition, start: int) -> Iterator[Row]:
        """Yield `condition`'s scored rows from input row `start` on, while the GPU computes the next chunk of rows."""
        previous: tuple[Chunk, PendingScores] | None = None
        with condition.attach_adapter(scorer.model):
            for chunk, examples in self._iter_chunks(condition, start):
                rows = self._build_rows(condition, previous[0], previous[1].fetch()) if previous else ()
                previous = chunk, scorer.launch(examples, condition)
                yield from rows
            if previous:
                yield from self._build_rows(condition, previous[0], previous[1].fetch())

    def _iter_chunks(self, condition: Condition, start: int) -> Iterator[tuple[Chunk, list[Example]]]:
        renderer, tokenized_rows = self.make_renderer(condition), self.get_tokenized_rows(condition)
        reference = self.make_renderer(self.reference) if self.reference and self.reference is not condition else None
        for indices in batched(range(start, len(self.rows)), CHUNK_SIZE):
            chunk, examples = [], []
            for index in indices:
                tokens = tokenized_rows[index]
                chunk.append((index, tokens, renderer.render(tokens.answer or tokens.choices[0]).prompt.identity))
                for answer in tokens.continuations:
                    teacher_context = reference.render(answer).ids if reference and answer is tokens.answer else None
                    examples.append(Example(renderer.render(answer).ids, answer.ids, teacher_context))
            yield chunk, examples

    def _build_rows(self, condition: Condition, chunk: Chunk, values: list[np.ndarray]) -> Iterator[Row]:
        run, remaining_values = self.build_run(condition), iter(values)
        for index, tokens, identity in chunk:
            row_values = list(islice(remaining_values, len(tokens.continuations)))
            if not all(np.isfinite(array).all() for array in row_values):
                problem = f"under {condition.name} the log-probabilities are not finite"
                raise UserError(f"{self.rows[index][0]}: {problem}. Check its weights and coefficient.")
            row = self.rows.build_output_row(index, condition)
            scores = build_score_fields(row, tokens, row_values, self.verdict_params)
            yield row | scores | {"run": run | {"identity": identity}}
