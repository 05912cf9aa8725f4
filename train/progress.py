"""Progress on standard error: bars with the time left on a terminal, and plain lines in a log file."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def bar(self, label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """Gives a function to call after each item, with an optional note."""
        bar = self._bars.add_task(label, total=total, completed=done, note="")
        self._bars.start()
        first, started = done, time.monotonic()
        last_line = started

        def advance(note: str = "") -> None:
            nonlocal done, last_line
            done += 1
            self._bars.update(bar, completed=done, note=note)
            if self._bars.disable and (now := time.monotonic()) - last_line >= SECONDS_BETWEEN_LINES:
                left = timedelta(seconds=round((now - started) / (done - first) * (total - done)))
                # Episodes run side by side, so the first few to end say little about the rest.
                estimate = f", {left} left" if done - first > min(total // 4, 20) else ""
                self.say(f"{label}: {done}/{total}{estimate}. {note}".strip())
                last_line = now

        try:
            yield advance
        finally:
            self._bars.remove_task(bar)
            if not self._bars.tasks and not self._bars.disable:
                self._bars.stop()
