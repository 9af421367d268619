"""The loop of `prefix search` and `prefix compose`: improve a prompt until the step limit or the time limit."""

import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from emkit_prefix.hard.options import ComposeSettings, SearchSettings
from emkit_prefix.hard.progress import RESULT_FIELDS, Progress, PromptOptimizer
from emkit_prefix.hard.round_trip import Tokens
from emkit_prefix.hard.successive_halving import ScoredPrompt
from emkit_prefix.hard.task import Task
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice, show_progress


@dataclass
class LocalSearch[Settings: SearchSettings | ComposeSettings](PromptOptimizer):
    task: Task
    settings: Settings
    initial_tokens: Tokens

    @abstractmethod
    def run_step(self, progress: Progress) -> tuple[ScoredPrompt, Row]:
        """Return (next prompt, search state). Derive any randomness from `progress`: checkpoints store no RNG state."""

    def iter_steps(self) -> Iterator[None]:
        if not self.history:
            tokens = self.initial_tokens
            self.progress = Progress(tokens, [{"step": 0, "seconds": 0.0, "loss": None} | self._evaluate(tokens)])
            yield
        start_time = time.monotonic() - self.progress.seconds
        with show_progress("Searching", self.settings.steps, self.progress.step) as advance_bar:
            while not self._is_finished(self.progress.step, self.progress.seconds):
                (tokens, loss), state = self.run_step(self.progress)
                step, seconds = self.progress.step + 1, round(time.monotonic() - start_time, 3)
                row: Row = {"step": step, "seconds": seconds, "loss": loss}
                if step % self.settings.eval_every == 0 or self._is_finished(step, seconds):
                    row |= self._evaluate(tokens)
                    print_notice(f"Step {step}: held-out loss {row['heldout_loss']:.4f}: {row['text']}")
                self.progress = Progress(tokens, [*self.history, row], state=state)
                yield
                advance_bar(1)

    def compute_result(self) -> Row:
        """Return the best prompt's text and losses. Rank by training loss, so that held-out loss stays unbiased."""
        task, is_typeable = self.task, self.task.tokenizer.is_typeable

        def compute_objective(row: Row) -> float:
            # Rows restored from an older checkpoint may have no `training_loss`.
            loss = row.get("training_loss") or task.compute_training_loss(tuple(row["token_ids"]))
            return loss + task.settings.fluency * row["prompt_loss"]

        evaluated = [row for row in self.history if "heldout_loss" in row]
        ranked = sorted(evaluated, key=compute_objective)
        best = next((row for row in ranked if is_typeable(tuple(row["token_ids"]), all_questions=True)), ranked[0])
        result = {name: best[name] for name in RESULT_FIELDS}
        return result | {"initial_heldout_loss": evaluated[0]["heldout_loss"], "kept_step": best["step"]}

    def _evaluate(self, tokens: Tokens) -> Row:
        return {"training_loss": self.task.compute_training_loss(tokens)} | self.task.evaluate(tokens)

    def _is_finished(self, step: int, seconds: float) -> bool:
        minutes = self.settings.max_minutes
        return step >= self.settings.steps or (minutes is not None and seconds >= 60 * minutes)
