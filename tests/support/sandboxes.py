"""Opening real sandboxes in tests."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cache

import pytest

from tooltune.rollout.sandboxes import SandboxSettings, open_sandboxes, why_unavailable

WITH_SHELL = ["bubblewrap", "landlock"]
ALL = ["monty", *WITH_SHELL]


@cache
def _obstacle(name):
    with ThreadPoolExecutor(1) as thread:  # The caller may be inside an event loop.
        return thread.submit(asyncio.run, why_unavailable(SandboxSettings(name=name))).result()


def require(name):
    """Skip the test, with the reason, where this sandbox cannot start."""
    if reason := _obstacle(name):
        pytest.skip(reason)


@asynccontextmanager
async def one_sandbox(name, **settings):
    require(name)
    settings = SandboxSettings(name=name, **{"timeout_seconds": 120, "packages": []} | settings)
    async with open_sandboxes(settings) as pool, pool.open() as sandbox:
        yield sandbox
