"""What the built-in environments share: tasks drawn at random, and a built-in reward as the verifier."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random
from typing import Any, ClassVar

from pydantic import PositiveInt

from ...data.errors import UserError
from ...data.trajectory import Message, ToolCall, Trajectory
from ..environment import Environment, Score, Session, Split, Task
from ..rewards.reward import Reward
from ..seeds import derive_seed

HELD_OUT_ONE_IN = 5


def fingerprint(task: Task) -> int:
    """Equal for tasks that the model cannot tell apart."""
    said = [(message.role, " ".join(message.content.split()), message.tool_calls) for message in task.opening]
    return derive_seed(repr([said, sorted(task.files.items()), *map(task.data.get, ("initial_state", "user_turns"))]))


def calling(tool: str, /, **arguments: Any) -> Message:
    return Message("assistant", tool_calls=(ToolCall(tool, arguments),))


def solution_of(task: Task) -> str:
    if not isinstance(solution := task.data.get("solution"), str):
        raise UserError(f"Task {task.id} has no `solution` for a script to follow.")
    return solution


class Generated(Environment):
    verifier: ClassVar[Reward]
    component: ClassVar[str]

    def __init__(self, train_size: PositiveInt = 2000, test_size: PositiveInt = 200, seed: int = 0) -> None:
        self._sizes, self._seed = {"train": train_size, "test": test_size}, seed

    def generate(self, random: Random) -> Task:
        raise NotImplementedError

    def tasks(self, split: Split) -> Sequence[Task]:
        random, size = Random(derive_seed(self._seed, split)), self._sizes[split]
        found: dict[int, Task] = {}
        for _ in range(1000 + 50 * size):
            task = self.generate(random)
            # The side follows from the content, so no size or seed can put a held-out task into training.
            if ((key := fingerprint(task)) % HELD_OUT_ONE_IN == 0) == (split == "test"):
                found.setdefault(key, replace(task, id=f"{split}-{len(found) + 1}"))
            if len(found) == size:
                return [self.adopt(task) for task in found.values()]
        raise UserError(f"Only {len(found)} distinct tasks could be made. Lower environment.options.{split}_size.")

    def adopt(self, task: Task) -> Task:
        self.verifier.check(task)
        return task

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        return Score.of(self.component, bool(await self.verifier.grade(session, trajectory)))
