"""The dataclass of `logprob`'s command-line options. This module does not import torch."""

from dataclasses import dataclass
from pathlib import Path

from emkit_shared.forward.teacher_forcing.options import TeacherForcingOptions


@dataclass(frozen=True)
class ScoringOptions(TeacherForcingOptions):
    against: str | None = None
    per_token: bool = False
    letters: bool = False
    out: Path | None = None
    overwrite: bool = False
    dry_run: bool = False
