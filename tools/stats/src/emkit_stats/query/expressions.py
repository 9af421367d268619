"""Parsing a gate's criteria, such as `sonnet.aligned <= teacher + 0.3 * (base - teacher)`, into linear forms."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

from emkit_shared.pipe.errors import UserError

# Comparisons round to this many decimal places, so that floating-point error cannot break a tie with a threshold.
DIGITS = 10
MAX_CHARACTERS = 2000
MAX_DEPTH = 50
COMPARISONS = ("<=", "<", ">=", ">")
TOKEN = re.compile(
    r"""\s*(?:
      (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?%?)(?![\w.])
    | (?P<name>\w[\w.-]*)
    | "(?P<quoted>[^"]+)"
    | \[(?P<condition>[^\[\]]+)\]
    | (?P<symbol>[<>=!]=|!~|[-+*/()<>=~,])
    )""",
    re.VERBOSE,
)


class Term(NamedTuple):
    """The mean of `metric` in `condition`. A `condition` of None stands for the condition under test."""

    metric: str
    condition: str | None


@dataclass(frozen=True)
class LinearForm:
    constant: float
    weights: dict[Term, float]
    # Whether `constant` includes a percentage, as in `+ 5%`. A percentage that multiplies a metric does not count.
    adds_percent: bool = False

    def add(self, other: "LinearForm", factor: float = 1) -> "LinearForm":
        added = {term: self.weights.get(term, 0) + factor * weight for term, weight in other.weights.items()}
        adds_percent = self.adds_percent or other.adds_percent
        return LinearForm(self.constant + factor * other.constant, self.weights | added, adds_percent)

    def scale(self, factor: float) -> "LinearForm":
        return LinearForm(0, {}).add(self, factor)


@dataclass(frozen=True)
class Criterion:
    text: str
    margins: tuple[LinearForm, ...]  # the criterion passes if all of these are >= 0; `a <= b` gives `b - a`
    strict: bool  # true for < and >, which fail if the two sides are equal

    @property
    def terms(self) -> list[Term]:
        return list(dict.fromkeys(term for margin in self.margins for term in margin.weights))

    @cached_property
    def is_relative(self) -> bool:
        """Whether the criterion refers to a condition other than the one under test."""
        return any(term.condition is not None for term in self.terms)


def parse_criterion(text: str) -> Criterion:
    return _CriterionParser(text).parse()


class Parser(ABC):
    """Base class of the gate-criterion and `--where` parsers. It tokenizes text and parses linear arithmetic."""

    subject: str
    examples: str

    def __init__(self, text: str) -> None:
        self.text, self.position, self.depth = text.strip(), 0, 0
        if len(self.text) > MAX_CHARACTERS:
            raise UserError(f"Cannot read {self.subject} {self.text[:40]!r}...: over {MAX_CHARACTERS:,} characters.")

    @abstractmethod
    def parse_term(self) -> Term: ...

    def parse_sum(self) -> LinearForm:
        total = self.parse_product()
        while sign := self.consume("symbol", "+", "-"):
            total = total.add(self.parse_product(), 1 if sign == "+" else -1)
        return total

    def parse_product(self) -> LinearForm:
        result = self.parse_factor()
        while operator := self.consume("symbol", "*", "/"):
            other = self.parse_factor()
            if operator == "*" and not result.weights:
                result, other = other, result
            if other.weights:
                self.fail("a metric can be multiplied or divided only by a number")
            if operator == "/" and other.constant == 0:
                self.fail("division by zero")
            result = result.scale(other.constant if operator == "*" else 1 / other.constant)
        return result

    def parse_factor(self) -> LinearForm:
        if symbol := self.consume("symbol", "(", "-", "+"):
            with self.track_depth():
                inner = self.parse_sum() if symbol == "(" else self.parse_factor().scale(-1 if symbol == "-" else 1)
            if symbol == "(" and not self.consume("symbol", ")"):
                self.fail("expected )")
            return inner
        if number := self.consume("number"):
            value = float(number.rstrip("%")) / (100 if number.endswith("%") else 1)
            if not math.isfinite(value):
                self.fail("a number is too large")
            return LinearForm(value, {}, number.endswith("%"))
        return LinearForm(0, {self.parse_term(): 1})

    @contextmanager
    def track_depth(self) -> Iterator[None]:
        if self.depth == MAX_DEPTH:
            self.fail(f"nested more than {MAX_DEPTH} levels deep")
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    def consume(self, kind: str, *allowed: str) -> str | None:
        """Consume and return the next token if it has type `kind` and is in `allowed` (if any); else return None."""
        token = TOKEN.match(self.text, self.position)
        if token is None or token[kind] is None or (allowed and token[kind] not in allowed):
            return None
        self.position = token.end()
        return token[kind]

    def fail(self, problem: str) -> NoReturn:
        raise UserError(
            f"Cannot read {self.subject} {self.text!r}: {problem} (after character {self.position}). "
            f"Write it like {self.examples}."
        )


class _CriterionParser(Parser):
    subject = "the criterion"
    examples = "'sonnet.aligned <= 35' or 'sonnet.aligned <= teacher + 5'"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.left_metrics: set[str] = set()
        self.is_right_side = False

    def parse(self) -> Criterion:
        left = self.parse_sum()
        self.is_right_side = True
        margins: tuple[LinearForm, ...]
        if comparison := self.consume("symbol", *COMPARISONS):
            margins = (self.parse_sum().add(left, -1).scale(1 if "<" in comparison else -1),)
        elif self.consume("name", "within"):
            tolerance = self.parse_sum()
            if not self.consume("name", "of"):
                self.fail("expected `of`")
            self.consume("name", "the")
            distance = left.add(self.parse_sum(), -1)
            margins = (tolerance.add(distance, -1), tolerance.add(distance))
        else:
            self.fail("expected <=, <, >=, > or `within`")
        if self.position < len(self.text):
            self.fail("expected the end")
        for margin in margins:
            if not all(abs(number) < 1e50 for number in (margin.constant, *margin.weights.values())):
                self.fail("a number is too large")
            if not any(weight and term.condition is None for term, weight in margin.weights.items()):
                self.fail("it does not depend on a metric of the condition under test")
        return Criterion(self.text, margins, strict=comparison in ("<", ">"))

    def parse_term(self) -> Term:
        quoted = self.consume("quoted")
        metric = quoted or self.consume("name")
        condition = self.consume("condition")
        if metric and not (condition or quoted) and self.is_right_side and "." not in metric:
            metric, condition = None, metric
        if metric:
            if not self.is_right_side:
                self.left_metrics.add(metric)
            return Term(metric, condition)
        if condition is None:
            self.fail("expected a number, a metric or a condition")
        if len(self.left_metrics) != 1:
            self.fail(f"say which metric of {condition!r} is meant, as in sonnet.aligned[{condition}]")
        return Term(next(iter(self.left_metrics)), condition)
