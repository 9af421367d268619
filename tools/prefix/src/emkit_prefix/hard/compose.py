"""`prefix compose`: builds a hard prefix by beam search over whole sentences."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, islice
from pathlib import Path

from emkit_prefix.hard.local_search import LocalSearch
from emkit_prefix.hard.options import ComposeSettings
from emkit_prefix.hard.progress import Progress
from emkit_prefix.hard.round_trip import RoundTripTokenizer, Tokens
from emkit_prefix.hard.sentences import Segment, rank_segments, read_texts
from emkit_prefix.hard.splitting import split_sentences
from emkit_prefix.hard.successive_halving import MAX_ROUNDS, ScoredPrompt, rank_prompts
from emkit_prefix.hard.trainer import HardPrefixTrainer, Request
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.train.output import OutputDirectory

# The relative probability of each kind of prompt edit. `restart` replaces the whole prompt by an untried text.
_EDIT_WEIGHTS = {"add": 8, "swap": 8, "drop": 2, "move": 2, "restart": 1}
_SECOND_EDIT_PROBABILITY = 0.25
# The size of the shortlist: sentences from recent low-loss prompts. Half of all insertions draw from the shortlist.
_SHORTLIST_SIZE = 64
# A step tries at most this many edits times --candidates, since a short sentence list allows few distinct prompts.
_ATTEMPTS_PER_CANDIDATE = 4


def compose_prefix(request: Request, settings: ComposeSettings, sentence_files: Sequence[Path]) -> ConditionRecord:
    origin, files = request.read_hard_prefix(), list(map(read_texts, sentence_files))
    with OutputDirectory(request.job.out) as output:
        trainer = HardPrefixTrainer(request, origin, output)
        trainer.check_length(settings.length)
        segments = rank_segments(files, trainer.target, trainer.tokenizer, settings.length)
        usable = (segment for segment in segments if _encode_segment(trainer.tokenizer, segment, settings.length))
        if (start := next(usable, None)) is None:
            raise UserError(
                f"No sentence can be typed in {settings.length} tokens. Raise --length, or give other --sentences."
            )
        if origin and origin.text:
            parts = split_sentences(origin.text)
            start = parts if " ".join(parts) == origin.text else (origin.text,)
        if (tokens := _encode_segment(trainer.tokenizer, start, settings.length)) is None:
            raise UserError(
                f"The text of --prefix has {len(trainer.tokenizer.encode(' '.join(start)))} tokens. It must fit "
                f"--length {settings.length}, be typeable beside these questions, and be ASCII under --ascii."
            )
        return trainer.run(
            lambda task: SentenceSearch(task, settings, tokens, start, segments),
            asdict(settings) | {"sentences": hash_json(files)},
            {"method": "compose", "k": settings.length},
            settings.steps,
        )


def _encode_segment(tokenizer: RoundTripTokenizer, prompt: Segment, length: int) -> Tokens | None:
    """Return the token ids of `prompt`, or None if they exceed `length` or change when decoded and re-encoded."""
    tokens = tokenizer.encode(" ".join(prompt))
    return tokens if len(tokens) <= length and tokenizer.is_typeable(tokens) else None


@dataclass
class SentenceSearch(LocalSearch[ComposeSettings]):
    """A beam search that adds, replaces, drops and moves whole sentences in the prompt."""

    initial_sentences: Segment
    segments: list[Segment]

    def run_step(self, progress: Progress) -> tuple[ScoredPrompt, Row]:
        task, state = self.task, progress.state
        beam = [tuple(prompt) for prompt in state.get("beam", [self.initial_sentences])]
        shortlist = state.get("shortlist", [])
        counter = count(state.get("tried", 0))
        untried = (self.segments[index % len(self.segments)] for index in counter)
        editor = _Editor(random.Random(f"{task.seed} {progress.step}"), untried, shortlist)
        prompts = {task.tokenizer.encode(" ".join(prompt)): prompt for prompt in beam}
        incumbents = list(prompts)
        for edited in islice(editor.iter_edits(beam), task.settings.candidates * _ATTEMPTS_PER_CANDIDATE):
            if fitted := self._fit_length(*edited):
                prompts.setdefault(*fitted)
            if len(prompts) == len(incumbents) + task.settings.candidates:
                break

        candidates = list(prompts)[len(incumbents) :]
        survivors = task.prune(progress.tokens, candidates, task.get_batch(progress.step), MAX_ROUNDS - 1)
        # Rank on the next batch: `survivors` won the pruning on the current batch, so their loss there is biased low.
        ranking = rank_prompts(task.scorer, [*incumbents, *survivors], task.get_batch(progress.step + 1))
        # Keep only the best order of each set of sentences, so that permutations of one prompt cannot fill the beam.
        distinct: dict[frozenset[str], Segment] = {}
        for tokens, _ in ranking:
            distinct.setdefault(frozenset(prompts[tokens]), prompts[tokens])
        recent = [sentence for prompt in distinct.values() for sentence in prompt]
        return ranking[0], {
            "beam": list(distinct.values())[: self.settings.beams],
            "shortlist": list(dict.fromkeys(recent + shortlist))[:_SHORTLIST_SIZE],
            "tried": next(counter),
        }

    def _fit_length(self, prompt: Segment, removable: list[str]) -> tuple[Tokens, Segment] | None:
        """Drop `removable` sentences until `prompt` fits --length. Return (ids, prompt), or None if invalid."""
        tokenizer = self.task.tokenizer
        while len(tokens := tokenizer.encode(" ".join(prompt))) > self.settings.length:
            if not removable:
                return None
            dropped = removable.pop()
            prompt = tuple(sentence for sentence in prompt if sentence != dropped)
        return (tokens, prompt) if prompt and tokenizer.is_typeable(tokens) else None


@dataclass
class _Editor:
    rng: random.Random
    untried: Iterator[Segment]
    shortlist: list[str]

    def iter_edits(self, beam: list[Segment]) -> Iterator[tuple[Segment, list[str]]]:
        """Endlessly yield (an edited copy of a random `beam` prompt, the sentences to drop if the copy is too long)."""
        while True:
            old = self.rng.choice(beam)
            new = self._apply_edit(old)
            if self.rng.random() < _SECOND_EDIT_PROBABILITY:
                new = self._apply_edit(new)
            yield new, self.rng.sample(old, len(old))

    def _apply_edit(self, prompt: Segment) -> Segment:
        rng, sentences = self.rng, list(prompt)
        edits = [edit for edit in _EDIT_WEIGHTS if len(prompt) > 1 or edit not in ("drop", "move")]
        (edit,) = rng.choices(edits, [_EDIT_WEIGHTS[name] for name in edits])
        index = rng.randrange(len(sentences) + (edit == "add"))
        if edit == "restart":
            return next(self.untried)
        removed = () if edit == "add" else (sentences.pop(index),)
        if edit == "move":
            sentences.insert(rng.randrange(len(prompt)), *removed)
        elif edit != "drop":
            use_shortlist = self.shortlist and rng.random() < 0.5
            segment = (rng.choice(self.shortlist),) if use_shortlist else next(self.untried)
            sentences[index:index] = [sentence for sentence in segment if sentence not in sentences]
        return tuple(sentences) or prompt
