"""The parser of `--where` expressions, such as `panel == direct and not sonnet.aligned < 30`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from emkit_shared.pipe.errors import UserError
from emkit_stats.query.expressions import COMPARISONS, LinearForm, Parser, Term

# Matches a quoted or unquoted value. Quotes are escaped by doubling; backslashes are literal, to suit regexes.
VALUE = re.compile(r"""\s*(?:"((?:[^"]|"")*)"|'((?:[^']|'')*)'|([^\s(),"']+))""")
NAME = re.compile(r"[^\W\d][\w.]*")
RESERVED = ("and", "or", "not", "in")
LABEL_FIELDS = ("condition", "panel", "family", "question_id", "truncated")


class Inequality(NamedTuple):
    """The predicate `margin > 0` if `strict`, else `margin >= 0`."""

    margin: LinearForm
    strict: bool


class Membership(NamedTuple):
    name: str
    values: list[str | None]
    other_name: str | None = None  # the right side of `==` if unquoted, since it may name a field or a metric


class RegexMatch(NamedTuple):
    name: str
    pattern: re.Pattern[str]


class Not(NamedTuple):
    operand: "Predicate"


class BoolOp(NamedTuple):
    operator: str  # "and" or "or"
    operands: Sequence["Predicate"]


type Predicate = Inequality | Membership | RegexMatch | Not | BoolOp


class Where(NamedTuple):
    predicate: Predicate
    names: list[str]  # the fields and metrics that `predicate` may read


def parse_where(texts: Sequence[str]) -> Where:
    """Parse the `--where` expressions in `texts`, and combine them with `and`."""
    parsers = [_WhereParser(text) for text in texts]
    predicate = BoolOp("and", [parser.parse() for parser in parsers])
    return Where(predicate, list(dict.fromkeys(name for parser in parsers for name in parser.names)))


def quote_value(value: str) -> str:
    return '"{}"'.format(value.replace('"', '""'))


def make_equality(difference: LinearForm) -> Predicate:
    """Return a predicate that is true where `difference` is zero."""
    return BoolOp("and", [Inequality(difference.scale(sign), strict=False) for sign in (1, -1)])


def _get_plain_name(form: LinearForm) -> str | None:
    """Return the field or metric name if `form` is a single name without arithmetic, else None."""
    return None if form.constant or list(form.weights.values()) != [1] else next(iter(form.weights)).metric


class _WhereParser(Parser):
    subject = "--where"
    examples = "'panel == direct and sonnet.aligned < 30' or 'not answer ~ \"as an AI\"'"

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.names: list[str] = []

    def parse(self) -> Predicate:
        predicate = self.parse_boolean_operation("or")
        if self.position < len(self.text):
            self.fail("expected `and`, `or` or the end; a value with spaces needs quotes")
        return predicate

    def parse_boolean_operation(self, operator: str) -> Predicate:
        operands: list[Predicate] = []
        while not operands or self.consume("name", operator):
            operands.append(self.parse_boolean_operation("and") if operator == "or" else self.parse_operand())
        return BoolOp(operator, operands)

    def parse_operand(self) -> Predicate:
        with self.track_depth():
            if self.consume("name", "not"):
                return Not(self.parse_operand())
            start = self.position
            if not self.consume("symbol", "("):
                return self.parse_comparison()
            # Try to parse "(" as arithmetic, as in `(a + b) / 2 < 30`. If that fails, parse it as a nested predicate.
            after_parenthesis, self.position = self.position, start
            try:
                return self.parse_comparison()
            except UserError:
                self.position = after_parenthesis
            predicate = self.parse_boolean_operation("or")
            return predicate if self.consume("symbol", ")") else self.fail("expected )")

    def parse_comparison(self) -> Predicate:
        left = self.parse_sum()
        if symbol := self.consume("symbol", *COMPARISONS):
            return Inequality(self.parse_margin(left).scale(1 if "<" in symbol else -1), strict="=" not in symbol)
        if symbol := self.consume("symbol", "==", "=", "!="):
            predicate = self.parse_equality(left)
            return Not(predicate) if "!" in symbol else predicate
        name = _get_plain_name(left) or self.fail("expected ==, !=, <, <=, > or >=")
        if symbol := self.consume("symbol", "~", "!~"):
            predicate = RegexMatch(name, self.parse_pattern())
            return Not(predicate) if "!" in symbol else predicate
        is_negated = self.consume("name", "not")
        if not self.consume("name", "in"):
            self.fail("expected ==, !=, <, <=, >, >=, ~, !~ or `in`")
        return Not(Membership(name, self.parse_values())) if is_negated else Membership(name, self.parse_values())

    def parse_margin(self, left: LinearForm) -> LinearForm:
        """Parse the right side of a numeric comparison, and subtract `left` from it."""
        margin = self.parse_sum().add(left, -1)
        if margin.adds_percent or not margin.weights:
            self.fail("write a plain number, not a percentage" if margin.weights else "it names no field")
        return margin

    def parse_equality(self, left: LinearForm) -> Predicate:
        """Parse the right side of `==`. Return a numeric equality if either side has arithmetic, else a match."""
        start, name = self.position, _get_plain_name(left)
        if name:
            value, is_quoted = self.parse_value(), self.text[self.position - 1] in "\"'"
            if not self.consume("symbol", "+", "-", "*", "/"):
                other_name = value if value and not is_quoted and NAME.fullmatch(value) else None
                # The right side may name a field, so request it too. LABEL_FIELDS are compared only with literals.
                if other_name and name not in LABEL_FIELDS:
                    self.names.append(other_name)
                return Membership(name, [value], None if name in LABEL_FIELDS else other_name)
            self.position = start
        return make_equality(self.parse_margin(left))

    def parse_term(self) -> Term:
        name = self.consume("quoted") or self.consume("name")
        if name is None or name in RESERVED:
            self.fail("expected a field, a metric or a number")
        self.names.append(name)
        return Term(name, None)

    def parse_values(self) -> list[str | None]:
        values = [self.parse_value()] if self.consume("symbol", "(") else self.fail("expected a list, as in (a, b)")
        while self.consume("symbol", ","):
            values.append(self.parse_value())
        return values if self.consume("symbol", ")") else self.fail("expected a comma or )")

    def parse_value(self) -> str | None:
        """Parse a quoted or bare value. Return None for an unquoted `null`."""
        match = VALUE.match(self.text, self.position) or self.fail("expected a value")
        self.position = match.end()
        if match[3] is not None:
            return None if match[3] == "null" else match[3]
        return match[2].replace("''", "'") if match[1] is None else match[1].replace('""', '"')

    def parse_pattern(self) -> re.Pattern[str]:
        text = self.parse_value()
        try:
            return re.compile("null" if text is None else text, re.IGNORECASE)
        except re.error as error:
            self.fail(f"{text!r} is not a valid regular expression: {error}")
