"""ToolACE: tools listed in the system prompt, and calls written as `[Name With Spaces(key="value"), ...]`."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import UserError
from ..openai_format import tools_from_openai
from ..trajectory import Message, ToolCall, Trajectory
from ..values import decoded, leading_json, text_of

_OFFER = re.compile(r"Here is a list of functions in JSON format that you can invoke[:.]\s*(?=\[)")
_FORMAT = re.compile(r"Should you decide to return the function call.*?(?:MUST be included\.|\Z)", re.DOTALL)
_TOKEN = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[()\[\]{},]""", re.DOTALL)
_NEXT_CALL = re.compile(r"\s*(?:,\s*|(?=\]\Z))")


def lift_toolace(trajectory: Trajectory) -> None:
    first = trajectory.messages[0]
    if first.role != "system" or not (offer := _OFFER.search(first.content)):
        return
    try:
        listed, end = leading_json(first.content, offer.end())
    except UserError:
        return  # some other notation, so the whole row stays the text that it is
    tools = tools_from_openai(listed)
    names = sorted((tool.name for tool in tools), key=len, reverse=True)
    messages = [first]
    for number, message in enumerate(trajectory.messages[1:], 2):
        text = message.content.strip()
        if message.role == "assistant" and text.startswith(tuple(f"[{name}(" for name in names)):
            try:
                messages.append(replace(message, content="", tool_calls=_calls(text, names)))
            except UserError as error:
                raise UserError(f"Message {number}: {error}") from None
        else:
            messages += _results(message) if message.role == "tool" else [message]
    after = first.content[end:].removeprefix(".")
    if not (any(message.tool_calls for message in messages) or "[func1(" in after):
        return  # the prompt asks for calls in another form
    own = f"{first.content[: offer.start()].strip()}\n\n{_FORMAT.sub('', after).strip()}".strip()
    trajectory.messages = [replace(first, content=own), *messages[1:]] if own else messages[1:] or messages
    trajectory.tools = trajectory.tools or tools


def _calls(text: str, names: list[str]) -> tuple[ToolCall, ...]:
    calls, position = [], 1
    while position != len(text) - 1 or text[-1] != "]":
        # Names hold spaces, brackets and commas, so only the tool list says where one ends.
        if (name := next((name for name in names if text.startswith(f"{name}(", position)), None)) is None:
            raise UserError(f"A call of a listed tool was expected at {text[position : position + 60]!r}.")
        arguments, position = _arguments(text, position + len(name) + 1)
        calls.append(ToolCall(name, arguments))
        if not (gap := _NEXT_CALL.match(text, position)):
            raise UserError(f"The call of '{name}' is followed by {text[position : position + 60]!r}.")
        position = gap.end()
    return tuple(calls)


def _arguments(text: str, start: int) -> tuple[dict[str, Any], int]:
    """Python's own parser will not do: keys may be keywords such as `from`, or hold spaces and hyphens."""
    arguments, depth = {}, 0
    for token in _TOKEN.finditer(text, start):
        if depth or token[0] not in (",", ")"):
            depth += (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}"))
            continue
        if written := text[start : token.start()].strip():
            key, _, value = written.partition("=")
            arguments[key.strip()] = decoded(value, f"The argument '{key.strip():.60}'")
        start = token.end()
        if token[0] == ")":
            return arguments, start
    raise UserError("A call's bracket is never closed.")


def _results(message: Message) -> list[Message]:
    with suppress(UserError):
        listed = decoded(message.content, "A result")
        if listed and isinstance(listed, list) and all(map(_is_result, listed)):
            return [replace(message, content=text_of(item["results"]), name=str(item["name"])) for item in listed]
    return [message]


def _is_result(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"name", "results"}
