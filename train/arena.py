"""Episodes played from inside training. They run on an event loop in a thread of their own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from anyio.from_thread import BlockingPortal, start_blocking_portal

from ..data.chat_format import ChatFormat
from ..model.loading import save_adapter
from ..model.tree_model import TreeModel
from ..rollout.engines.base import Engine
from ..rollout.engines.local import LocalEngine
from ..rollout.environment import Environment, Task
from ..rollout.episode import Episode
from ..rollout.loop import Player
from ..rollout.outages import OutageWatch
from ..rollout.players import play_all
from ..rollout.policy import Policy
from ..rollout.token_policy import TokenPolicy
from .progress import Progress
from .settings import TrainRecipe


class Arena:
    """The environment and the engine of a run. Each rank plays its share of the tasks, and all see every episode."""

    model: TreeModel

    def __init__(
        self, recipe: TrainRecipe, chat: ChatFormat, progress: Progress, portal: BlockingPortal, resources: ExitStack
    ) -> None:
        self._recipe, self._chat, self._progress = recipe, chat, progress
        self._portal, self._resources = portal, resources
        self._version: int | None = None
        self._outages = OutageWatch(recipe.max_outage_rate, at_once=1)
        self.environment = self.enter(recipe.environment.build()) if recipe.environment else None
        self._server: Engine | None = None
        if recipe.engine.name == "vllm":
            from ..rollout.engines.vllm import open_vllm

            self._server = self.enter(open_vllm(recipe, Path(recipe.output_dir or ".")))

    def enter(self, resource: Any) -> Any:
        return self._resources.enter_context(self._portal.wrap_async_context_manager(resource))

    @cached_property
    def engine(self) -> Engine:
        return self._server or LocalEngine(self.model, self._recipe.engine.cache_tokens)

    def policy(self, temperature: float) -> Policy:
        sampling = replace(self._recipe.sampling, temperature=temperature)
        return TokenPolicy(self.engine, self._chat, sampling, self._recipe.max_length)

    def publish(self, version: int) -> None:
        """Have the engine sample from the weights as they are after `version` steps."""
        if version != self._version:
            self._portal.call(self.engine.update, version, lambda folder: save_adapter(self.model, folder))
            self._version = version

    def player(self, policy: Policy, environment: Environment | None = None, **agent_changes: Any) -> Player:
        environment = environment or self.environment
        assert environment is not None
        return Player(environment, policy, self._recipe.agent.model_copy(update=agent_changes))

    def play(self, player: Player, tasks: Sequence[Task], samples: int, seed: int, label: str) -> list[Episode]:
        with self._progress.bar(label, len(self._own(tasks)) * samples) as advance:
            return self.collect(self.start(player, tasks, samples, seed, advance))

    def start(
        self, player: Player, tasks: Sequence[Task], samples: int, seed: int, on_end: Callable[[], None] = lambda: None
    ) -> Future[list[Episode]]:
        attempts = [(task, sample) for task in self._own(tasks) for sample in range(samples)]

        async def play() -> list[Episode]:
            episodes = []
            async with aclosing(play_all(player, attempts, seed=seed, concurrency=self._recipe.concurrency)) as ending:
                async for episode in ending:
                    episodes.append(episode)
                    on_end()
            return episodes

        return self._portal.start_task_soon(play)

    def collect(self, playing: Future[list[Episode]]) -> list[Episode]:
        """Every rank's episodes, in an order that does not depend on timing."""
        try:
            own = playing.result()
        finally:
            playing.cancel()
        if self._server is None and "engine" in self.__dict__:
            # The cache's memory goes back to training.
            self._portal.call(self.engine.update, self._version or 0, lambda folder: None)
        return sorted(gather_object(own), key=lambda episode: (episode.task_id, episode.sample))

    def check_outages(self, episodes: list[Episode]) -> None:
        for episode in sorted(episodes, key=lambda episode: episode.seconds):
            self._outages.record(episode.outage)
        self._outages.check()

    def _own(self, tasks: Sequence[Task]) -> Sequence[Task]:
        ranks = PartialState()
        return tasks[ranks.process_index :: ranks.num_processes]


@contextmanager
def open_arena(recipe: TrainRecipe, chat: ChatFormat, progress: Progress) -> Iterator[Arena]:
    with start_blocking_portal() as portal, ExitStack() as resources:
        yield Arena(recipe, chat, progress, portal, resources)
