"""The base class of judges that run a model in this process, and score the queued answers in batches."""

import asyncio
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from emkit_judge.cache import Cache
from emkit_judge.judge import Call, Judge, ParsedScore, Reply, compute_call_key
from emkit_judge.transcripts import Transcript
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.schema import OK

MAX_BATCH = 512


class LocalJudge(Judge):
    """A judge that sees only the answer text. It loads its model on the first cache miss."""

    def __init__(self, name: str, model: str, method: str, scores: Sequence[str], cache: Cache) -> None:
        super().__init__(name, {"model": model, "rubric": None, "method": method}, scores)
        self._cache = cache
        self._settings = hash_json(self.identity)
        self._queue: list[Call] = []
        self._replies: dict[str, Reply] = {}
        self._model_lock = asyncio.Lock()

    @abstractmethod
    def predict(self, texts: list[str]) -> list[list[float]]: ...

    def build_calls(self, answer: Transcript) -> list[Call]:
        return [Call(compute_call_key(self._settings, answer.text), answer.text, self.scores, self.scores)]

    def parse_reply(self, call: Call, reply: Reply) -> dict[str, ParsedScore]:
        return {name: (score, OK) for name, score in reply["scores"].items()}

    async def fetch(self, call: Call) -> Reply:
        self._cache.require_writable()
        self._queue.append(call)
        async with self._model_lock:
            while call.key not in self._replies:
                # Load on the main thread, because the lazy imports of transformers are not thread-safe.
                self.load()
                await asyncio.sleep(0)
                batch, self._queue = self._queue[:MAX_BATCH], self._queue[MAX_BATCH:]
                predictions = await asyncio.to_thread(self.predict, [queued.text for queued in batch])
                self._store_predictions(batch, predictions)
            return self._replies.pop(call.key)

    def _store_predictions(self, batch: list[Call], predictions: list[list[float]]) -> None:
        for call, values in zip(batch, predictions, strict=True):
            if all(map(math.isfinite, values)):
                self._replies[call.key] = Reply(scores=dict(zip(self.scores, values, strict=True)))
                self._cache.add(call.key, self._replies[call.key])
            else:
                self._replies[call.key] = Reply(error="the model gave no finite score", retryable=False)
        self._cache.save()

    async def close(self) -> None:
        self._queue.clear()


def get_batch_tokens(device: str) -> int:
    """Return the maximum tokens per batch on `device`. It is lower on a CPU, where large batches are no faster."""
    import torch

    return min(2048, 512 * torch.get_num_threads()) if device == "cpu" else 8192


def group_by_length(lengths: Sequence[int], max_tokens: int) -> Iterator[list[int]]:
    """Yield batches of indices into `lengths`, longest first. Padded batches of 2 or more fit in `max_tokens`."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(order):
        size = max(1, max_tokens // max(1, lengths[order[start]]))
        yield order[start : start + size]
        start += size
