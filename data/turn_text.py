"""A sampled turn as a client sees it: reasoning, text and calls, whole or while it is being written."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from .chat_format import ChatFormat
from .dialects.parsing import split_thinking
from .trajectory import Message, ParsedTurn, Tool

_THINK_OPEN = re.compile(r'<think(?: type="[^"<>]{0,20}")?>')
_LONGEST_OPENING = len('<think type="">') + 20


def opens_thinking(chat: ChatFormat, prompt: Sequence[int]) -> bool:
    """Whether the template has begun the thinking for the model."""
    return chat.decode(prompt[-8:]).rstrip().endswith("<think>")


def present_turn(chat: ChatFormat, text: str, tools: Sequence[Tool], *, thinking: bool) -> ParsedTurn:
    """Calls are taken out of the text only for a client that offered tools. Any other reads the markup itself."""
    opened = text if _THINK_OPEN.match(text.lstrip()) or not thinking else f"<think>{text}"
    if _THINK_OPEN.match(opened.lstrip()) and "</think>" not in opened:
        reasoning, _, _ = split_thinking(f"{opened}</think>", "<tool_call>")
        return ParsedTurn(Message("assistant", "", reasoning), "The thinking never ended.")
    turn = chat.dialect.parse(text, tools)
    if turn.problem or (turn.message.tool_calls and not tools):
        reasoning, _, rest = split_thinking(opened, "<tool_call>")
        content = rest if reasoning is None else rest.lstrip("\n")
        return ParsedTurn(replace(turn.message, content=content, reasoning=reasoning, tool_calls=()), turn.problem)
    return turn


class Markers:
    """Finds the first of some strings in text that arrives in pieces."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._pattern = re.compile("|".join(map(re.escape, strings)) or "(?!)")
        self._beginnings = {string[:end] for string in strings for end in range(1, len(string))}
        self._longest = max(map(len, strings), default=0)

    def cut(self, text: str) -> tuple[str, str, bool]:
        """The text that is surely before any marker, the rest, and whether the rest begins with a whole marker."""
        if found := self._pattern.search(text):
            return text[: found.start()], text[found.start() :], True
        starts = range(max(0, len(text) - self._longest), len(text))
        end = next((start for start in starts if text[start:] in self._beginnings), len(text))
        return text[:end], text[end:], False


def markup_of(chat: ChatFormat) -> Markers:
    """Whatever may begin a call, end the thinking or be an escape, in any dialect."""
    added = [token.content for token in chat.tokenizer.added_tokens_decoder.values() if token.content.strip()]
    written = re.findall(r"</?[A-Za-z_][\w:]{3,}[> =]", chat.chat_template)
    return Markers(sorted({*added, *written, "</think>", "<\\"}))


class TurnStream:
    """Passes text on while it is plain. From the first markup on it waits for the parser, which has the last word."""

    def __init__(self, markup: Markers, emit: Callable[[str, str], None], *, thinking: bool) -> None:
        """`emit` gets `reasoning_content` or `content`, and a piece of it."""
        self._markup, self._emit = markup, emit
        self._field = "reasoning_content" if thinking else "content"
        self._sent = {"reasoning_content": "", "content": ""}
        self._pending = ""
        self._begun = self._waiting = self._after_tag = False

    def add(self, text: str) -> None:
        self._pending += text
        if self._waiting or not (self._begun or self._begin()):
            return
        if self._after_tag:
            self._pending = self._pending.lstrip("\n")
            self._after_tag = not self._pending
        # Llama 3 writes a call as bare JSON.
        if self._field == "content" and not self._sent["content"] and self._pending.lstrip().startswith("{"):
            self._waiting = True
            return
        plain, rest, found = self._markup.cut(self._pending)
        # Parsers drop the white space before a tag.
        self._send(self._field, plain.rstrip())
        self._pending = self._pending[len(plain.rstrip()) :]
        if found and self._field == "reasoning_content" and rest.startswith("</think>"):
            self._field, self._pending, self._after_tag = "content", "", True
            self.add(rest.removeprefix("</think>"))
        else:
            self._waiting = found

    def finish(self, message: Message) -> None:
        for field, whole in (("reasoning_content", message.reasoning or ""), ("content", message.content)):
            sent = self._sent[field]
            self._send(field, whole.lstrip().removeprefix(sent.lstrip()) if sent else whole)

    def _begin(self) -> bool:
        """Whether enough has come to tell if the turn opens with thinking."""
        head = self._pending.lstrip()
        if opening := _THINK_OPEN.match(head):
            self._field, self._pending = "reasoning_content", head[opening.end() :]
        elif "<think".startswith(head[:6]) and len(head) < _LONGEST_OPENING:
            return False
        self._begun, self._after_tag = True, self._field == "reasoning_content"
        return True

    def _send(self, field: str, text: str) -> None:
        if text:
            self._sent[field] += text
            self._emit(field, text)
