"""An environment with a recipe's task files, tools and rewards laid over it."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from functools import cached_property
from random import Random
from typing import TYPE_CHECKING, Self

from ...data.errors import UserError
from ...data.trajectory import Trajectory
from ..environment import Environment, Score, Script, Session, Split, Task
from ..rewards.reward import played_messages
from ..rewards.settings import Rewards
from ..tool import ToolLike
from ..tools.settings import open_tools
from .generated import fingerprint
from .task_file import read_tasks

if TYPE_CHECKING:
    from .settings import EnvironmentSettings

log = logging.getLogger(__name__)


class Composed(Environment):
    def __init__(self, base: Environment, settings: "EnvironmentSettings") -> None:
        self._base, self._settings = base, settings
        self._rewards = Rewards(settings.rewards)
        self._base_scores = type(base).score is not Environment.score
        has_tasks = settings.name or settings.tasks or settings.test_tasks
        if has_tasks and not (self._base_scores or self._rewards.decide_success):
            raise UserError("Nothing decides whether a task is solved. Add a reward such as `answer` to `rewards`.")
        parts = [base, *self._rewards.parts, *(entry.build() for entry in settings.tools)]
        needs = {part.needs_sandbox for part in parts}
        self.needs_sandbox = "shell" if "shell" in needs else "python" if "python" in needs else None
        self.sandbox = base.sandbox

    def tasks(self, split: Split) -> Sequence[Task]:
        if not (self._settings.tasks or self._settings.test_tasks):
            return self._base.tasks(split)
        if tasks := self._from_files[split]:
            return tasks
        if split == "test":
            raise UserError(
                "No tasks are held out. Set environment.test_tasks or a larger environment.test_fraction. "
                "To train without evaluation, set eval_tasks to 0."
            )
        raise UserError("There are no training tasks. Set environment.tasks to tasks other than the held-out ones.")

    @cached_property
    def _from_files(self) -> dict[Split, list[Task]]:
        settings = self._settings
        train = self._read(settings.tasks, "task")
        test = self._read(settings.test_tasks, "test")
        if settings.test_fraction:
            # By content, so that a task keeps its side when the file grows or is shuffled.
            test = [task for task in train if fingerprint(task) % 10_000 < settings.test_fraction * 10_000]
        held_out = set(map(fingerprint, test))
        kept = [task for task in train if fingerprint(task) not in held_out]
        if settings.test_tasks and len(kept) < len(train):
            log.warning("%d training tasks are also held out, so they are not trained on.", len(train) - len(kept))
        return {"train": kept, "test": test}

    def _read(self, source: str | None, id_prefix: str) -> list[Task]:
        tasks = read_tasks(source, id_prefix) if source else []
        try:
            tasks = [self._base.adopt(task) for task in tasks]
            for task in tasks:
                for reward in self._rewards.parts:
                    reward.check(task)
        except UserError as error:
            raise UserError(f"{source}: {error}") from None
        return tasks

    async def __aenter__(self) -> Self:
        self._base.sandbox, self._base.needs_sandbox = self.sandbox, self.needs_sandbox
        async with AsyncExitStack() as resources:
            await resources.enter_async_context(self._base)
            self._tools = await resources.enter_async_context(open_tools(self._settings.tools))
            self._add_rewards = await resources.enter_async_context(self._rewards.open())
            self.resources = resources.pop_all()
        return self

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Session]:
        async with self._base.session(task) as session:
            session.state.update(deepcopy(task.data.get("initial_state", {})))
            yield session

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return [*await self._base.tools(session), *await self._tools(session)]

    async def user_reply(self, session: Session, trajectory: Trajectory) -> str | None:
        turns = session.task.data.get("user_turns", [])
        played = played_messages(session.task, trajectory) if turns else []
        said = sum(message.role == "user" and message.content in turns for message in played)
        return turns[said] if said < len(turns) else await self._base.user_reply(session, trajectory)

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        own = await self._base.score(session, trajectory) if self._base_scores else None
        return await self._add_rewards(session, trajectory, own)

    def script(self, task: Task, random: Random) -> Script:
        return self._base.script(task, random)
