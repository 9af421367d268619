"""Loading a job's model, and describing the job in the `run` field of its rows."""

from typing import Any

from emkit_shared.forward.runners import should_compile
from emkit_shared.model.content_hashes import get_content_hashes
from emkit_shared.model.source import ModelSource
from emkit_shared.model.split_job import broadcast_model_source
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.identity import build_job_id


def load_model(source: ModelSource, token_count: int, compiled: bool | None) -> tuple[Any, bool]:
    """Return (model, whether to compile it). If `compiled` is None, compile only if `token_count` is large enough."""
    broadcast_model_source(source)
    compiled = should_compile(source.config, token_count, with_gradient=False) if compiled is None else compiled
    return source.load(), compiled


def describe_model(source: ModelSource, **extra_hashes: str) -> Row:
    return {"model": source.name, "weights": source.weights_hash, **extra_hashes, "dtype": source.precision}


def describe_job(source: ModelSource, settings: list[Any], **counts: int) -> Row:
    """Return fields for a row's `run`: the model's file hashes, a job id from those and `settings`, and `counts`."""
    hashes = get_content_hashes(source)
    return hashes | {"job": build_job_id(hash_json(settings), *hashes.values()), **counts}
