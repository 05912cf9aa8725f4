"""What a reward is."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import ClassVar

from ...data.settings import Settings
from ...data.trajectory import Message, Trajectory
from ..environment import SandboxNeed, Score, Session, Task

Grader = Callable[[Session, Trajectory], Awaitable[float | Score]]


class Reward(Settings):
    """One part of an episode's reward. Its fields are the recipe's `options`."""

    shaping: ClassVar[bool] = False
    """True if it has no say in whether the episode succeeded."""
    needs_sandbox: ClassVar[SandboxNeed] = None

    def check(self, task: Task) -> None:
        """Raise a UserError if the task lacks what this reward needs. Task files are checked as they load."""

    async def grade(self, session: Session, trajectory: Trajectory) -> float | Score:
        raise NotImplementedError

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Grader]:
        """Override this instead of `grade` to hold something for the whole run."""
        yield self.grade


def played_messages(task: Task, trajectory: Trajectory) -> list[Message]:
    """The conversation from the model's first turn on. Turns that came with the task earn nothing."""
    given = sum(message.role == "assistant" for message in task.opening)
    turns = [place for place, message in enumerate(trajectory.messages) if message.role == "assistant"]
    return trajectory.messages[turns[given] :] if len(turns) > given else []
