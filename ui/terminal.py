"""Chat in a terminal, with the agent's thinking, calls and results on show."""

import json
import re
import sys
from concurrent.futures import Future
from contextlib import suppress

from anyio.from_thread import start_blocking_portal
from rich.console import Console

from ..data.terminal_text import printable
from ..data.trajectory import Message
from ..rollout.environment import Environment
from ..rollout.episode import Episode, Rollback, StopReason
from ..rollout.loop import Observer
from ..rollout.open_ended import OpenEnded
from ..rollout.players import open_player
from ..rollout.settings import PlaySettings

_SHOWN_CHARACTERS = 2000
# A model or a tool could otherwise move the cursor, retitle the window or fill the clipboard.


class Screen(Observer):
    """A turn shows as a live line while it is written, and in full once it has been parsed."""

    def __init__(self, console: Console, speaker: str = "") -> None:
        self._console, self._speaker = console, speaker
        self._writing = ""

    def show(self, label: str, text: str, style: str = "") -> None:
        self._clear_live_line()
        self._console.out(_shown(f"{self._speaker}{label}: {text}"), style=style, highlight=False)

    def on_text(self, text: str) -> None:
        if self._console.is_terminal:
            self._writing = (self._writing + re.sub(r"\s", " ", _shown(text)))[-(self._console.width // 2 - 1) :]
            print(f"\r\x1b[K{self._writing}", end="", flush=True, file=self._console.file)

    def on_message(self, message: Message) -> None:
        if message.role == "tool":
            more = len(message.content) - _SHOWN_CHARACTERS
            text = message.content[:_SHOWN_CHARACTERS] + (f" [{more} more characters]" if more > 0 else "")
            self.show(*(("error", text, "red") if message.is_error else ("result", text, "green")))
            return
        if message.reasoning:
            self.show("thinking", message.reasoning, "dim italic")
        if message.content or not message.tool_calls:
            self.show("agent" if message.role == "assistant" else "harness", message.content)
        for call in message.tool_calls:
            self.show("call", f"{call.name} {json.dumps(call.arguments, ensure_ascii=False)}", "cyan")

    def on_rollback(self, rollback: Rollback) -> None:
        self.show("withdrawn", rollback.detail, "yellow")

    def on_side_conversation(self, agent: str, kind: str) -> Observer:
        return Screen(self._console, f"{self._speaker}[{agent}] ")

    def _clear_live_line(self) -> None:
        if self._writing:
            print("\r\x1b[K", end="", file=self._console.file)
            self._writing = ""


def converse(settings: PlaySettings) -> None:
    """The agent runs on an event loop in another thread, so its tools stay alive while the person types."""
    environment = OpenEnded(settings.environment.build() if settings.environment else Environment())
    screen = Screen(Console())
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(open_player(settings, environment)) as player,
    ):
        while True:
            with portal.wrap_async_context_manager(environment.conversation()):
                if example := environment.example.opening[-1].content:
                    screen.show("The tools are set up for this task", example, "dim")
                while (said := _read()) not in ("/reset", "/exit"):
                    _await_answer(portal.start_task_soon(environment.say, player, said, settings.seed, screen), screen)
            if said == "/exit":
                return


def _await_answer(playing: Future[Episode], screen: Screen) -> None:
    try:
        episode = playing.result()
    except KeyboardInterrupt:
        playing.cancel()
        screen.show("stopped", "that request is forgotten", "yellow")
        return
    if episode.stop_reason != StopReason.FINISHED:
        screen.show("stopped", episode.outage or episode.stop_reason.replace("_", " "), "yellow")


def _read() -> str:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 - importing it gives input() editing and history
    try:
        while not (said := input("you: " if sys.stdin.isatty() else "").strip()):
            pass
    except EOFError:
        return "/exit"
    return said


def _shown(text: str) -> str:
    return printable(text.replace("\r\n", "\n"))
