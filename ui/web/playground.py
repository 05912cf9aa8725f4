"""Plays the page's requests one at a time, on the agent that is loaded."""

import gc
import logging
from collections.abc import Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

from ...data.errors import UserError
from ...data.openai_format import message_to_openai
from ...data.trajectory import Message
from ...rollout.episode import MAIN, Episode, Rollback, StopReason
from ...rollout.loop import Observer
from .agents import Agents
from .conversations import Conversation, Conversations, Exchange
from .loaded_agent import LoadedAgent
from .reading import sendable, signature

logger = logging.getLogger(__name__)
Event = dict[str, Any]


class Busy(UserError):
    pass


class Recorder(Observer):
    """Lists what happens, for any number of readers."""

    def __init__(self, events: list[Event], speaker: str = MAIN) -> None:
        self._events, self._speaker = events, speaker

    def on_text(self, text: str) -> None:
        self._add("text", text=text)

    def on_message(self, message: Message) -> None:
        self._add("message", message=message_to_openai(message))

    def on_rollback(self, rollback: Rollback) -> None:
        self._add("rollback", rollback=rollback.to_row())

    def on_side_conversation(self, agent: str, kind: str) -> Observer:
        side = Recorder(self._events, f"{agent}-{len(self._events)}")
        side._add("side_conversation", agent=agent, kind=kind)
        return side

    def _add(self, type: str, **details: Any) -> None:
        self._events.append({"type": type, "speaker": self._speaker, **details})


@dataclass
class Job:
    events: list[Event] = field(default_factory=lambda: [{"type": "status", "status": "waiting"}])
    cancelled: bool = False
    playing: Future[Episode] | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self.playing:
            self.playing.cancel()


class Playground:
    def __init__(self, agents: Agents, conversations: Conversations) -> None:
        self.agents, self.conversations = agents, conversations
        self.jobs: dict[str, Job] = {}
        """By conversation, the requests that have not ended."""
        self._lock = Lock()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="playground")
        self._loaded: LoadedAgent | None = None
        self._loaded_as: object = None

    def submit(self, id: str, text: str, files: Mapping[str, bytes]) -> None:
        with self._lock:
            conversation = self._idle(id)
            conversation.exchanges.append(Exchange(text=text, files=list(files)))
            self.conversations.write(conversation)
            job = self.jobs[id] = Job()
        self._worker.submit(self._answer, conversation, files, job)

    def read(self, id: str) -> tuple[Conversation, bool]:
        """The conversation, and whether its last request is still being played."""
        with self._lock:
            return self.conversations.read(id), id in self.jobs

    def delete(self, id: str) -> None:
        with self._lock:
            self._idle(id)
            self.conversations.delete(id)
        self._worker.submit(lambda: self._loaded and self._loaded.forget(id))

    def close(self) -> None:
        for job in list(self.jobs.values()):
            job.cancel()
        self._worker.submit(self._unload)
        self._worker.shutdown()

    def _idle(self, id: str) -> Conversation:
        if id in self.jobs:
            raise Busy("The agent is still answering. Wait for it, or cancel it.")
        return self.conversations.read(id)

    def _answer(self, conversation: Conversation, files: Mapping[str, bytes], job: Job) -> None:
        exchange = conversation.exchanges[-1]
        try:
            episode = self._play(conversation, files, job)
            exchange.episode, exchange.error = sendable([episode.to_row(), episode.outage])
            exchange.outcome = episode.stop_reason.value
            exchange.remembered = episode.stop_reason not in (StopReason.OUTAGE, StopReason.CONTEXT_LIMIT)
        except CancelledError:
            exchange.outcome = "cancelled"
        except Exception as error:
            if not (expected := isinstance(error, UserError | OSError)):
                logger.exception("A playground request failed.")
            exchange.outcome, exchange.error = "error", sendable(str(error) if expected else repr(error))
        with self._lock:
            try:
                self.conversations.write(conversation)
            except OSError as error:
                logger.error("An answer could not be saved: %s", error)
            del self.jobs[conversation.id]
        job.events.append({"type": "end", "outcome": exchange.outcome, "error": exchange.error})

    def _play(self, conversation: Conversation, files: Mapping[str, bytes], job: Job) -> Episode:
        exchange, history = conversation.exchanges[-1], conversation.history
        agent = None if job.cancelled else self._load(conversation, job)
        if agent is None or job.cancelled:
            raise CancelledError
        exchange.tools_restarted = bool(history) and not agent.remembers(conversation.id)
        job.events.append({"type": "status", "status": "playing"})
        job.playing = agent.start(conversation.id, history, exchange.text, files, Recorder(job.events))
        if job.cancelled:
            job.playing.cancel()
        return job.playing.result()

    def _load(self, conversation: Conversation, job: Job) -> LoadedAgent:
        settings = self.agents.settings(conversation.agent, conversation.adapter)
        # Training replaces best-adapter under its old name.
        weights = Path(settings.adapter).glob("**/adapter_model*") if settings.adapter else ()
        wanted = settings.model_dump(), sorted(filter(None, map(signature, weights)))
        if self._loaded is None or self._loaded_as != wanted:
            job.events.append({"type": "status", "status": "loading"})
            self._unload()
            self._loaded, self._loaded_as = LoadedAgent(settings), wanted
        return self._loaded

    def _unload(self) -> None:
        if self._loaded:
            try:
                self._loaded.close()
            finally:
                self._loaded = None
                gc.collect()  # Reference cycles hold the weights, and the next model needs their room.
