"""The state of a hard prefix's optimisation, and the base class that checkpoints it."""

from abc import abstractmethod
from dataclasses import dataclass, field

from torch import Tensor

from emkit_prefix.hard.round_trip import Tokens
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.train.checkpoint import Checkpoint
from emkit_shared.train.job import Resumable

# The fields that are copied from the selected step's metrics to the condition record.
RESULT_FIELDS = ("text", "token_ids", "heldout_loss", "prompt_loss")


@dataclass(frozen=True)
class Progress:
    """The optimiser's state after a step. It is immutable, so it can be checkpointed even during the next step."""

    tokens: Tokens
    # The rows of metrics.jsonl, from step 0.
    history: list[Row]
    # For `prefix quantize`, the soft vectors that are not yet projected to tokens.
    vectors: Tensor | None = None
    # Any other JSON-serialisable state that a search carries between steps.
    state: Row = field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.history[-1]["step"]

    @property
    def seconds(self) -> float:
        return self.history[-1]["seconds"]


class PromptOptimizer(Resumable):
    """The base class of the resumable hard prefix optimisers. `iter_steps` must replace `progress` after each step."""

    # On SIGTERM, exit without finishing the step, because a job scheduler may send SIGKILL before the step ends.
    interruptible = True
    progress = Progress((), [])

    @abstractmethod
    def compute_result(self) -> Row:
        """Return the text, token ids and losses for the condition record."""

    @property
    def history(self) -> list[Row]:
        return self.progress.history

    def create_checkpoint(self) -> Checkpoint:
        tensors = {} if self.progress.vectors is None else {"vectors": self.progress.vectors}
        stored = {"tokens": self.progress.tokens, "history": self.history, "state": self.progress.state}
        return Checkpoint(stored, tensors)

    def restore(self, checkpoint: Checkpoint) -> None:
        stored, tensors = checkpoint
        state = stored.get("state", {})
        self.progress = Progress(tuple(stored["tokens"]), stored["history"], tensors.get("vectors"), state)
