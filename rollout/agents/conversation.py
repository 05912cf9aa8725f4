"""One model's conversation, with the context policy, rollback and the budget applied to each turn."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ...data.trajectory import Message, Trajectory
from ..episode import Fault, Rollback, StopReason, Transcript
from ..errors import ContextFull
from ..policy import Reply
from .rollback import TOO_LONG, Referee
from .window import Window

if TYPE_CHECKING:
    from .context import AgentContext


class Observer:
    """Override these to watch an episode as it happens."""

    def on_text(self, text: str) -> None:
        """A piece of the turn being written."""

    def on_message(self, message: Message) -> None:
        """A finished turn, a result or a user's reply."""

    def on_rollback(self, rollback: Rollback) -> None:
        """The turn just written is withdrawn."""

    def on_side_conversation(self, agent: str, kind: str) -> "Observer | None":
        """A sub-agent, an earlier step or a processor begins a conversation. Return an observer to watch it."""
        return None


class Stopped(Exception):
    """The conversation can have no further turn."""

    def __init__(self, reason: StopReason) -> None:
        self.reason = reason


class Conversation:
    def __init__(
        self, context: "AgentContext", transcript: Transcript, observer: Observer | None, repeatable: Sequence[str]
    ) -> None:
        self.transcript = transcript
        self._context = context
        self._observer = observer
        self._dialogue = context.run.open_dialogue(transcript)
        self._window = Window(context.settings.context)
        self._referee = Referee(context.settings.rollback, repeatable) if context.settings.rollback else None
        for message in self.trajectory.messages:
            self._window.add(message)

    @property
    def trajectory(self) -> Trajectory:
        return self.transcript.trajectory

    def add(self, message: Message) -> None:
        self.trajectory.messages.append(message)
        self._window.add(message)
        if self._referee:
            self._referee.note(message)
        if self._observer:
            self._observer.on_message(message)

    async def reply(self) -> Reply:
        """Add the model's next turn, or raise Stopped."""
        try:
            return await self._turn(self._window.shown, closing=False)
        except ContextFull:
            raise Stopped(StopReason.CONTEXT_LIMIT) from None

    async def ask(self, request: str) -> str | None:
        """Have the model answer one more request without tools. The newest work is hidden if that makes room."""
        if self._context.run.out_of_budget:
            return None
        for call in self.trajectory.messages[-1].tool_calls:
            self.add(Message("tool", "This call was not run.", tool_call_id=call.id, name=call.name, is_error=True))
        shown = list(self._window.shown)
        if shown[-1].role == "user":
            self.trajectory.messages[:] = _followed_by(self.trajectory.messages, request)
            self._window.shown[-1] = self.trajectory.messages[-1]
        else:
            self.add(Message("user", request))
        with suppress(Stopped):
            for end in _ever_shorter(shown, self.transcript.opening_length):
                with suppress(ContextFull):
                    view = self._window.shown if end == len(shown) else _followed_by(shown[:end], request)
                    reply = await self._turn(view, closing=True)
                    if reply.truncated:  # As data, it would be given an end that the model never wrote.
                        self.trajectory.messages[-1] = replace(reply.message, train=False)
                    return reply.message.content
        return None

    async def _turn(self, shown: list[Message], *, closing: bool) -> Reply:
        tools = [] if closing else [tool.name for tool in self.trajectory.tools]
        withdrawn: list[Rollback] = []
        while True:
            # The feedback is shown for the retry alone, so the history stays as if nothing had gone wrong.
            feedback = self._context.render("rollback", rollbacks=withdrawn) if withdrawn else ""
            reply = await self._sample(_followed_by(shown, feedback))
            if reply.out_of_room and (self._referee or closing):
                self._withdraw(reply, *TOO_LONG)
                raise ContextFull
            if not self._referee or not (fault := self._referee.fault(reply, tools)):
                self.add(reply.message)
                return reply
            withdrawn.append(self._withdraw(reply, *fault))
            if self._referee.settings.exhausted_by(withdrawn):
                raise Stopped(StopReason.ROLLBACK_LIMIT)

    async def _sample(self, messages: list[Message]) -> Reply:
        if self._context.run.out_of_budget:
            raise Stopped(StopReason.BUDGET)
        on_text: Callable[[str], None] | None = self._observer.on_text if self._observer else None
        reply = await self._dialogue.reply(replace(self.trajectory, messages=messages), on_text)
        self._context.run.spend(self.transcript, reply)
        return reply

    def _withdraw(self, reply: Reply, reason: Fault, detail: str) -> Rollback:
        self._dialogue.withdraw()
        rollback = Rollback(len(self.trajectory.messages), reason, detail, reply.message)
        self.transcript.rollbacks.append(rollback)
        if self._observer:
            self._observer.on_rollback(rollback)
        return rollback


def _followed_by(messages: list[Message], said: str) -> list[Message]:
    """A copy that ends with the user saying `said`. Many templates refuse two user messages in a row."""
    if said and messages[-1].role == "user":
        return [*messages[:-1], replace(messages[-1], content=f"{messages[-1].content}\n\n{said}")]
    return [*messages, Message("user", said)] if said else list(messages)


def _ever_shorter(messages: list[Message], opening_length: int) -> list[int]:
    """Lengths to try: the whole, then without the last 1, 2, 4... turns, and at last without any since the request."""
    requests = [index for index, message in enumerate(messages) if message.role == "user"]
    first = max(opening_length, requests[-1] if requests else 0)
    turns = [index for index in range(first, len(messages)) if messages[index].role == "assistant"]
    doubling = [turns[-(2**power)] for power in range(len(turns).bit_length())]
    return list(dict.fromkeys([len(messages), *doubling, *turns[:1]]))
