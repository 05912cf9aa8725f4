"""Episodes played from inside training. They run on an event loop in a thread of their own."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from anyio.from_thread import BlockingPortal, start_blocking_portal

from ..data.chat_format import ChatFormat
from ..model.loading import save_adapter, trained_weights
from ..model.tree_model import TreeModel
from ..rollout.agents.graph import check_agents
from ..rollout.engines.base import Engine
from ..rollout.engines.local import LocalEngine
from ..rollout.environment import Environment, Task
from ..rollout.episode import Episode
from ..rollout.loop import AgentSettings, Player
from ..rollout.outages import OutageWatch
from ..rollout.players import play_all
from ..rollout.policy import Policy
from ..rollout.token_policy import TokenPolicy
from .progress import Progress
from .ranks import Signals, together
from .settings import TrainRecipe

Playing = asyncio.Task[list[Episode]]
SECONDS_BETWEEN_SIGNAL_CHECKS = 0.2


class Arena:
    """The environment and the engine of a run. Each rank plays its share of the tasks, and all see every episode.

    Nothing is started until it is needed.
    """

    model: TreeModel

    def __init__(self, recipe: TrainRecipe, progress: Progress, portal: BlockingPortal) -> None:
        self.chat = ChatFormat.load(recipe.model, recipe.dialect)
        self.progress, self.signals = progress, Signals()
        self._recipe, self._portal = recipe, portal
        self._resources = ExitStack()
        self._playing: set[Playing] = set()
        self._server: Engine | None = None
        self._version: int | None = None
        self._outages = OutageWatch(recipe.max_outage_rate, at_once=recipe.batch_size * recipe.num_generations)

    def enter(self, resource: Any) -> Any:
        return self._resources.enter_context(self._portal.wrap_async_context_manager(resource))

    def close(self) -> None:
        with self._resources:
            for playing in list(self._playing):
                self._cancel(playing)

    @cached_property
    def environment(self) -> Environment:
        assert self._recipe.environment is not None
        environment = self._recipe.environment.build()
        check_agents(self._recipe.agent, environment)
        return self.enter(environment)

    def connect(self) -> None:
        """Reach the recipe's servers, if it has any. A stage that will sample calls this before the weights load."""
        if self._recipe.engine.name == "vllm" and self._server is None:
            from ..rollout.engines.vllm import open_vllm

            self._server = self.enter(open_vllm(self._recipe, Path(self._recipe.output_dir or ".")))

    @cached_property
    def engine(self) -> Engine:
        self.connect()
        return self._server or LocalEngine(self.model, self._recipe.engine.cache_tokens)

    def policy(self, temperature: float) -> Policy:
        sampling = replace(self._recipe.sampling, temperature=temperature)
        return TokenPolicy(self.engine, self.chat, sampling, self._recipe.max_length)

    def publish(self, version: int) -> None:
        """Have the engine sample from the weights as they are after `version` steps."""
        if version != self._version:
            engine, weights = self.engine, trained_weights(self.model) if self._server else {}
            with together():
                self._portal.call(engine.update, version, partial(save_adapter, self.model, weights=weights))
            self._version = version

    def player(
        self, policy: Policy, environment: Environment | None = None, agent: AgentSettings | None = None
    ) -> Player:
        with together():
            return self.enter(Player(environment or self.environment, policy, agent or self._recipe.agent))

    def play(self, player: Player, tasks: Sequence[Task], samples: int, seed: int, label: str) -> list[Episode]:
        with self.progress.bar(label, len(self._own(tasks)) * samples) as advance:
            return self.collect(self.start(player, tasks, samples, seed, advance))

    def start(
        self, player: Player, tasks: Sequence[Task], samples: int, seed: int, on_end: Callable[[], None] = lambda: None
    ) -> Playing:
        attempts = [(task, sample) for task in self._own(tasks) for sample in range(samples)]

        async def play() -> list[Episode]:
            episodes = []
            async with aclosing(play_all(player, attempts, seed=seed, concurrency=self._recipe.concurrency)) as ending:
                async for episode in ending:
                    episodes.append(episode)
                    on_end()
            return episodes

        async def spawn() -> Playing:
            return asyncio.create_task(play())

        self._playing.add(playing := self._portal.call(spawn))
        return playing

    def collect(self, playing: Playing) -> list[Episode]:
        """Every rank's episodes, in an order that does not depend on timing.

        A signal abandons them: they can take longer than a scheduler waits, and it may have hit their sandboxes too.
        """
        with together():
            while not (playing.done() or self.signals.received):
                self._portal.call(partial(asyncio.wait, [playing], timeout=SECONDS_BETWEEN_SIGNAL_CHECKS))
            self._cancel(playing)
            own = [] if self.signals.received else playing.result()
        self.signals.check()
        if self._server is None and self._version is not None:
            # The cache's memory goes back to training.
            self._portal.call(self.engine.update, self._version, lambda folder: None)
        return sorted(gather_object(own), key=lambda episode: (episode.task_id, episode.sample))

    def check_outages(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            self._outages.record(episode.outage)
        self._outages.check()

    def _cancel(self, playing: Playing) -> None:
        async def cancel() -> None:
            playing.cancel()
            await asyncio.gather(playing, return_exceptions=True)

        self._playing.discard(playing)
        self._portal.call(cancel)

    def _own(self, tasks: Sequence[Task]) -> Sequence[Task]:
        ranks = PartialState()
        return tasks[ranks.process_index :: ranks.num_processes]


@contextmanager
def open_arena(recipe: TrainRecipe, progress: Progress) -> Iterator[Arena]:
    with start_blocking_portal() as portal:
        arena = Arena(recipe, progress, portal)
        try:
            yield arena
        finally:
            arena.close()
