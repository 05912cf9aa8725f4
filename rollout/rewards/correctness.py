"""Rewards for the final answer."""

import math

from ...data.errors import UserError
from ...data.trajectory import Trajectory
from ..environment import Session, Task
from ..tool import call_function
from .answers import normalize, sole_answer
from .maths import math_equal
from .reward import Reward


def accepted_answers(task: Task) -> list[str]:
    """The task's `answer`, or each of a list of them."""
    listed = task.answer if isinstance(task.answer, list) else [task.answer]
    if not listed or not all(map(_is_answer, listed)):
        raise UserError(f"Task {task.id} needs an `answer`: a text, a number, or a list of the accepted ones.")
    return [str(one).strip() for one in listed]


def _is_answer(given: object) -> bool:
    # Tables write a missing value as NaN.
    return (
        math.isfinite(given) if isinstance(given, float) else isinstance(given, str | int) and bool(str(given).strip())
    )


class Answer(Reward):
    """1 if the boxed answer, or the whole of a reply without a box, is the task's `answer`."""

    def check(self, task: Task) -> None:
        accepted_answers(task)

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        accepted, answer = accepted_answers(session.task), sole_answer(trajectory)
        return answer is not None and normalize(answer) in map(normalize, accepted)


class MathAnswer(Answer):
    """1 if the answer equals the task's `answer` as a number or a formula."""

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        accepted, answer = accepted_answers(session.task), sole_answer(trajectory)
        return await call_function(lambda: any(math_equal(answer, one) for one in accepted))
