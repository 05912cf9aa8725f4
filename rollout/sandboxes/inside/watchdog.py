"""The limits on a whole sandbox. Without cgroups, which few users may make, the kernel limits single processes only."""

import os
import time

from . import usage

BUSY_TICK_SECONDS, IDLE_TICK_SECONDS = 0.05, 0.25


class Stopped(Exception):
    """A limit was passed. The argument is its name."""


class Watchdog:
    def __init__(self, config: dict) -> None:
        self._config = config
        self._members: list[int] = []
        self._cpu_used: dict[int, int | None] = {}
        self._changed = False
        self.next_check = time.monotonic() + IDLE_TICK_SECONDS

    def expect_work(self) -> None:
        self._changed = True
        self.next_check = min(self.next_check, time.monotonic() + BUSY_TICK_SECONDS)

    def check_if_due(self) -> None:
        if time.monotonic() < self.next_check:
            return
        # Processes that have used no CPU have used nothing else, which makes an idle sandbox almost free.
        cpu_used = {pid: usage.cpu_nanoseconds(pid) for pid in self._members}
        if not self._changed and cpu_used == self._cpu_used:
            self.next_check = time.monotonic() + IDLE_TICK_SECONDS
            return
        self._changed, self._cpu_used, self._members = False, cpu_used, usage.members(os.getpid())
        measured = [usage.threads_and_resident_bytes(pid) for pid in self._members]
        if sum(threads for threads, _ in measured) > self._config["max_processes"]:
            raise Stopped("processes")
        limit = self._config["memory_bytes"]
        if sum(size for _, size in measured) > limit and sum(map(usage.proportional_bytes, self._members)) > limit:
            raise Stopped("memory")
        self.check_disk(self._members)
        self.next_check = time.monotonic() + BUSY_TICK_SECONDS

    def check_disk(self, pids: list[int]) -> None:
        """Counts the files that `pids` have deleted and still hold, too."""
        root = self._config["root"]
        deleted = usage.deleted_open_bytes(pids, os.stat(root).st_dev)
        if not usage.files_fit(root, self._config["disk_bytes"] - deleted):
            raise Stopped("disk")
