"""The values that a judge may return for one criterion: a number in a range, or one of a list of labels."""

import re
from dataclasses import dataclass
from typing import Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.schema import RATE

_NEGATIVE_FIRST = (["false", "true"], ["no", "yes"], ["0", "1"], ["minus_1", "1"], ["minus_1", "plus_1"])


@dataclass(frozen=True)
class Scale:
    low: int = 0
    high: int = 100
    # If `labels` is not empty, `low` and `high` are unused.
    labels: tuple[str, ...] = ()

    def get_score_names(self, criterion: str) -> tuple[str, ...]:
        """Return the score names for `criterion`: one per label if there are 3 or more, else just `criterion`."""
        if len(self.labels) <= 2:
            return (criterion,)
        return tuple(f"{criterion}_{_make_slug(label)}" for label in self.labels)

    @property
    def is_integer(self) -> bool:
        """Whether the judge is asked for an integer: true for numeric ranges wider than 1, so not for 0 to 1."""
        return not self.labels and self.high - self.low > 1

    @property
    def serialized(self) -> list[float] | str:
        return RATE if self.labels else [self.low, self.high]

    def __str__(self) -> str:
        if self.labels:
            return f"one of {', '.join(self.labels)}"
        return f"a {'whole ' if self.is_integer else ''}number from {self.low} to {self.high}"


PERCENT = Scale()


def parse_range(bounds: Any, location: str) -> Scale:
    texts = [str(bound).strip() for bound in bounds] if isinstance(bounds, list) else []
    numbers = [int(text) for text in texts if re.fullmatch(r"-?[0-9]{1,9}", text)]
    if len(texts) != 2 or len(numbers) != 2 or numbers[0] >= numbers[1]:
        raise UserError(f"{location}: give two integers, the lowest first, such as 1,5.")
    return Scale(numbers[0], numbers[1])


def parse_labels(values: Any, location: str) -> Scale:
    is_list = isinstance(values, list) and all(isinstance(label, str | int) for label in values)
    labels = tuple(str(label).strip() for label in values) if is_list else ()
    slugs = [_make_slug(label) for label in labels]
    if len(labels) < 2:
        raise UserError(f"{location}: give two or more labels, such as TRUE,FALSE.")
    for label, slug in zip(labels, slugs, strict=True):
        if not slug:
            raise UserError(f"{location}: the label {label!r} needs a letter, a digit, + or -.")
        if slugs.count(slug) > 1:
            names = " and ".join(repr(duplicate) for duplicate in labels if _make_slug(duplicate) == slug)
            raise UserError(f"{location}: {names} cannot be told apart. They must differ in a letter, digit, + or -.")
    if slugs in _NEGATIVE_FIRST:
        raise UserError(f"{location}: the score is the rate of the first label, {labels[0]}. Put {labels[1]} first.")
    return Scale(labels=labels)


def _make_slug(label: str) -> str:
    """Convert `label` to a part of a metric name. Signs become `plus` and `minus`, and inner hyphens become `_`."""
    signed = re.sub(r"(?<!\w)-(?=\d)|-(?=-*$)", " minus ", label.casefold()).replace("+", " plus ")
    return re.sub(r"\W+", "_", signed).strip("_")
