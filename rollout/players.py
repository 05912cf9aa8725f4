"""From settings to episodes."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from itertools import islice

from ..data.errors import UserError
from ..data.registry import register_lazy, resolve
from .agents.graph import check_agents
from .environment import Environment, Task
from .episode import Episode
from .loop import Player
from .policy import Policy, ScriptedPolicy
from .settings import PlaySettings

# A provider takes the settings and the environment, and is an async context manager that gives a Policy.
register_lazy(
    "provider",
    {
        "local": f"{__package__}.engines.local:provide",
        "vllm": f"{__package__}.engines.vllm:provide",
        "openai": f"{__package__}.engines.chat_endpoint:provide",
        "scripted": f"{__name__}:provide_scripts",
    },
)


@asynccontextmanager
async def provide_scripts(settings: PlaySettings, environment: Environment) -> AsyncIterator[Policy]:
    yield ScriptedPolicy(environment)


def open_policy(settings: PlaySettings, environment: Environment) -> AbstractAsyncContextManager[Policy]:
    return resolve("provider", settings.engine.name)(settings, environment)


@asynccontextmanager
async def open_player(settings: PlaySettings, environment: Environment | None = None) -> AsyncIterator[Player]:
    """Start the environment and then the model, so that a missing sandbox is found before the weights load."""
    if environment is None:
        if settings.environment is None:
            raise UserError("The recipe needs an `environment` to play.")
        environment = settings.environment.build()
    check_agents(settings.agent, environment)
    async with (
        environment,
        open_policy(settings, environment) as policy,
        Player(environment, policy, settings.agent) as player,
    ):
        yield player


async def play_all(
    player: Player, attempts: Iterable[tuple[Task, int]], *, seed: int, concurrency: int
) -> AsyncGenerator[Episode, None]:
    """Play each (task, sample), and yield the episodes as they end."""
    waiting = iter(attempts)
    running: set[asyncio.Task[Episode]] = set()
    try:
        while True:
            for task, sample in islice(waiting, concurrency - len(running)):
                running.add(asyncio.create_task(player.play(task, sample, seed)))
            if not running:
                return
            ended, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            # Whole episodes go out before another's failure is raised.
            for play in sorted(ended, key=lambda play: play.exception() is not None):
                running.remove(play)
                yield play.result()
    finally:
        for play in running:
            play.cancel()
        await asyncio.gather(*running, return_exceptions=True)
