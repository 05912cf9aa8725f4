"""Finds each assistant turn's context and target in the renders of a chat template, in linear time.

Rendering the whole history for every turn is quadratic. So a turn is rendered in a window: behind a stand-in for
the history, with what follows it. The result is checked against one whole render a segment, and is made the slow
way if they differ. Our own templates need none of this: `BuiltinTurns` cuts up a single render.
"""

import pickle
import re
from datetime import date
from functools import cached_property
from typing import Any

from .dialects import Dialect
from .errors import UserError
from .templating import Render
from .trajectory import Message, Tool

_STAND_IN = [{"role": "user", "content": "."}]
_NO_ARGUMENTS = {"type": "object", "properties": {}}
_OPENINGS_KEPT = 256

Piece = tuple[str, bool]
"""Some text, and whether it is trained."""
Openings = dict[tuple[date, bytes], tuple[str, int, str]]
"""An opening's text, the length of the stand-in's that it replaces, and the generation prompt."""


class Turns:
    def __init__(
        self, dialect: Dialect, render: Render, ends: re.Pattern[str], messages: list[Message], tools: list[Tool]
    ) -> None:
        self._dialect, self._render, self._ends = dialect, render, ends
        self._messages, self._tools = messages, tools
        self._converted: dict[int, dict[str, Any]] = {}
        self._contexts: dict[int, str] = {}
        self._written: dict[tuple[int, int], str] = {}

    def context(self, end: int) -> str:
        """The history before message `end`, with the generation prompt."""
        if end not in self._contexts:
            self._contexts = {end: self._render(self._slice(0, end), self._all_tools, prompt=True)}
        return self._contexts[end]

    def between(self, turn: int, end: int) -> str | None:
        """What follows `turn` up to the prompt for message `end`, or None if the template rewrites earlier text."""
        start = turn
        if not self._dialect.builtin and any(message.role == "user" for message in self._messages[turn:end]):
            # A new question is what makes templates drop the thinking done since the one before.
            while start and self._messages[start - 1].role != "user":
                start -= 1
        return _after(self._window(start, end, prompt=True), self._window_through(start, turn))

    def segments(self) -> list[list[Piece]]:
        """Runs of text in which every trained turn stands once, in the context that it would be sampled in."""
        trained = [index for index, turn in enumerate(self._messages) if turn.role == "assistant" and turn.train]
        runs = self._runs(trained, exact=False) if len(trained) > 1 else []
        if not runs or any("".join(text for text, _ in pieces) != self._through(last) for pieces, last in runs):
            runs = self._runs(trained, exact=True)
        return [pieces for pieces, _ in runs]

    def _runs(self, trained: list[int], *, exact: bool) -> list[tuple[list[Piece], int]]:
        """Each run, with the index of its last turn."""
        runs: list[tuple[list[Piece], int]] = []
        for turn in trained:
            pieces, last = runs[-1] if runs else ([], 0)
            link = None
            if pieces:
                link = _after(self.context(turn), self._through(last)) if exact else self.between(last, turn)
            if link is None:
                pieces, link = [], self.context(turn)
            else:
                runs.pop()
            target = None if exact else _after(self._window_through(turn, turn), self._window_prompt)
            if target is None and (target := _after(self._through(turn), self.context(turn))) is None:
                raise UserError(
                    f"The chat template writes message {turn + 1} without the generation prompt that it would be "
                    "sampled after, so it cannot be trained as it is served. Try the mirau or mirothinker dialect."
                )
            pieces += [(link, False), (target, True)]
            runs.append((pieces, turn))
        return runs

    def _through(self, turn: int) -> str:
        return self._cut(self._render(self._slice(0, turn + 1), self._all_tools))

    def _window_through(self, start: int, turn: int) -> str:
        if (start, turn) not in self._written:
            self._written[start, turn] = self._cut(self._window(start, turn + 1))
        return self._written[start, turn]

    def _cut(self, text: str) -> str:
        """Without what a template writes after the last end of turn."""
        return text[: max((found.end() for found in self._ends.finditer(text)), default=len(text))]

    def _window(self, start: int, end: int, *, prompt: bool = False) -> str:
        return self._render(_STAND_IN + self._slice(start, end), self._window_tools, prompt=prompt)

    def _slice(self, start: int, end: int) -> list[dict[str, Any]]:
        for index in range(start, end):
            if index not in self._converted:
                self._converted[index] = self._dialect.template_message(self._messages[index])
        return [self._converted[index] for index in range(start, end)]

    @cached_property
    def _window_prompt(self) -> str:
        return self._window(0, 0, prompt=True)

    @cached_property
    def _all_tools(self) -> list[dict[str, Any]]:
        return [self._dialect.template_tool(tool) for tool in self._tools]

    @cached_property
    def _window_tools(self) -> list[dict[str, Any]]:
        """A turn depends only on whether there are tools, and on their servers."""
        tools = [tool for tool in self._tools if tool.server] or self._tools[:1]
        return [self._dialect.template_tool(Tool(tool.name, ".", _NO_ARGUMENTS, tool.server)) for tool in tools]


class BuiltinTurns(Turns):
    """Rows repeat their system prompt and tools, so that opening is rendered once and kept in `openings`."""

    def __init__(self, *arguments: Any, openings: Openings, variables: dict[str, Any]) -> None:
        super().__init__(*arguments)
        self._openings, self._variables = openings, variables

    def segments(self) -> list[list[Piece]]:
        openings, variables = self._openings, self._variables
        first = sum(message.role == "system" for message in self._messages[:1])
        schemas = [(t.name, t.description, t.parameters, t.server, t.return_type) for t in self._tools]
        key = date.today(), pickle.dumps([self._slice(0, first), schemas, variables])
        if (known := openings.get(key)) is None:
            if len(openings) >= _OPENINGS_KEPT:
                openings.clear()
            stand_in = self._window(0, 0)
            opening = self._render(self._slice(0, first), self._all_tools)
            known = openings[key] = opening, len(stand_in), self._window_prompt.removeprefix(stand_in)
        opening, skipped, prompt = known
        text = opening + self._window(first, len(self._messages))[skipped:]
        pieces, position, searched = [], 0, 0
        for turn in (message for message in self._messages if message.role == "assistant"):
            start = text.index(prompt, searched) + len(prompt)
            searched = next(self._ends.finditer(text, start)).end()
            if turn.train:
                pieces += [(text[position:start], False), (text[start:searched], True)]
                position = searched
        return [pieces] if pieces else []


def _after(text: str, prefix: str) -> str | None:
    return text[len(prefix) :] if text.startswith(prefix) else None
