"""The one episode loop, behind training, rollouts, evaluation and chat."""

import time
from dataclasses import dataclass, field

from pydantic import Field

from ..data.settings import Settings
from ..data.trajectory import Message, Trajectory
from .agents.window import ContextSettings, training_views
from .environment import Environment, Session, Task
from .episode import Episode, StopReason
from .errors import ContextFull, Outage
from .policy import Dialogue, Policy
from .seeds import derive_seed
from .tool import Toolbox


class AgentSettings(Settings):
    """The harness around the model."""

    system_prompt: str | None = None
    """Used for tasks that bring none. By default, the dialect's."""
    variables: dict[str, str] = {}
    """Passed to the chat template: mirau's `agent_config` and `env`, MiroThinker's `date`."""
    max_turns: int = Field(16, ge=1)
    """Assistant turns in an episode."""
    tool_timeout_s: float = Field(300, gt=0)
    """A call that takes longer comes back as an error."""
    context: ContextSettings = Field(default_factory=ContextSettings)
    """How much of its tool results the model is shown."""

    def training_views(self, trajectory: Trajectory) -> list[Trajectory]:
        """SFT or DPO data under the context policy: each turn is trained once, in the context it would be shown."""
        return list(training_views(self.context, trajectory))


class Observer:
    """Override these to watch an episode as it happens."""

    def on_text(self, text: str) -> None:
        """A piece of the turn being written."""

    def on_message(self, message: Message) -> None:
        """A finished turn, a result or a user's reply."""


@dataclass(frozen=True)
class Player:
    """A policy in its harness, facing an environment that has been entered."""

    environment: Environment
    policy: Policy
    agent: AgentSettings = field(default_factory=AgentSettings)

    async def play(self, task: Task, sample: int = 0, seed: int = 0, observer: Observer | None = None) -> Episode:
        started = time.perf_counter()
        opening = task.opening
        if self.agent.system_prompt is not None and opening[0].role != "system":
            opening.insert(0, Message("system", self.agent.system_prompt))
        episode = Episode(task.id, sample, Trajectory(opening, variables=dict(self.agent.variables)))
        dialogue = self.policy.open(task, derive_seed(seed, task.id, sample))
        try:
            async with self.environment.session(task) as session:
                episode.stop_reason = await self._converse(episode, session, dialogue, observer)
                episode.score = await self.environment.score(session, episode.trajectory)
        except Outage as outage:
            episode.stop_reason, episode.outage, episode.score = StopReason.OUTAGE, str(outage), None
        episode.segments = dialogue.segments()
        episode.seconds = time.perf_counter() - started
        return episode

    async def _converse(
        self, episode: Episode, session: Session, dialogue: Dialogue, observer: Observer | None
    ) -> StopReason:
        trajectory = episode.trajectory
        toolbox = Toolbox(await self.environment.tools(session))
        trajectory.tools = toolbox.schemas

        def add(message: Message) -> None:
            trajectory.messages.append(message)
            if observer:
                observer.on_message(message)

        for _ in range(self.agent.max_turns):
            try:
                reply = await dialogue.reply(trajectory, observer.on_text if observer else None)
            except ContextFull:
                return StopReason.CONTEXT_LIMIT
            episode.completion_tokens += reply.completion_tokens
            add(reply.message)
            if reply.truncated:
                return StopReason.TRUNCATED
            if reply.problem:
                episode.malformed_calls += 1
                add(Message("tool", reply.problem, is_error=True))
            elif reply.message.tool_calls:
                # In order: a turn may write a file and then read it.
                for call in reply.message.tool_calls:
                    add(await toolbox.call(call, self.agent.tool_timeout_s))
            elif (said := await self.environment.user_reply(session, trajectory)) is not None:
                add(Message("user", said))
            else:
                return StopReason.FINISHED
        return StopReason.TURN_LIMIT
