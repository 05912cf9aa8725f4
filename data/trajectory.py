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
