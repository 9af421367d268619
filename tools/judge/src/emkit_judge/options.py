"""The options of the `judge` command. Each field is documented in the help text of its flag."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from emkit_shared.pipe.fields import InputPaths


@dataclass(frozen=True)
class JudgeOptions:
    files: InputPaths
    judges: Sequence[str]
    rubric: str | None
    trait: str | None
    labels: Sequence[str]
    scale: Sequence[str]
    method: str | None
    catalog: Path | None
    out: Path | None
    overwrite: bool
    check: bool
    batch: bool
    lost_batch: str | None
    max_cost: float | None
    dry_run: bool
    assume_answers: int
    concurrency: int
    retries: int
    timeout: float
    retry_failed: bool
    judge_device: str
