"""Tests of `parse_number`, the number parser that all tools share."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emkit_shared.pipe.numbers import parse_number


@given(st.integers(-(2**64), 2**64) | st.floats(allow_nan=False, allow_infinity=False))
def test_parse_number_recovers_the_value_and_type_from_the_repr_of_a_number(number):
    parsed = parse_number(f" {number!r} ")
    assert (parsed, type(parsed)) == (number, type(number))


@pytest.mark.parametrize("value", ["1_0", "nan", "inf", "1e999", "0x10", "1,234", "1,2,3", "", True, None, 10**400])
def test_parse_number_returns_none_for_non_numeric_or_ambiguous_values(value):
    assert parse_number(value) is None


def test_parse_number_reads_a_comma_as_a_decimal_point():
    assert [parse_number(text) for text in ("0,5", "0,125", "-1,5e2")] == [0.5, 0.125, -150]
    assert parse_number("1,234", allow_ambiguous_comma=True) == 1.234
