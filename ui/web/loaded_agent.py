"""One loaded agent, and the tools of the conversations that are held with it."""

from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack

from anyio.from_thread import start_blocking_portal

from ...data.errors import UserError
from ...data.trajectory import Message
from ...rollout.environment import Environment
from ...rollout.episode import Episode
from ...rollout.loop import Observer
from ...rollout.open_ended import Chat, OpenEnded
from ...rollout.players import open_player
from ...rollout.settings import PlaySettings

OPEN_SESSIONS = 8


class LoadedAgent:
    """The agent has an event loop in a thread of its own, so that loading a model does not hold up the page."""

    def __init__(self, settings: PlaySettings) -> None:
        self.settings = settings
        self._environment = OpenEnded(settings.environment.build() if settings.environment else Environment())
        self._sessions: dict[str, tuple[Chat, ExitStack]] = {}
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            opening = self._portal.wrap_async_context_manager(open_player(settings, self._environment))
            self._player = stack.enter_context(opening)
            self._resources = stack.pop_all()

    def remembers(self, conversation: str) -> bool:
        return conversation in self._sessions

    def start(
        self, conversation: str, history: list[Message], text: str, files: Mapping[str, bytes], observer: Observer
    ) -> Future[Episode]:
        if files and self._environment.sandbox is None:
            raise UserError("This agent has no sandbox to put files in. Set environment.sandbox in its recipe.")
        chat = self._environment.chat = self._session(conversation)
        chat.history = history
        self._portal.call(chat.attach, files)
        said = "\n\n".join([text, *(f"Attached file: {name}" for name in files)])
        return self._portal.start_task_soon(self._environment.say, self._player, said, self.settings.seed, observer)

    def forget(self, conversation: str) -> None:
        if session := self._sessions.pop(conversation, None):
            session[1].close()

    def close(self) -> None:
        with self._resources:
            for conversation in list(self._sessions):
                self.forget(conversation)

    def _session(self, conversation: str) -> Chat:
        if not (session := self._sessions.pop(conversation, None)):
            if len(self._sessions) >= OPEN_SESSIONS:
                self.forget(next(iter(self._sessions)))
            stack = ExitStack()
            chat = stack.enter_context(self._portal.wrap_async_context_manager(self._environment.conversation()))
            session = chat, stack
        self._sessions[conversation] = session
        return session[0]
