"""MiroThinker's reward: correctness less a format penalty."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import Field

from ...data.trajectory import Trajectory
from ..endpoint import EndpointSettings
from ..environment import Score, Session, Task
from .calls import CallFormat
from .correctness import Answer
from .judge import Judged
from .reward import Grader, Reward


class MiroThinkerReward(Reward):
    judge: EndpointSettings | None = None
    """The model that grades correctness. Without one, the answer must match exactly."""
    format_penalty: float = Field(0.1, ge=0)
    """Taken off when the model made no call, or one that does not fit its schema."""

    def check(self, task: Task) -> None:
        Answer().check(task)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Grader]:
        correctness = Judged(**self.judge.model_dump()) if self.judge else Answer()
        async with correctness.open() as grade_answer:

            async def grade(session: Session, trajectory: Trajectory) -> Score:
                correct = bool(await grade_answer(session, trajectory))
                formed = bool(await CallFormat().grade(session, trajectory))
                reward = correct - self.format_penalty * (not formed)
                return Score(reward, correct, {"correct": float(correct), "format": float(formed)})

            yield grade
