import pytest

from tooltune.data.trajectory import ToolCall
from tooltune.eval.bfcl_rules import AcceptedCall
from tooltune.eval.rules import GAIA, STRICT, forecast_mark, quasi_exact, same_number


@pytest.mark.parametrize(
    ("answer", "reference", "passes"),
    [
        ("$1,000", "1000", True),
        ("17.0%", "17", True),
        ("17 apples", "17", False),
        ("1000", "1,000", False),
        ("Sea-gull.", "seagull", True),
        ("Zu\u0308rich", "Zürich", True),
        ("the seagull", "seagull", False),
        ("A; 2.0", "a, 2", True),
        ("b, a", "a, b", False),
        ("a, b.", "a, b", False),
        ("a", "a, b", False),
        ("Nan", "nan", True),
        ("anything", "Infinity", False),
        ("!", "?", False),
    ],
)
def test_gaias_rule(answer, reference, passes):
    assert quasi_exact(answer, reference) is passes
    assert STRICT.mark(answer, reference) == passes


@pytest.mark.parametrize(
    ("answer", "reference"), [("15 million", "1.5 million"), ("5 °C", "-5 °C"), ("C", "C++"), ("21", "2-1")]
)
def test_only_gaia_ignores_punctuation_that_changes_the_meaning(answer, reference):
    assert GAIA.mark(answer, reference) and not STRICT.mark(answer, reference)
    assert STRICT.mark(f"{reference}.", reference)


@pytest.mark.parametrize(
    ("answer", "passes"),
    [
        ("She sells 9 eggs. That makes 9 * 200 = $1,800.", True),
        ("1800.00 dollars", True),
        ("\\frac{3600}{2}", True),
        ("-1800", False),
        ("1700 or 1800", False),
        ("1700, 1800", False),
        ("1800/2", False),
        ("\\sqrt{1800}", False),
        ("1800.5", False),
    ],
)
def test_gsm8k_takes_a_conclusion_with_one_number(answer, passes):
    assert same_number(answer, "1,800") is passes


@pytest.mark.parametrize(
    ("answer", "reference", "mark"),
    [
        ("a", "['A']", 1),
        ("A, B", "['A']", 0),
        ("No", "Yes", 0),
        ("C, A", "A, C", 1),
        ("A, B", "['A', 'C', 'D']", 0.4),
        ("102.5", "[100]", 0.75),
        ("1e300", "100", 0),
        ("0", "0", 1),
        ("Oslo, Rome", "['Oslo', 'Rome']", 1),
        ("Rome, Oslo", "['Oslo', 'Rome']", 0.8),
        ("Bern, Riga, Oslo, Rome", "['Oslo', 'Rome']", 0),
        ("Washington, D.C.", "Washington, D.C.", 1),
    ],
)
def test_futurex_rules(answer, reference, mark):
    assert forecast_mark(answer, reference) == pytest.approx(mark)


@pytest.mark.parametrize(
    ("schema", "accepted", "value", "passes"),
    [
        ({"type": "float"}, [2.0], 2, True),
        ({"type": "float"}, [2.0], 10**400, False),
        ({"type": "integer"}, [2], 2.0, False),
        ({"type": "integer"}, [1], True, False),
        ({"type": "integer"}, ["total"], "total", True),
        ({"type": "integer"}, ["total"], "Total", False),
        ({"type": "string"}, ["New York, NY"], "new_york ny", True),
        ({"type": "string"}, ["New York"], "New York!", False),
        ({"type": "array", "items": {"type": "string"}}, [["a b", "c"]], ["AB", "c"], True),
        ({"type": "array", "items": {"type": "string"}}, [["a", "c"]], ["c", "a"], False),
        ({"type": "array", "items": {"type": "float"}}, [[1.0, 2.0]], [1, 2], False),
        ({"type": "dict"}, [{"low": [1], "unit": ["", "m"]}], {"low": 1}, True),
        ({"type": "dict"}, [{"low": [1], "unit": ["", "m"]}], {"unit": "m"}, False),
        ({"type": "array", "items": {"type": "dict"}}, [[{"k": ["v"]}]], [{"k": "V"}], True),
        ({"type": "array", "items": {"type": "dict"}}, [[{"k": ["v"]}], ""], ["k"], False),
    ],
    ids=lambda given: str(given)[:30],
)
def test_bfcl_rules_for_one_argument(schema, accepted, value, passes):
    call = AcceptedCall("f", {"x": accepted}, {"properties": {"x": schema}})
    assert call.accepts(ToolCall("f", {"x": value})) is passes


def test_bfcl_lets_only_an_optional_argument_be_left_out():
    properties = {name: {"type": "integer"} for name in "abcd"}
    call = AcceptedCall("f", {"a": [1], "b": ["", 2], "c": ["", 3]}, {"properties": properties, "required": ["c"]})
    verdicts = [
        call.accepts(ToolCall("f", given)) for given in ({"a": 1, "c": 3}, {"c": 3}, {"a": 1}, {"a": 1, "c": 3, "d": 4})
    ]
    assert verdicts == [True, False, False, False]
