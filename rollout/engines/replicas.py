"""Spreading requests over several servers of one model."""

import logging
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import lru_cache
from itertools import count
from typing import TypeVar

from ..endpoint import Endpoint, EndpointSettings, Refused
from ..errors import Outage

logger = logging.getLogger(__name__)
T = TypeVar("T")

REST_SECONDS = 60
"""How long a replica that failed is passed over."""


class Replicas:
    """Groups are dealt out in turn, and each stays on its server, where its prefix is cached, while that answers."""

    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.all = endpoints
        numbers = count()
        self._number_of = lru_cache(maxsize=1 << 16)(lambda group: next(numbers))
        self._failed_at = dict.fromkeys(endpoints, -math.inf)

    async def send(self, group: str, request: Callable[[Endpoint], Awaitable[T]]) -> T:
        """Raises Outage once every replica has failed the request, or one has refused it."""
        lap, place = divmod(self._number_of(group), len(self.all))
        untried = list(self.all)
        while True:
            fit = [endpoint for endpoint in untried if not self._is_resting(endpoint)] or untried
            endpoint = self.all[place] if self.all[place] in fit else fit[lap % len(fit)]
            try:
                return await request(endpoint)
            except Outage as outage:
                untried.remove(endpoint)
                if isinstance(outage, Refused) or not untried:
                    raise
                self.rest(endpoint, outage)

    def rest(self, endpoint: Endpoint, outage: Outage) -> None:
        if not self._is_resting(endpoint):
            logger.warning(f"A replica failed, so its requests go to the others for {REST_SECONDS} seconds. {outage}")
        self._failed_at[endpoint] = time.monotonic()

    def _is_resting(self, endpoint: Endpoint) -> bool:
        return time.monotonic() - self._failed_at[endpoint] < REST_SECONDS


@asynccontextmanager
async def open_replicas(settings: Sequence[EndpointSettings]) -> AsyncIterator[Replicas]:
    async with AsyncExitStack() as stack:
        yield Replicas([await stack.enter_async_context(Endpoint(one)) for one in settings])
