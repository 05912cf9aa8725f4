"""Spreading requests over several servers of one model."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import lru_cache
from itertools import cycle

from ..endpoint import Endpoint, EndpointSettings


class Replicas:
    """Groups are dealt out in turn, and each stays on its server, where its prefix is cached."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.all = endpoints
        turns = cycle(endpoints)
        self.of_group = lru_cache(maxsize=1 << 16)(lambda group: next(turns))


@asynccontextmanager
async def open_replicas(settings: Sequence[EndpointSettings]) -> AsyncIterator[Replicas]:
    async with AsyncExitStack() as stack:
        yield Replicas([await stack.enter_async_context(Endpoint(one)) for one in settings])
