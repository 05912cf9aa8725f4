"""One attempt at a task, and its row in an episode file."""

from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any

from ..data.openai_format import to_row
from ..data.segment import Segment
from ..data.trajectory import Trajectory
from .environment import Score


class StopReason(StrEnum):
    FINISHED = "finished"
    TRUNCATED = "truncated"
    TURN_LIMIT = "turn_limit"
    CONTEXT_LIMIT = "context_limit"
    OUTAGE = "outage"


@dataclass
class Episode:
    task_id: str
    sample: int
    trajectory: Trajectory
    stop_reason: StopReason = StopReason.FINISHED
    score: Score | None = None
    """None after an outage."""
    outage: str | None = None
    segments: list[Segment] = field(default_factory=list)
    completion_tokens: int = 0
    malformed_calls: int = 0
    seconds: float = 0.0

    @property
    def turns(self) -> int:
        return sum(message.role == "assistant" for message in self.trajectory.messages)

    @property
    def tool_errors(self) -> int:
        return sum(message.is_error for message in self.trajectory.messages)

    def to_row(self) -> dict[str, Any]:
        """An OpenAI chat row, which is training data as it stands, with the outcome beside it."""
        reward = self.score.reward if self.score else None
        return to_row(replace(self.trajectory, task_id=self.task_id, reward=reward)) | {
            "reward": reward,
            "success": self.score.success if self.score else None,
            "rewards": self.score.components if self.score else {},
            "sample": self.sample,
            "stop_reason": self.stop_reason.value,
            "outage": self.outage,
            "turns": self.turns,
            "tool_errors": self.tool_errors,
            "malformed_calls": self.malformed_calls,
            "completion_tokens": self.completion_tokens,
            "seconds": round(self.seconds, 3),
        }
