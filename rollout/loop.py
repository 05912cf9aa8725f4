"""Playing one episode, for training, rollouts, evaluation and chat alike. The turns are in `agents/kinds.py`."""

import time
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from ..data.trajectory import Trajectory
from .agents.context import AgentContext, EpisodeRun, last_request
from .agents.conversation import Observer
from .agents.graph import Graph
from .agents.settings import AgentSettings
from .environment import Environment, Task
from .episode import MAIN, Episode, StopReason
from .errors import Outage
from .policy import Policy
from .seeds import derive_seed
from .tool import BoundTool, bind

__all__ = ["AgentSettings", "Observer", "Player"]


@dataclass(frozen=True)
class Player:
    """A policy in its harness, facing an environment that has been entered.

    Enter the player too, once for a run, to start the tools and models that its agents have of their own.
    """

    environment: Environment
    policy: Policy
    agent: AgentSettings = field(default_factory=AgentSettings)

    async def play(self, task: Task, sample: int = 0, seed: int = 0, observer: Observer | None = None) -> Episode:
        started, agent = time.perf_counter(), self.agent
        episode, run = Episode(task.id, sample, Trajectory(task.opening)), None
        own_variables = task.data.get("variables")
        try:
            async with self.environment.session(task) as session:
                offered = await self.environment.tools(session)
                tools = [tool if isinstance(tool, BoundTool) else bind(tool, session=session) for tool in offered]
                run = EpisodeRun(self._graph, episode, session, tools, derive_seed(seed, task.id, sample), observer)
                first = AgentContext(
                    run,
                    MAIN,
                    agent,
                    task=last_request(task.opening),
                    opening=task.opening,
                    kind="attempt",
                    is_main=True,
                    model=agent.model,
                    variables=agent.variables | (own_variables if isinstance(own_variables, dict) else {}),
                )
                ended = await self._graph.play(first)
                episode.stop_reason = ended.stop_reason
                if ended.final_answer is not None:
                    episode.trajectory.metadata["final_answer"] = ended.final_answer
                episode.score = await self.environment.score(session, episode.trajectory)
        except Outage as outage:
            episode.stop_reason, episode.outage, episode.score = StopReason.OUTAGE, str(outage), None
        episode.segments = run.segments() if run else []
        episode.seconds = time.perf_counter() - started
        return episode

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as resources:
            await self._graph.start(resources)
            self._resources.push_async_exit(resources.pop_all())
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    @cached_property
    def _graph(self) -> Graph:
        return Graph(self.agent, self.environment, self.policy)

    @cached_property
    def _resources(self) -> AsyncExitStack:
        return AsyncExitStack()
