"""One attempt at a task, and its row in an episode file."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from ..data.openai_format import to_row
from ..data.segment import Segment
from ..data.trajectory import Message, Trajectory
from .environment import Score

MAIN = "main"
Fault = Literal["malformed", "truncated", "refusal", "duplicate"]


class StopReason(StrEnum):
    FINISHED = "finished"
    TRUNCATED = "truncated"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    ROLLBACK_LIMIT = "rollback_limit"
    BUDGET = "budget"
    OUTAGE = "outage"


@dataclass(frozen=True)
class Rollback:
    """A turn that was withdrawn before any of its calls ran."""

    position: int
    """How many messages came before it."""
    reason: Fault
    detail: str
    """What was wrong, worded for the model."""
    message: Message

    def to_row(self) -> dict[str, Any]:
        (message,) = to_row(Trajectory([self.message]))["messages"]
        return {"position": self.position, "reason": self.reason, "detail": self.detail, "message": message}


@dataclass(eq=False)
class Transcript:
    """The record of one conversation of an episode."""

    agent: str
    kind: str
    """`attempt`, `step`, `sub_agent`, or what a processor asked for, such as `hints`."""
    model: str | None
    """The name of another model. None is the episode's own policy."""
    trajectory: Trajectory
    opening_length: int
    parent: "Transcript | None" = None
    """The conversation whose call started this one."""
    position: int | None = None
    """The index there of that call's result."""
    rollbacks: list[Rollback] = field(default_factory=list)
    stop_reason: StopReason | None = None


@dataclass
class Episode:
    task_id: str
    sample: int
    trajectory: Trajectory
    """The conversation that is scored: the main agent's last attempt."""
    stop_reason: StopReason = StopReason.FINISHED
    score: Score | None = None
    """None after an outage."""
    outage: str | None = None
    segments: list[Segment] = field(default_factory=list)
    completion_tokens: int = 0
    """Sampled by the policy, in all its conversations and withdrawn turns included."""
    malformed_calls: int = 0
    """Those that were not rolled back."""
    seconds: float = 0.0
    prompt_tokens: int = 0
    """Summed over the policy's turns."""
    transcripts: list[Transcript] = field(default_factory=list)
    """Every conversation, in the order in which they began."""

    @property
    def main(self) -> Transcript:
        scored = (transcript for transcript in self.transcripts if transcript.trajectory is self.trajectory)
        return next(scored, None) or Transcript(MAIN, "attempt", None, self.trajectory, opening_length=0)

    @property
    def played(self) -> list[Message]:
        """The scored conversation without the opening that the task brought."""
        return self.trajectory.messages[self.main.opening_length :]

    @property
    def turns(self) -> int:
        return sum(message.role == "assistant" for message in self.played)

    @property
    def tool_errors(self) -> int:
        return sum(message.is_error for message in self.played)

    @property
    def rollback_count(self) -> int:
        return sum(len(transcript.rollbacks) for transcript in self.transcripts)

    def to_row(self) -> dict[str, Any]:
        """An OpenAI chat row, which is training data as it stands, with the outcome beside it."""
        reward, main = self.score.reward if self.score else None, self.main
        return to_row(replace(self.trajectory, task_id=self.task_id, reward=reward)) | {
            "reward": reward,
            "success": self.score.success if self.score else None,
            "rewards": self.score.components if self.score else {},
            "sample": self.sample,
            "stop_reason": self.stop_reason.value,
            "outage": self.outage,
            "opening_length": main.opening_length,
            "turns": self.turns,
            "tool_errors": self.tool_errors,
            "malformed_calls": self.malformed_calls,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "seconds": round(self.seconds, 3),
            "rollbacks": [rollback.to_row() for rollback in main.rollbacks],
            "side_conversations": self._side_rows(main),
        }

    def _side_rows(self, main: Transcript) -> list[dict[str, Any]]:
        sides = [transcript for transcript in self.transcripts if transcript is not main]
        ids = {side: f"{side.agent}-{number}" for number, side in enumerate(sides, 1)} | {main: MAIN}
        return [
            to_row(side.trajectory)
            | {
                "id": ids[side],
                "agent": side.agent,
                "kind": side.kind,
                "model": side.model,
                "parent": ids[side.parent] if side.parent else None,
                "position": side.position,
                "stop_reason": side.stop_reason.value if side.stop_reason else None,
                "rollbacks": [rollback.to_row() for rollback in side.rollbacks],
            }
            for side in sides
        ]
