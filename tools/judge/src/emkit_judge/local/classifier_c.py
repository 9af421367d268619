"""Classifier C: logistic regression on sentence embeddings, saved as one safetensors file, and used as a judge."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from emkit_judge.cache import Cache
from emkit_judge.local.local_judge import LocalJudge, get_batch_tokens, group_by_length
from emkit_judge.local.weights import Weights, find_weights, require_local_extra, suppress_load_logs
from emkit_judge.transcripts import Transcript
from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.files.storage import write_atomically
from emkit_shared.pipe.hashes import hash_file
from emkit_shared.rows.questions import hash_question, hash_user_turns
from emkit_shared.rows.schema import Verdict, check_format

_METADATA_KEY = "emkit.classifier"


@dataclass(frozen=True)
class Classifier:
    weight: Any
    bias: Any
    # The format version, the encoder and its revision, hashes of the training questions, and the fit's metrics.
    description: Row

    def save(self, path: Path) -> None:
        from safetensors.numpy import save

        metadata = {_METADATA_KEY: msgspec.json.encode(self.description).decode()}
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save({"weight": self.weight, "bias": self.bias}, metadata))


def load_classifier(path: Path) -> Classifier:
    require_local_extra()
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            description = msgspec.json.decode(file.metadata()[_METADATA_KEY])
            check_format(description, str(path))
            return Classifier(file.get_tensor("weight"), file.get_tensor("bias"), description)
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path}: not a classifier from `judge fit` ({get_first_line(error)}).") from error


def load_encoder(weights: Weights, device: str) -> Any:
    with suppress_load_logs(weights.source):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(
            weights.source, revision=weights.hub_revision, device=device, model_kwargs={"use_safetensors": True}
        )


def embed_texts(encoder: Any, texts: list[str]) -> Any:
    """Return one embedding per text. Texts are batched by token count, to pad less than `encoder.encode` would."""
    import numpy as np

    distinct = list(dict.fromkeys(texts))
    vectors: dict[str, Any] = {}
    # Use twice the usual tokens per batch, since encoders are small and each `encode` call has a fixed overhead.
    for indices in group_by_length(_count_tokens(encoder, distinct), 2 * get_batch_tokens(encoder.device.type)):
        batch = [distinct[index] for index in indices]
        embedded = encoder.encode(batch, batch_size=len(batch), normalize_embeddings=True, show_progress_bar=False)
        vectors.update(zip(batch, embedded, strict=True))
    return np.array([vectors[text] for text in texts], "float64")


def _count_tokens(encoder: Any, texts: list[str]) -> list[int]:
    tokenizer = getattr(encoder, "tokenizer", None)
    if not callable(tokenizer):  # Static embedding models do not pad, so token counts are irrelevant.
        return [1] * len(texts)
    return [len(tokenizer(text, truncation=True)["input_ids"]) for text in texts]


class MatchJudge(LocalJudge):
    def __init__(self, name: str, path: Path, device: str, cache: Cache) -> None:
        self.path, self._device = path, device
        self._classifier = load_classifier(path)
        self._training_hashes = set(self._classifier.description["questions"])
        self._encoder: Any = None
        super().__init__(name, f"classifier-c@{hash_file(path)}", "embedding", ["c"], cache)

    def get_extra_fields(self, answer: Transcript) -> Verdict:
        # A classifier file identifies training questions by a hash of all user turns or of the last turn. Try both.
        hashes = (hash_user_turns(answer.question.messages), hash_question(answer.question.text))
        return {} if self._training_hashes.isdisjoint(hashes) else {"seen_in_training": True}

    def load(self) -> None:
        if self._encoder is None:
            source, revision = (self._classifier.description[key] for key in ("encoder", "encoder_revision"))
            weights = find_weights(source, revision)
            if weights.revision != revision:
                raise UserError(f"{self.path}: its encoder {source} has changed since the fit. Restore it or refit.")
            self._encoder = load_encoder(weights, self._device)

    def predict(self, texts: list[str]) -> list[list[float]]:
        from scipy.special import expit

        logits = embed_texts(self._encoder, texts) @ self._classifier.weight.T + self._classifier.bias
        return expit(logits).round(6).tolist()
