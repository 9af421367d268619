from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from commands import get_error
from emkit_shared.pipe.errors import UserError
from emkit_stats.query.expressions import Term, parse_criterion

TESTED_TERM = Term("j.aligned", None)
ATOMS = {
    "teacher": Term("j.aligned", "teacher"),
    "base-identity-off": Term("j.aligned", "base-identity-off"),
    "[run 2.1]": Term("j.aligned", "run 2.1"),
    "gpt-4.1.aligned[teacher]": Term("gpt-4.1.aligned", "teacher"),
    "match.c": Term("match.c", None),
    '"org/model.c"': Term("org/model.c", None),
}
VALUES = {term: Fraction(7 * index + 3, 4) for index, term in enumerate([TESTED_TERM, *ATOMS.values()])}

# Each strategy below generates pairs of (expression text, the expression's exact value).
numbers = st.integers(1, 400).map(lambda count: (str(count / 8), Fraction(count, 8)))
atoms = numbers | st.sampled_from([(text, VALUES[term]) for text, term in ATOMS.items()])
expressions = st.recursive(
    atoms,
    lambda inner: st.one_of(
        st.builds(lambda a, b: (f"{a[0]} + {b[0]}", a[1] + b[1]), inner, inner),
        st.builds(lambda a, b: (f"{a[0]} - ({b[0]})", a[1] - b[1]), inner, inner),
        st.builds(lambda a, n, b: (f"{a[0]} - {n[0]}*({b[0]})", a[1] - n[1] * b[1]), inner, numbers, inner),
        st.builds(lambda a, n, m: (f"({a[0]}) / {n[0]} * {m[0]}", a[1] / n[1] * m[1]), inner, numbers, numbers),
        st.builds(lambda a: (f"-({a[0]})", -a[1]), inner),
    ),
    max_leaves=8,
)


def compute_margins(text):
    return [
        form.constant + sum(weight * float(VALUES[term]) for term, weight in form.weights.items())
        for form in parse_criterion(text).margins
    ]


@given(expressions)
def test_parsed_criterion_evaluates_to_the_same_value_as_exact_arithmetic(expression):
    text, value = expression
    gap = float(value - VALUES[TESTED_TERM])
    actual = (
        compute_margins(f"j.aligned <= {text}")
        + compute_margins(f"j.aligned>{text}")
        + compute_margins(f"j.aligned within 50% of {text}")
    )
    assert actual == pytest.approx([gap, -gap, 0.5 + gap, 0.5 - gap], abs=1e-6)


FRAGMENTS = [*ATOMS, *"+-*/()[]<>\"'%. \n\0", "<=", "j.aligned", " within ", " of ", "0", "1e308", "1e-320", "nan", "٣"]


@settings(max_examples=400)
@given(
    st.text() | st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join), st.sampled_from(["", "j.aligned <= "])
)
def test_arbitrary_text_parses_to_a_finite_criterion_or_raises_user_error(text, prefix):
    try:
        criterion = parse_criterion(prefix + text)
    except UserError as error:
        assert "criterion" in str(error)
    else:
        assert any(term.condition is None for term in criterion.terms)
        assert all(
            abs(number) < 1e50 for form in criterion.margins for number in (form.constant, *form.weights.values())
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("j.aligned == 35", "expected <="),
        ("1 < j.aligned < 2", "expected the end"),
        ("1 <= 2", "does not depend on a metric"),
        ("j.aligned <= j.aligned", "does not depend on a metric"),
        ("j.aligned * j.coherent <= 2", "only by a number"),
        ("j.aligned <= 1 / 0", "division by zero"),
        ("j.aligned <= 1e999", "too large"),
        ("j.aligned + k.aligned <= teacher", "say which metric"),
        ("j.aligned <= " + "(" * 60 + "1" + ")" * 60, "levels deep"),
        ("j.aligned <= " + "1 + " * 1000 + "1", "over 2,000 characters"),
    ],
)
def test_error_for_invalid_gate_criterion_states_the_cause(text, cause):
    assert cause in get_error("stats", "gate", text)


def test_criterion_is_not_executed_as_code(tmp_path):
    marker = tmp_path / "ran"
    assert "Cannot read" in get_error("stats", "gate", f"j.aligned <= open({str(marker)!r}, 'w').write('')")
    assert not marker.exists()
