"""Glaive's function-calling sets: `<functioncall>` text, in one `chat` string or in ShareGPT turns."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..errors import UserError
from ..openai_format import call_from_openai, tools_from_openai
from ..trajectory import Message, ToolCall, Trajectory
from ..values import leading_json

_SPEAKERS = {"USER": "user", "ASSISTANT": "assistant", "FUNCTION RESPONSE": "tool"}
_SPEAKER = re.compile(r"(?:^|(?<=<\|endoftext\|> ))(USER|ASSISTANT|FUNCTION RESPONSE):", re.MULTILINE)
_OFFER = re.compile(r" with access to the following functions\. Use them if required -(?=\s*[{\[])")
_CALL = re.compile(r"<functioncall>\s*(?=\{)")
# The arguments are JSON between single quotes, and an apostrophe inside them is not escaped.
_QUOTED_ARGUMENTS = re.compile(r"""\{\s*"name":\s*"([^"]+)",\s*"arguments":\s*'(.*)'\s*\}""", re.DOTALL)


def split_chat(chat: str) -> list[dict[str, Any]]:
    _, *parts = _SPEAKER.split(chat)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _SPEAKERS[speaker], "content": _without_end(text)} for speaker, text in turns]


def lift_glaive(trajectory: Trajectory) -> None:
    first = trajectory.messages[0]
    if first.role != "system":
        return
    text = first.content.removeprefix("SYSTEM: ")
    if offer := _OFFER.search(text):
        tools, position = [], offer.end()
        with suppress(UserError):
            while True:
                listed, position = leading_json(text, position)
                tools += tools_from_openai(listed)
        if not tools or text[position:].lstrip().startswith("{"):
            raise UserError("The tool list in the system prompt cannot be read.")
        text = f"{text[: offer.start()]}.\n\n{text[position:].strip()}"
        trajectory.tools = trajectory.tools or tools
    elif "with no access to external functions" not in text:
        return
    messages = [replace(first, content=text.strip())]
    for message in trajectory.messages[1:]:
        if message.role == "assistant" and not message.tool_calls:
            message = _assistant_turn(message)
        elif messages[-1].tool_calls and message.content.startswith("FUNCTION RESPONSE:"):
            message = replace(message, role="tool", content=message.content.partition(":")[2].strip())
        messages.append(message)
    trajectory.messages = messages


def _assistant_turn(message: Message) -> Message:
    prose, *calls = _CALL.split(_without_end(message.content))
    return replace(message, content=prose.strip(), tool_calls=tuple(map(_call, calls)))


def _call(text: str) -> ToolCall:
    text = text.strip().removesuffix("</functioncall>").strip()
    if quoted := _QUOTED_ARGUMENTS.fullmatch(text):
        with suppress(ValueError, RecursionError):
            return call_from_openai({"name": quoted[1], "arguments": json.loads(quoted[2], strict=False)})
    return call_from_openai(text)


def _without_end(text: str) -> str:
    return text.strip().removesuffix("<|endoftext|>").rstrip()
