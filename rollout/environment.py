"""An environment is tasks, tools and a verifier."""

from collections.abc import AsyncIterator, Generator, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from random import Random
from typing import Any, Literal, Self

from ..data.errors import UserError
from ..data.trajectory import Message, Trajectory
from .sandboxes import Sandbox, SandboxPool, SandboxSettings, open_sandboxes
from .tool import ToolLike

Split = Literal["train", "test"]
Script = Generator[Message, list[Message], None]
"""Yields assistant turns, and is sent the messages that answer each."""
SandboxNeed = Literal["python", "shell"] | None
NO_SANDBOX = "This environment runs code, so set environment.sandbox to bubblewrap, landlock or monty."


@dataclass(frozen=True)
class Task:
    id: str
    prompt: str | Sequence[Message]
    """The user's request, or the whole opening of the conversation."""
    answer: Any = None
    data: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    """Attachments by name, written to the episode's sandbox."""

    @property
    def opening(self) -> list[Message]:
        return [Message("user", self.prompt)] if isinstance(self.prompt, str) else list(self.prompt)


@dataclass(frozen=True)
class Score:
    reward: float
    success: bool
    components: dict[str, float] = field(default_factory=dict)
    """The parts of the reward, before their weights."""

    @classmethod
    def of(cls, name: str, passed: bool) -> Self:
        """The score of one check that passes or fails."""
        return cls(float(passed), bool(passed), {name: float(passed)})


class Session:
    """What belongs to one episode alone."""

    def __init__(
        self, task: Task, sandbox: Sandbox | None, resources: AsyncExitStack, pool: SandboxPool | None = None
    ) -> None:
        self.task = task
        self.state: dict[str, Any] = {}
        self.resources = resources
        """Closed when the episode ends."""
        self._sandbox = sandbox
        self._pool = pool

    @property
    def sandbox(self) -> Sandbox:
        if self._sandbox is None:
            raise UserError(NO_SANDBOX)
        return self._sandbox

    def fresh_sandbox(self) -> AbstractAsyncContextManager[Sandbox]:
        """Another sandbox, which the model has never touched, for a verifier."""
        if self._pool is None:
            raise UserError(NO_SANDBOX)
        return self._pool.open()


class Environment:
    """Subclass it and write `tasks`, `tools` and `score`. Enter it once, to start what its episodes share."""

    sandbox: SandboxSettings | None = None
    needs_sandbox: SandboxNeed = None
    """Checked on entry, so that a recipe without a fit sandbox stops before the model loads."""
    _sandboxes: SandboxPool | None = None

    def tasks(self, split: Split) -> Sequence[Task]:
        raise UserError("The environment has no tasks. Set environment.tasks to a file, or write a `tasks` method.")

    def adopt(self, task: Task) -> Task:
        """Check or adjust a task that comes from the recipe's task file."""
        return task

    async def start(self) -> None:
        """Open what the episodes share. Whatever is entered on `self.resources` is closed when the run ends."""

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        """Set the episode up, and return its tools."""
        return []

    async def user_reply(self, session: Session, trajectory: Trajectory) -> str | None:
        """What the user says to a turn without calls. None ends the episode."""
        return None

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        """The environment's own verdict. Without one, the recipe's `rewards` are the whole score."""
        raise UserError("The environment has no verifier. List environment.rewards, or write a `score` method.")

    def script(self, task: Task, random: Random) -> Script:
        """A worked solution, for cold-start data."""
        raise UserError(f"The environment {type(self).__name__} has no scripted solutions.")

    async def __aenter__(self) -> Self:
        if self.needs_sandbox and self.sandbox is None:
            raise UserError(NO_SANDBOX)
        self.resources = AsyncExitStack()
        try:
            if self.sandbox is not None:
                self._sandboxes = await self.resources.enter_async_context(open_sandboxes(self.sandbox))
                if self.needs_sandbox == "shell" and not self._sandboxes.supports_shell:
                    raise UserError(
                        "This environment needs a shell: set environment.sandbox to bubblewrap or landlock."
                    )
            await self.start()
        except BaseException:
            await self.resources.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.resources.aclose()

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Session]:
        async with AsyncExitStack() as resources:
            sandbox = await resources.enter_async_context(self._sandboxes.open()) if self._sandboxes else None
            if sandbox is not None:
                for name, content in task.files.items():
                    await sandbox.write_file(name, content)
            yield Session(task, sandbox, resources, self._sandboxes)
