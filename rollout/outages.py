"""Stopping a run that loses too many episodes to failing services."""

from collections import deque

from ..data.errors import UserError


class OutageWatch:
    """Follows the share of outages among recent episodes, so that a long healthy past cannot hide a dead service."""

    def __init__(self, max_rate: float, at_once: int) -> None:
        """`at_once` episodes run together. Outages end first, so those still running count as healthy."""
        self._max_rate = max_rate
        self._fewest = max(at_once, 20)
        self._recent: deque[bool] = deque(maxlen=max(at_once, 200))
        self._cause = ""

    def record(self, outage: str | None) -> None:
        """Count one episode, by its `outage`."""
        self._recent.append(outage is not None)
        self._cause = outage or self._cause

    @property
    def exceeded(self) -> bool:
        return sum(self._recent) > self._max_rate * max(len(self._recent), self._fewest)

    def check(self) -> None:
        if self.exceeded:
            raise UserError(
                f"Stopped: {sum(self._recent)} of the last {len(self._recent)} episodes were lost to outages, "
                f"above max_outage_rate ({self._max_rate}). The last one: {self._cause}"
            )
