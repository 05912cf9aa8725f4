from concurrent.futures import ThreadPoolExecutor

import pytest

from support.environments import call
from tooltune.data.trajectory import Message, Trajectory
from tooltune.rollout.errors import Outage
from tooltune.rollout.rewards import maths
from tooltune.rollout.rewards.answers import extract_boxed, final_answer, sole_answer
from tooltune.rollout.rewards.maths import math_equal


def ending(reply, **metadata):
    return Trajectory([Message("user", r"Like \boxed{0}."), Message("assistant", reply)], metadata=metadata)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"\boxed{1}, no: \boxed { 2 }", "2"),
        (r"\boxed{\frac{1}{\sqrt{2}}} done", r"\frac{1}{\sqrt{2}}"),
        (r"\boxed{a\}b}", r"a\}b"),
        (r"\boxed{cut off", "cut off"),
        (r"\boxed{\boxed{3}}", "3"),
        (r"\boxed{1} \boxed{???}", None),
        (r"\boxed{unknown}", None),
        (r"\boxed{}", None),
        ("no box", None),
    ],
)
def test_the_last_box_is_extracted(text, expected):
    assert extract_boxed(text) == expected


def test_a_flood_of_open_boxes_is_read():
    assert extract_boxed("\\boxed{" * 100_000 + "7") == "7"


def test_the_final_answer_comes_from_the_closing_reply_only():
    assert final_answer(ending(r"So \boxed{4}.")) == "4"
    assert final_answer(ending(" Paris\n")) == "Paris"
    assert final_answer(ending(r"\boxed{4}", final_answer="5")) == "5"
    assert final_answer(ending(r"\boxed{4}", final_answer="")) is None
    assert final_answer(Trajectory([Message("assistant", "", reasoning=r"\boxed{4}")])) is None
    assert final_answer(Trajectory([call("echo"), Message("tool", r"\boxed{4}")])) is None


def test_boxing_several_answers_is_no_answer():
    assert sole_answer(ending(r"\boxed{3} or \boxed{4}")) is None
    assert sole_answer(ending(r"\boxed{3} or \boxed{4}", final_answer="4")) is None
    assert sole_answer(ending(r"In \boxed{}: \boxed{4}, so \boxed{4}")) == "4"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (r"\$1,000.00", "1000"),
        ("1{,}000", "1000"),
        (r"1\,000", "1000"),
        (r"\frac12", "0.5"),
        ("0.3333333", "1/3"),
        (r"18 \text{ dollars}", "18"),
        ("x = 18", "18"),
        ("0.0000001", "1e-07"),
        ("(x+1)^2", "x^2+2x+1"),
        (r"\{2, 1\}", r"\{1, 2\}"),
    ],
)
def test_equivalent_maths_is_equal(answer, expected):
    assert math_equal(answer, expected)


@pytest.mark.parametrize(
    "answer",
    [
        *(None, "", " ", "19", "18.01", "-18", "1,8", "17, 18", "18, 17", "17 or 18", "17 18", "10 8", r"10\quad 8"),
        *("17 = 18", r"18 \text{ or 17}", "18} or 17", "$17$ then $18$", "maybe 17 maybe 18"),
    ],
)
def test_wrong_empty_and_listed_answers_are_not_equal(answer):
    assert not math_equal(answer, "18")


@pytest.mark.parametrize(
    ("answer", "expected"), [("0", "1e-07"), ("0.0000002", "0.0000001"), ("9" * 40, "9" * 39 + "8")]
)
def test_tiny_and_huge_numbers_are_told_apart(answer, expected):
    assert not math_equal(answer, expected)


def test_a_tower_of_powers_graded_from_a_thread_is_wrong_and_grading_goes_on():
    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(math_equal, ["9^{9^{9^{9}}}", r"\frac{36}{2}"], ["18", "18"])) == [False, True]


def test_a_lost_maths_worker_is_an_outage_and_is_replaced():
    assert math_equal("6*3", "18")
    maths._idle[-1].kill()
    maths._idle[-1].wait()
    with pytest.raises(Outage):
        math_equal("6*3", "18")
    assert math_equal("6*3", "18")
