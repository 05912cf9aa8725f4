"""A conversation with a person: an environment's tools, any number of requests, and no score."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Self

from ..data.errors import UserError
from ..data.trajectory import Message, Trajectory
from .environment import Environment, Score, Session, Task
from .episode import Episode, StopReason
from .loop import Observer, Player
from .tool import ToolLike


@dataclass
class Chat:
    """What the requests of one conversation share."""

    session: Session
    tools: Sequence[ToolLike]
    history: list[Message] = field(default_factory=list)

    async def attach(self, files: Mapping[str, bytes]) -> None:
        """Make these the files of the next request. Earlier ones stay in the sandbox."""
        for name, content in files.items():
            await self.session.sandbox.write_file(name, content)
        self.session.task = replace(self.session.task, files=dict(files))


class OpenEnded(Environment):
    """Each request is played as an episode of its own, and all of them share one session of `inner`."""

    chat: Chat
    """The conversation that `say` adds to. Any that is still open can be put back here."""

    def __init__(self, inner: Environment) -> None:
        self._inner = inner
        self.sandbox = inner.sandbox
        self.example = _first_task(inner)
        """Tools can depend on their task, so the session is set up as for this one."""
        self._requests = 0

    async def __aenter__(self) -> Self:
        self.resources = AsyncExitStack()
        await self.resources.enter_async_context(self._inner)
        return self

    @asynccontextmanager
    async def conversation(self) -> AsyncIterator[Chat]:
        """A fresh history, and fresh state for the tools."""
        async with self._inner.session(self.example) as session:
            self.chat = Chat(session, await self._inner.tools(session))
            yield self.chat

    async def say(self, player: Player, text: str, seed: int, observer: Observer | None = None) -> Episode:
        """Play one request. `player` must face this environment. One that got no room or no service is forgotten."""
        self._requests += 1
        chat, system = self.chat, [message for message in self.example.opening[:1] if message.role == "system"]
        # Prompts read `main_task` from the session's task.
        chat.session.task = replace(chat.session.task, prompt=[*system, *chat.history, Message("user", text)])
        episode = await player.play(chat.session.task, self._requests, seed, observer)
        if episode.stop_reason not in (StopReason.OUTAGE, StopReason.CONTEXT_LIMIT):
            # The harness writes its own system prompt afresh for each request.
            chat.history = [message for message in episode.trajectory.messages if message.role != "system"]
        return episode

    @asynccontextmanager
    async def session(self, task: Task) -> AsyncIterator[Session]:
        yield self.chat.session

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return self.chat.tools

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        return Score(0.0, success=False)


def _first_task(environment: Environment) -> Task:
    for split in ("test", "train"):
        # An environment that is only a set of tools has no tasks, and says so.
        with suppress(UserError, IndexError):
            return environment.tasks(split)[0]
    return Task("chat", "")
