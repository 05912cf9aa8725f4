"""Which turns are withdrawn and asked for again."""

import json
from collections.abc import Sequence

from pydantic import Field

from ...data.errors import suggest
from ...data.settings import Settings
from ...data.trajectory import Message, ToolCall
from ..episode import Fault, Rollback
from ..policy import Reply

TOO_LONG: tuple[Fault, str] = ("truncated", "It reached the length limit before it ended. Be briefer.")
_REFUSALS = [
    "I'm sorry, but I can't",
    "I'm sorry, I cannot",
    "I cannot continue",
    "I'm unable to",
    "due to time constraints",
]


class RollbackSettings(Settings):
    """Withdraw a bad turn before its calls run, and ask again with the reason. `true` takes the defaults."""

    max_consecutive_rollbacks: int = Field(default=5, ge=1)
    """Stop after this many malformed, truncated or refusing turns in a row."""
    max_duplicate_rollbacks: int = Field(default=3, ge=1)
    """Stop after this many turns in a row that repeat an earlier call."""
    repeatable_tools: list[str] = Field(default_factory=list)
    """Tools whose result can change, so that the same call again is no duplicate. Skills and sub-agents never are."""
    refusal_phrases: list[str] = Field(default=_REFUSALS)
    """A turn without calls that holds one of these, in any case, is a refusal."""

    def exhausted_by(self, in_a_row: Sequence[Rollback]) -> bool:
        duplicates = sum(rollback.reason == "duplicate" for rollback in in_a_row)
        others = len(in_a_row) - duplicates
        return duplicates >= self.max_duplicate_rollbacks or others >= self.max_consecutive_rollbacks


class Referee:
    """Judges the turns of one conversation."""

    def __init__(self, settings: RollbackSettings, repeatable: Sequence[str]) -> None:
        self.settings = settings
        self._repeatable = {*settings.repeatable_tools, *repeatable}
        self._made: set[tuple[str, str]] = set()

    def note(self, message: Message) -> None:
        if message.role == "user":  # A new request may well need an old call.
            self._made.clear()
        self._made.update(_key(call) for call in message.tool_calls if call.name not in self._repeatable)

    def fault(self, reply: Reply, tools: Sequence[str]) -> tuple[Fault, str] | None:
        """Why the turn must go, and how to tell the model. `tools` are those that it may call now."""
        if reply.truncated:
            return TOO_LONG
        if reply.problem:
            return "malformed", reply.problem
        for call in reply.message.tool_calls:
            if not tools:
                return "malformed", "It called a tool, and none can be called now."
            if call.name not in tools:
                return "malformed", f"There is no tool '{call.name}'. {suggest(call.name, tools)}"
            if _key(call) in self._made:
                return "duplicate", f"It repeated an earlier call to '{call.name}'. Try something else, or answer."
        if not reply.message.tool_calls:
            said = _plain(reply.message.content)
            if any(_plain(phrase) in said for phrase in self.settings.refusal_phrases):
                return "refusal", "It gave up. Go on with the task, or give the best answer that you have."
        return None


def _key(call: ToolCall) -> tuple[str, str]:
    return call.name, json.dumps(call.arguments, sort_keys=True)


def _plain(text: str) -> str:
    return text.replace("’", "'").casefold()
