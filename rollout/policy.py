"""Who writes the assistant's turns: a model on an engine, a chat endpoint or a script."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from ..data.errors import UserError
from ..data.segment import Segment
from ..data.trajectory import Message, Trajectory
from .environment import Environment, Script, Task


@dataclass(frozen=True)
class Reply:
    message: Message
    problem: str | None = None
    """What is wrong with a malformed call, worded for the model."""
    truncated: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0
    out_of_room: bool = False
    """It was truncated by the end of the context, short of the length that a turn may have."""


class Dialogue(ABC):
    """A policy's side of one conversation."""

    @abstractmethod
    async def reply(self, view: Trajectory, on_text: Callable[[str], None] | None = None) -> Reply:
        """The next turn, given the conversation as the model should see it. May raise ContextFull or Outage."""

    def withdraw(self) -> None:  # noqa: B027
        """The last reply is rolled back, and will be in no later view."""

    def segments(self) -> list[Segment]:
        """Every sampled token, once, in the context that it was sampled in. Only an engine has any."""
        return []


class Policy(ABC):
    @abstractmethod
    def open(self, task: Task, seed: int) -> Dialogue: ...


class ScriptedPolicy(Policy):
    """Plays an environment's worked solutions against its real tools."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def open(self, task: Task, seed: int) -> Dialogue:
        return ScriptedDialogue(self._environment.script(task, Random(seed)))


class ScriptedDialogue(Dialogue):
    def __init__(self, script: Script) -> None:
        self._script = script
        self._last: Message | None = None

    async def reply(self, view: Trajectory, on_text: Callable[[str], None] | None = None) -> Reply:
        start = len(view.messages)
        while start and view.messages[start - 1].role != "assistant":
            start -= 1
        try:
            self._last = self._script.send(view.messages[start:]) if self._last else next(self._script)
        except StopIteration:
            # Asked for a summary, a finished script repeats its answer.
            if self._last is None or self._last.tool_calls:
                raise UserError("The scripted solution ended without an answer.") from None
        return Reply(self._last)
