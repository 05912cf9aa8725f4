"""The playground's part of the API."""

import asyncio
import json
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Annotated

from fastapi import APIRouter, Form, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict

from ...data.errors import UserError
from .agents import Agent
from .conversations import Conversation
from .playground import Event, Playground


class Choice(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)

    agent: str
    adapter: str | None = None
    """One of the agent's `adapters`, `none` for the base model, or null for the agent's own."""


@dataclass
class ListedConversation:
    id: str
    title: str
    agent: str
    updated: float


class LiveConversation(Conversation):
    playing: bool


def playground_routes(playground: Playground) -> APIRouter:
    router, conversations = APIRouter(tags=["Playground"]), playground.conversations

    @router.get("/agents")
    def list_agents() -> list[Agent]:
        """The agents named with --agent, and one for each training run."""
        return playground.agents.all()

    @router.get("/conversations")
    def list_conversations() -> list[ListedConversation]:
        """The latest first."""
        return [ListedConversation(one.id, one.title, one.agent, one.updated) for one in conversations.all()]

    @router.post("/conversations", status_code=201)
    def create_conversation(choice: Choice) -> Conversation:
        """Begin a conversation. The model loads with its first message."""
        playground.agents.find(choice.agent, choice.adapter)
        conversation = Conversation(agent=choice.agent, adapter=choice.adapter)
        conversations.write(conversation)
        return conversation

    @router.get("/conversations/{id}")
    def read_conversation(id: str) -> LiveConversation:
        """Every request so far, each with its episode."""
        conversation, playing = playground.read(id)
        return LiveConversation(**dict(conversation), playing=playing)

    @router.delete("/conversations/{id}", status_code=204)
    def delete_conversation(id: str) -> None:
        """A trajectory that was saved from it stays."""
        playground.delete(id)

    @router.post("/conversations/{id}/messages", status_code=202)
    def send_message(id: str, text: Annotated[str, Form(min_length=1)], files: list[UploadFile] | None = None) -> None:
        """Start the agent on a request. The files go to the conversation's sandbox, and are kept nowhere else."""
        contents = {_file_name(file): file.file.read() for file in files or []}
        if len(contents) < len(files or []):
            raise UserError("Two of the files have the same name.")
        # Browsers send a form's line ends as CRLF.
        playground.submit(id, text.replace("\r\n", "\n"), contents)

    @router.get("/conversations/{id}/events", response_class=StreamingResponse)
    def stream_events(id: str) -> StreamingResponse:
        """Server-sent events of the request being played, from its start.

        Each is a JSON object whose `type` is status, text, message, rollback, side_conversation or, last, end.
        """
        if job := playground.jobs.get(id):
            events = job.events
        else:
            last = conversations.read(id).exchanges[-1:]
            events = [{"type": "end"} | (last[0].model_dump(include={"outcome", "error"}) if last else {})]
        return StreamingResponse(_follow(events), media_type="text/event-stream")

    @router.post("/conversations/{id}/cancel", status_code=204)
    def cancel_request(id: str) -> None:
        """Stop the request being played. It is left out of the history."""
        if job := playground.jobs.get(id):
            job.cancel()

    @router.post("/conversations/{id}/save")
    def save_trajectory(id: str) -> dict[str, str]:
        """Write the conversation as a training trajectory, and give its `file`."""
        return {"file": str(conversations.save_trajectory(id))}

    return router


def _file_name(file: UploadFile) -> str:
    name = PureWindowsPath(file.filename or "").name  # It splits at both kinds of slash.
    if name in ("", "..") or not name.isprintable() or len(name.encode()) > 255:
        raise UserError(f"{file.filename!r:.80} cannot be a file's name.")
    return name


async def _follow(events: list[Event]) -> AsyncIterator[str]:
    sent = 0
    while not sent or events[sent - 1]["type"] != "end":
        if news := events[sent:]:
            sent += len(news)
            yield "".join(f"data: {json.dumps(event)}\n\n" for event in news)
        else:
            await asyncio.sleep(0.04)
