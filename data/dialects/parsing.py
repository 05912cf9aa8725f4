"""What the mirau and MiroThinker parsers share. Standard library only: exports carry a copy."""

import json
import re
from collections.abc import Sequence
from typing import Any, NoReturn

# Many vocabularies hold these as single tokens, so every dialect escapes them.
COMMON_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")

_THINK_OPEN = re.compile(r'\s*<think(?: type="([^"<>]*)")?>\n?')


class MalformedCall(ValueError):
    """The message tells the model what to put right."""


def unescape(text: str, tags: Sequence[str] = ()) -> str:
    """Undo the templates' escaping, which puts a backslash after the `<` of a tag or control token."""
    if "\\" not in text:
        return text
    endings = "|".join([r"\|\w+\|>", *(re.escape(tag[1:]) for tag in tags)])
    return re.sub(rf"(?<=[<\\])\\(?={endings})", "", text)


def split_thinking(text: str, call_opening: str | re.Pattern[str]) -> tuple[str | None, str | None, str]:
    """The reasoning, its type and the rest. The opening tag may be missing, since some prompts end with it."""
    opening = _THINK_OPEN.match(text)
    reasoning, closed, rest = text[opening.end() if opening else 0 :].partition("</think>")
    if not closed or (not opening and re.search(call_opening, reasoning)):
        return None, None, text
    return unescape(reasoning.removesuffix("\n"), ["</think>"]), opening and opening[1], rest


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a JSON value")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class Scanner:
    """Reads tags and JSON from left to right, so that a tag inside a JSON string is only text."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(rf"\s*{pattern}").match(self.text, self.position):
            self.position = found.end()
        return found

    def expect(self, pattern: str, problem: str) -> re.Match[str]:
        if not (found := self.take(pattern)):
            raise MalformedCall(problem)
        return found

    def json_object(self, what: str) -> dict[str, Any]:
        self.take("")
        try:
            value, self.position = _DECODER.raw_decode(self.text, self.position)
        except (ValueError, RecursionError) as error:
            cause = error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else error
            raise MalformedCall(f"{what} is not valid JSON: {cause}.") from None
        if not isinstance(value, dict):
            raise MalformedCall(f"{what} must be a JSON object.")
        return value
