"""Keeping the ranks of a run in agreement about errors and signals."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object

from ..data.errors import UserError


@contextmanager
def together() -> Iterator[None]:
    """Work that makes no collective call. Every rank waits for it, and if it fails on one, it fails on all."""
    try:
        yield
    except Exception as error:
        gather_object([str(error) or type(error).__name__])
        raise
    for rank, failure in enumerate(gather_object([None])):
        if failure is not None:
            raise UserError(f"Rank {rank} has stopped: {failure}")


class Interrupted(SystemExit):
    """A signal stopped the run, and what it had learnt is saved."""


class Signals:
    """Ctrl-C and SIGTERM, put off until the weights can be saved."""

    def __init__(self) -> None:
        self.received = 0

    def check(self) -> None:
        """Raise Interrupted on every rank if any has had a signal."""
        if number := max(gather_object([self.received])):
            raise Interrupted(128 + number)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            if self.received == number == signal.SIGINT:
                raise KeyboardInterrupt
            self.received = self.received or number
            # Not through sys.stderr, whose buffer the interrupted code may hold.
            os.write(2, b"\nSaving a checkpoint. Ctrl-C again stops at once.\n")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
