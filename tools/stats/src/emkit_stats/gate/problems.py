"""The failed preconditions that make a gate's verdict `indeterminate`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum, auto

from emkit_stats.groups.group import Group
from emkit_stats.inference.types import UNBOUNDED, Scale
from emkit_stats.table.settings import Settings


class ProblemCode(StrEnum):
    MISSING_CONDITION = auto()
    MISSING_METRIC = auto()
    INCOMPLETE = auto()
    NO_SCORES = auto()
    LOST_SCORES = auto()
    REFUSALS = auto()
    FILTERED_OUT = auto()
    FEW_SHARED_QUESTIONS = auto()
    JUDGE_NOT_PINNED = auto()
    JUDGES_DIFFER = auto()
    SHARED_ROWS = auto()
    THRESHOLD_OUT_OF_RANGE = auto()
    CONFOUND = auto()
    BASE_PASSES = auto()


@dataclass
class Problem:
    """A failed gate precondition. Verdict rows include its positional fields; the others only format its message."""

    code: ProblemCode
    condition: str | None = None
    metric: str | None = None
    judge: str | None = None
    setting: str | None = None
    _: KW_ONLY
    groups: Sequence[Group] = ()
    count: int = 0  # the number of affected answers or questions, out of `total`
    total: int = 0
    conflicts: Settings = field(default_factory=dict)  # the differing values, by setting name
    expression: str = ""  # the criterion's text, or for code FILTERED_OUT the name of the score that --where tests
    scale: Scale = UNBOUNDED
    passes: bool = False  # True if the base passes (code BASE_PASSES) or every score passes (THRESHOLD_OUT_OF_RANGE)
