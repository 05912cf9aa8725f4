"""How much of its tool results the model is shown. The record of the conversation stays whole."""

from collections.abc import Iterator
from dataclasses import replace

from pydantic import Field

from ...data.settings import Settings
from ...data.trajectory import Message, Trajectory


class ContextSettings(Settings):
    """The context policy, for episodes and for SFT and DPO data alike."""

    keep_tool_results: int | None = Field(default=None, ge=1)
    """Show only this many of the latest results, and always those of the latest turn. By default, all."""
    max_result_chars: int | None = Field(default=None, ge=1)
    """Show only the start of a longer result."""
    omitted_text: str = "[An older result, left out to save room.]"
    """Stands in for a result that is no longer shown."""
    cut_text: str = "\n[The rest of this result was cut.]"
    """Ends a result that was cut."""


class Window:
    """The policy applied to one growing conversation. Each result is cut once and omitted once."""

    def __init__(self, settings: ContextSettings) -> None:
        self._settings = settings
        self._results: list[int] = []
        self._answered = 0
        """How many of the results an assistant turn has followed."""
        self.omitted = 0
        self.shown: list[Message] = []

    def add(self, message: Message) -> None:
        settings = self._settings
        if message.role == "assistant":
            self._answered = len(self._results)
        elif message.role == "tool":
            self._results.append(len(self.shown))
            if settings.max_result_chars and len(message.content) > settings.max_result_chars:
                message = replace(message, content=message.content[: settings.max_result_chars] + settings.cut_text)
        self.shown.append(message)
        if settings.keep_tool_results:
            while self.omitted < min(len(self._results) - settings.keep_tool_results, self._answered):
                place = self._results[self.omitted]
                self.shown[place] = replace(self.shown[place], content=settings.omitted_text)
                self.omitted += 1


def training_views(settings: ContextSettings, trajectory: Trajectory) -> Iterator[Trajectory]:
    """The conversation as it stood for each turn. Turns share a view until a result is omitted, and train in one."""
    window = Window(settings)
    view: list[Message] = []
    omitted = 0
    trained: list[int] = []
    for message in trajectory.messages:
        if message.role == "assistant" and message.train:
            if trained and window.omitted > omitted:
                yield replace(trajectory, messages=view)
                for place in trained:
                    window.shown[place] = replace(window.shown[place], train=False)
                trained = []
            trained.append(len(window.shown))
            view, omitted = [*window.shown, message], window.omitted
        window.add(message)
    yield replace(trajectory, messages=view or window.shown)
