"""Feeding tokenised answers to a `StateReader` under a condition, in chunks of bounded size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from math import ceil
from typing import NamedTuple

import numpy as np
from torch import Tensor

from emkit_probe.states.reader import StateReader, make_example
from emkit_shared.chat.answer_codec import get_prefill_revision, get_trailing_spaces
from emkit_shared.conditions.condition import Condition
from emkit_shared.forward.teacher_forcing.answer_tokens import PromptRenderer, TokenizedAnswer, tokenize_answers
from emkit_shared.forward.teacher_forcing.rows import InputRows
from emkit_shared.forward.teacher_forcing.runs import load_model
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import show_progress
from emkit_shared.rows.questions import Question, identify_question

CHUNK_SIZE = 256


class PromptSummary(NamedTuple):
    max_length: int
    answer_token_count: int
    # "on" if any prompt has the identity sentence, and otherwise "off".
    identity: str


class AnswerSet:
    """Tokenised answers to run the model on, sorted by question so that a batch computes each prompt only once."""

    def __init__(
        self,
        rows: InputRows,
        row_indices: Iterable[int],
        source: ModelSource,
        conditions: Sequence[Condition],
        inherit_identity: bool = False,
    ) -> None:
        """Tokenise the answers at `row_indices`, with the chat template of `conditions[0]`.

        With `inherit_identity`, each prompt uses the --identity setting that its answer was sampled with.
        """
        self._source = source
        # Holds (answer, needs_opening). If the flag is set, the template tokens that open an answer join the prompt.
        self._answers = Spool[tuple[TokenizedAnswer, bool]](tuple[TokenizedAnswer, bool])
        chat = conditions[0].make_chat(source)
        prefills = {condition.additions.prefill for condition in conditions}
        shared_prefill = prefills.pop() if len(prefills) == 1 else None
        self._reasoning = chat.codec.markers.reasoning
        end_ids, revisions = source.get_end_ids(chat), set[str]()
        # Tokenise in input order, not sorted order, so that an error or warning names the first affected row.
        keys = np.fromiter((_get_sort_key(rows, index) for index in sorted(row_indices)), np.dtype((np.int64, 3)))
        self._run_order = np.lexsort(keys.T[::-1])
        # Questions are numbered from 0 in the order of their hashes, which is unrelated to their text.
        self.question_indices = np.unique(keys[:, 0], return_inverse=True)[1]
        self.is_empty = np.zeros(len(keys), bool)
        selected_rows = (rows[int(index)] for index in keys[:, 2])
        for index, (checked, answer) in enumerate(tokenize_answers(selected_rows, source, chat, shared_prefill)):
            if answer.ids and answer.ids[-1] in end_ids:
                answer.ids.pop()
            opening_length = None if answer.has_thinking else answer.count_opening_ids(chat)
            answer.ids = answer.ids[opening_length:]
            if inherit_identity and checked.run.identity in ("on", "off"):
                answer.identity = checked.run.identity
            revisions.update(get_prefill_revision([answer.prefill]), ["retokenized"] * answer.is_retokenized)
            self._answers.append((answer, opening_length is not None))
            self.is_empty[index] = not answer.ids
        self.nonempty_count = len(self) - int(self.is_empty.sum())
        # Tags added to the job id if older releases tokenised these answers differently, so their output is not reused.
        self.revisions = sorted(revisions)

    def __len__(self) -> int:
        return len(self._answers)

    def summarize_prompts(self, condition: Condition) -> PromptSummary:
        """Return the maximum sequence length, total answer tokens and identity setting. Raise on an invalid prompt."""
        max_length, token_count, identities = 0, 0, set()
        for answer, _, length, identity in self._iter_prompts(condition):
            max_length, token_count = max(max_length, length), token_count + len(answer.ids)
            identities.add(identity)
        return PromptSummary(max_length, token_count, "on" if "on" in identities else "off")

    def iter_states(self, reader: StateReader, condition: Condition) -> Iterator[tuple[list[int], Tensor]]:
        """Yield (answer indices, their hidden states under `condition`) for each chunk of answers."""
        vectors = None if condition.vectors is None else condition.vectors.to(reader.device)
        chunk_size = ceil(len(self) / ceil(len(self) / CHUNK_SIZE))
        examples = (make_example(prompt_ids, answer.ids) for answer, prompt_ids, *_ in self._iter_prompts(condition))
        chunks = zip(batched(map(int, self._run_order), chunk_size), batched(examples, chunk_size), strict=True)
        with condition.attach_adapter(reader.model), show_progress(condition.name, len(self)) as advance:
            for indices, chunk in chunks:
                yield list(indices), reader.read(chunk, vectors, condition.steering)
                advance(len(chunk))

    def _iter_prompts(self, condition: Condition) -> Iterator[tuple[TokenizedAnswer, np.ndarray, int, str]]:
        """Yield (answer, prompt token ids, total token count, identity setting) per answer, sorted by question."""
        chat = condition.make_chat(self._source)
        renderer = PromptRenderer(self._source, condition, chat)
        for answer, needs_opening in map(self._answers.__getitem__, map(int, self._run_order)):
            prompt, ids, ids_with_opening = renderer.render(answer)
            if prompt.prefill and answer.has_thinking:
                raise UserError(f"{answer.location}: the answer has thinking, but {condition.name} has a prefill.")
            if get_trailing_spaces(prompt.prefill) != get_trailing_spaces(answer.prefill):
                raise UserError(
                    f"The prefill of {condition.name} ends with a space, which would start its answers and not those "
                    "of the other conditions. Move the space to the start of each row's 'answer'."
                )
            if answer.ids and not needs_opening and chat.codec.markers.reasoning != self._reasoning:
                raise UserError(
                    f"{answer.location}: {condition.name} and the base use different thinking markers, so they cannot "
                    "read the same tokens. Set --thinking, --no-thinking or --template for all."
                )
            prompt_ids = ids_with_opening if needs_opening else ids
            yield answer, prompt_ids, renderer.measure_sequence(prompt_ids, answer), prompt.identity


def describe_condition(condition: Condition, source: ModelSource) -> Row:
    """Return `condition`'s settings for output metadata. A default `template` is omitted to keep old job ids valid."""
    chat = condition.make_chat(source)
    is_default = condition.template is None and chat.training_hash == hash_json(chat.template.source)
    template = {} if is_default else {"template": chat.training_hash}
    return condition.treatment | {"thinking": condition.thinking} | template


def load_reader(source: ModelSource, summaries: Sequence[PromptSummary], compiled: bool | None) -> StateReader:
    model, compiled = load_model(source, sum(summary.answer_token_count for summary in summaries), compiled)
    return StateReader(model, max(summary.max_length for summary in summaries), compiled)


def check_finite(total: Tensor, condition: Condition) -> None:
    if not total.isfinite().all():
        raise UserError(f"Under {condition.name} the hidden states are not finite. Check its weights and coefficient.")


def _get_sort_key(rows: InputRows, index: int) -> tuple[int, int, int]:
    """Return (question hash, conversation hash, `index`), with the hashes truncated to fit in int64."""
    location, row = rows[index]
    question = Question.from_row(row, location)
    return int(hash_json(identify_question(question))[:15], 16), int(hash_json(question.messages)[:15], 16), index
