"""A penalty for writing at length."""

import json
from typing import Self

from pydantic import Field, model_validator

from ...data.trajectory import Trajectory
from ..environment import Session
from .reward import Reward, played_messages


class Length(Reward):
    """From 0 down to -1, by the characters of reasoning, text and arguments that the model wrote."""

    shaping = True

    free_chars: int = Field(0, ge=0)
    """No penalty up to here."""
    max_chars: int = Field(16_000, ge=1)
    """The full penalty from here on."""

    @model_validator(mode="after")
    def _leave_room(self) -> Self:
        if self.free_chars >= self.max_chars:
            raise ValueError("free_chars must be less than max_chars")
        return self

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        turns = [message for message in played_messages(session.task, trajectory) if message.role == "assistant"]
        written = sum(len(turn.content) + len(turn.reasoning or "") for turn in turns)
        written += sum(
            len(json.dumps(call.arguments, ensure_ascii=False)) for turn in turns for call in turn.tool_calls
        )
        return max(-1.0, min(0.0, (self.free_chars - written) / (self.max_chars - self.free_chars)))
