"""What agents and processors are handed: their own state, and the episode that they share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ...data.segment import Segment
from ...data.trajectory import Message, Tool, Trajectory
from ..environment import Session
from ..episode import Episode, StopReason, Transcript
from ..policy import Dialogue, Reply
from ..seeds import derive_seed
from ..tool import BoundTool
from .conversation import Conversation, Observer, Stopped
from .prompts import render
from .settings import NodeSettings

if TYPE_CHECKING:
    from .graph import Graph


@dataclass
class EpisodeRun:
    """What all the agents of one episode share: the sandbox, the budget and the record."""

    graph: "Graph"
    episode: Episode
    session: Session
    environment_tools: list[BoundTool]
    seed: int
    observer: Observer | None
    shared: dict[str, Any] = field(default_factory=dict)
    """Each agent's latest result under its name, and whatever your own processors put here."""
    closing: bool = False
    """The main agent's output processors are running, which a spent budget does not prevent."""
    _turns: int = 0
    _tokens: int = 0
    _trained: list[Dialogue] = field(default_factory=list)

    @property
    def budget_spent(self) -> bool:
        budget = self.graph.settings.budget
        spending = ((self._turns, budget.max_turns), (self._tokens, budget.max_completion_tokens))
        return any(limit is not None and spent >= limit for spent, limit in spending)

    @property
    def out_of_budget(self) -> bool:
        return self.budget_spent and not self.closing

    def open_dialogue(self, transcript: Transcript) -> Dialogue:
        transcripts = self.episode.transcripts
        seed = derive_seed(self.seed, len(transcripts)) if transcripts else self.seed
        dialogue = self.graph.policies[transcript.model].open(self.session.task, seed)
        transcripts.append(transcript)
        if transcript.model is None:
            self._trained.append(dialogue)
        return dialogue

    def spend(self, transcript: Transcript, reply: Reply) -> None:
        self._turns += 1
        self._tokens += reply.completion_tokens
        if transcript.model is None:
            self.episode.prompt_tokens += reply.prompt_tokens
            self.episode.completion_tokens += reply.completion_tokens

    def segments(self) -> list[Segment]:
        return [segment for dialogue in self._trained for segment in dialogue.segments()]


@dataclass
class AgentContext:
    """One attempt by one agent. Input processors, the agent and output processors work on it in turn."""

    run: EpisodeRun
    name: str
    settings: NodeSettings
    task: str
    """The request: the opening's last user message, before any processor."""
    opening: list[Message]
    kind: str
    is_main: bool
    """Its conversation is the one that is scored, and the one that the user takes part in."""
    model: str | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    caller: Transcript | None = None
    steps: list[tuple[str, str | None]] = field(default_factory=list)
    """In a sequence, the names and results of the steps before."""
    failures: list[str] = field(default_factory=list)
    """Summaries of the attempts before."""
    attempts_left: int = 0
    attachments: dict[str, str] = field(default_factory=dict)
    hints: str | None = None

    conversation: Conversation | None = None
    stop_reason: StopReason = StopReason.FINISHED
    summary: str | None = None
    """The agent's last word, if it got to one."""
    final_answer: str | None = None
    """What an output processor extracted; empty if it found nothing."""

    @property
    def result(self) -> str | None:
        return (self.summary if self.final_answer is None else self.final_answer) or None

    @property
    def is_last_attempt(self) -> bool:
        return self.attempts_left == 0 or self.run.budget_spent

    def render(self, section: str, **particular: Any) -> str:
        task = self.run.session.task
        values = {
            "task": self.task,
            "main_task": last_request(task.opening),
            "files": list(task.files),
            "variables": self.variables,
            "shared": self.run.shared,
            "attachments": self.attachments,
            "hints": self.hints or "",
            "steps": self.steps,
            "failures": self.failures,
            "summary": self.summary or "",
            "stop_reason": self.stop_reason.value,
        }
        return render(self.settings.prompts, section, values | particular)

    def begin(self, tools: Sequence[Tool] = (), repeatable: Sequence[str] = ()) -> Conversation:
        """Start the agent's own conversation, from its opening and system prompt."""
        messages = list(self.opening)
        own = messages.pop(0).content if messages[0].role == "system" else self.settings.system_prompt
        system = self.render("system") if "system" in self.settings.prompts else ""
        if own is not None and own.startswith(system):  # A conversation that is taken up again has it already.
            system = ""
        if system or own is not None:
            messages.insert(0, Message("system", "\n\n".join(filter(None, (system, own)))))
        trajectory = Trajectory(messages, list(tools), dict(self.variables))
        if self.is_main:
            self.run.episode.trajectory = trajectory
        self.conversation = self._open(trajectory, self.kind, self.model, repeatable)
        return self.conversation

    async def user_reply(self) -> str | None:
        """What the user says to a turn without calls. Only the main conversation has a user."""
        if not self.is_main:
            return None
        return await self.run.graph.environment.user_reply(self.run.session, self.run.episode.trajectory)

    async def consult(self, kind: str, prompt: str, model: str | None = None) -> str | None:
        """One question in a fresh conversation, to the agent's model or to one of `agent.models`."""
        trajectory = Trajectory([Message("user", prompt)], variables=dict(self.variables))
        conversation = self._open(trajectory, kind, model or self.model)
        try:
            reply = await conversation.reply()
        except Stopped as stopped:
            conversation.transcript.stop_reason = stopped.reason
            return None
        conversation.transcript.stop_reason = StopReason.TRUNCATED if reply.truncated else StopReason.FINISHED
        return reply.message.content

    def _open(
        self, trajectory: Trajectory, kind: str, model: str | None, repeatable: Sequence[str] = ()
    ) -> Conversation:
        transcript = Transcript(self.name, kind, model, trajectory, len(trajectory.messages), self.caller)
        if self.caller:
            transcript.position = len(self.caller.trajectory.messages)
        observer = self.run.observer
        if observer and trajectory is not self.run.episode.trajectory:
            observer = observer.on_side_conversation(self.name, kind)
        return Conversation(self, transcript, observer, repeatable)


def last_request(opening: Sequence[Message]) -> str:
    return next((message.content for message in reversed(opening) if message.role == "user"), "")
