"""The playground's conversations on disk, a file each, and the trajectories that are saved from them."""

import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ...data.errors import UserError
from ...data.openai_format import from_row, to_row
from ...data.trajectory import Message, Trajectory
from ...rollout.episode import StopReason
from ...rollout.episode_files import row_line
from .reading import NotFound, preview


class Exchange(BaseModel):
    """A request, and what came of it."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    text: str
    files: list[str] = []
    outcome: str = "interrupted"
    """The episode's stop reason, or `cancelled`, `error`, or `interrupted` if the server stopped meanwhile."""
    error: str | None = None
    tools_restarted: bool = False
    """The sandbox of the earlier requests was gone, with its variables and files."""
    remembered: bool = False
    """Whether later requests have it in their history."""
    episode: dict[str, Any] | None = None
    """Its row, with the whole conversation so far."""


class Conversation(BaseModel):
    id: str = Field(default_factory=lambda: uuid4().hex)
    agent: str
    adapter: str | None = None
    updated: float = 0
    exchanges: list[Exchange] = []

    @property
    def title(self) -> str:
        return preview(self.exchanges[0].text) if self.exchanges else "New conversation"

    @property
    def history(self) -> list[Message]:
        trajectories = self._remembered()
        return _spoken(trajectories[-1]) if trajectories else []

    def trajectory(self) -> Trajectory:
        """The conversation as training data."""
        if not (trajectories := self._remembered()) or _stop_reason(trajectories[-1]) != StopReason.FINISHED:
            raise UserError("Only a conversation whose last answer is complete can be saved.")
        last = trajectories[-1]
        messages, systems = list(last.messages), len(last.messages) - len(_spoken(last))
        for earlier in trajectories:
            # An answer that was cut off, or that ran into a limit, stays as context only.
            if _stop_reason(earlier) != StopReason.FINISHED:
                end = systems + len(_spoken(earlier))
                start = end - len(earlier.messages) + earlier.metadata["opening_length"]
                messages[start:end] = [replace(one, train=one.role != "assistant") for one in messages[start:end]]
        return Trajectory(messages, last.tools, last.variables, task_id=f"playground-{self.id}")

    def _remembered(self) -> list[Trajectory]:
        return [from_row(exchange.episode) for exchange in self.exchanges if exchange.remembered and exchange.episode]


class Conversations:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.expanduser().resolve() / "conversations"
        self.trajectories = self._folder.with_name("trajectories")

    def all(self) -> list[Conversation]:
        """The latest first. A damaged file is passed over, and left as it is."""
        found = []
        for file in self._folder.glob("*.json"):
            try:
                found.append(self.read(file.stem))
            except UserError:
                continue
        return sorted(found, key=lambda conversation: -conversation.updated)

    def read(self, id: str) -> Conversation:
        try:
            return Conversation.model_validate_json(self._file(id).read_bytes())
        except FileNotFoundError:
            raise NotFound("There is no such conversation.") from None
        except ValidationError:
            raise UserError(f"{self._file(id)} is damaged.") from None

    def write(self, conversation: Conversation) -> None:
        conversation.updated = time.time()
        _replace(self._file(conversation.id), conversation.model_dump_json().encode())

    def delete(self, id: str) -> None:
        self._file(id).unlink(missing_ok=True)

    def save_trajectory(self, id: str) -> Path:
        """Saving again replaces the earlier row, so that no turn is trained twice."""
        conversation = self.read(id)
        file = self.trajectories / f"{id}.jsonl"
        _replace(file, row_line(to_row(conversation.trajectory())))
        return file

    def _file(self, id: str) -> Path:
        if not re.fullmatch("[0-9a-f]{32}", id):
            raise NotFound("There is no such conversation.")
        return self._folder / f"{id}.json"


def _spoken(trajectory: Trajectory) -> list[Message]:
    return [message for message in trajectory.messages if message.role != "system"]


def _stop_reason(trajectory: Trajectory) -> str:
    return trajectory.metadata["stop_reason"]


def _replace(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid4().hex}")
    draft.write_bytes(content)
    draft.replace(file)
