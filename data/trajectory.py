"""Typed conversations, independent of any file format or dialect."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]
ThinkType = Literal["quick", "mid", "complex"]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    """JSON Schema of the arguments."""
    server: str | None = None
    """The MCP server that offers it, for dialects that group tools."""
    return_type: str | None = None
    strict: bool | None = None
    """OpenAI's flag, kept because native templates print it."""


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str | None = None
    server: str | None = None


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    think_type: ThinkType | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    name: str | None = None
    """On a result, the tool that gave it."""
    is_error: bool = False
    train: bool = True
    """False keeps an assistant turn as context only."""


@dataclass(slots=True)
class Trajectory:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    """Passed to the chat template: mirau's `agent_config` and `env`, MiroThinker's `date`."""
    task_id: str | None = None
    reward: float | None = None
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [call for message in self.messages for call in message.tool_calls]


@dataclass(slots=True)
class PreferencePair:
    """Two whole trajectories. The history that they share is context, and only what follows it is compared."""

    chosen: Trajectory
    rejected: Trajectory


@dataclass(frozen=True, slots=True)
class ParsedTurn:
    """What a model wrote. With a problem, the message has no calls and holds the text as it was written."""

    message: Message
    problem: str | None = None
    """What is wrong with a malformed call, in words for the model."""


def match_results(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """For each result that answers a call: its index, mapped to the calling turn's index and the call's position.

    A result answers the turn just before it: by id where that turn has the id, otherwise in order.
    """
    matches = {}
    turn, waiting = 0, {}
    for index, message in enumerate(messages):
        if message.role == "assistant":
            turn, waiting = index, dict(enumerate(message.tool_calls))
        elif message.role == "tool" and waiting:
            named = [position for position, call in waiting.items() if call.id == message.tool_call_id]
            position = (named or list(waiting))[0]
            del waiting[position]
            matches[index] = turn, position
    return matches
