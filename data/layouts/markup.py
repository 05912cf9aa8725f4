"""Calls, results and thinking that a data set wrote as text: mirau, MiroThinker, Hermes and ReAct.

These readers take the sloppiness of recorded data in their stride. Sampled text goes to a dialect's strict parser.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from ..dialects import mirau, mirothinker
from ..dialects.parsing import split_thinking, unescape
from ..errors import UserError
from ..findings import is_malformed_call
from ..openai_format import call_from_openai
from ..trajectory import Message, ThinkType, ToolCall
from ..values import decoded, text_of

_GAP = r"(?:\s|\\n)*"  # Hermes has rows whose line breaks were escaped once too often
_CALL_OPEN = re.compile(rf"<tool_call>{_GAP}(?=[{{\[]|<call id=|<function=)|<use_mcp_tool>\s*(?=<)")
_MIRAU_CALL = re.compile(r"""\s*<call id=["']?([^"'<>]*)["']?>""")
_MCP_HEAD = re.compile(r"(?:<server_name>([^<]*)</server_name>)?\s*<tool_name>([^<]*)</tool_name>\s*(<arguments>)?")
_REACT = re.compile(r"^Action: *(\S+) *\nAction Input: *(\{.*\})\Z", re.MULTILINE | re.DOTALL)
_MIRAU_RESULT = re.compile(r'\s*<response id="([^"]*)"[^<>]*>\n?(.*?)\n?</response>', re.DOTALL)
_HERMES_RESULT = re.compile(r'\s*<tool_response(?: name="([^"]*)")?>\n?(.*?)\n?</tool_response>', re.DOTALL)


def lift_markup(messages: list[Message], has_tools: bool, *, keep_malformed: bool) -> list[Message]:
    """The same conversation with typed calls, results and reasoning."""
    lifted: list[Message] = []
    style = None
    for index, message in enumerate(messages):
        if message.role != "assistant":
            lifted += _results(message, style) if style and message.role != "system" else [message]
            if style == "mirothinker" or lifted[-1].role != "tool":
                style = None
        elif is_malformed_call(messages, index):
            lifted.append(message)
            style = None
        else:
            try:
                turn, style = _assistant_turn(message, has_tools)
            except UserError as error:
                if not keep_malformed:
                    raise UserError(f"Message {index + 1}: {error}") from None
                turn, style = message, None
            lifted.append(turn)
    return _split_listed_results(lifted)


def _assistant_turn(message: Message, has_tools: bool) -> tuple[Message, str | None]:
    """The turn, and the markup that its calls were written in."""
    if message.reasoning is None and "</think>" in message.content:
        reasoning, label, rest = split_thinking(message.content, _CALL_OPEN)
        if reasoning is not None:
            think_type: Any = label if label in get_args(ThinkType) else message.think_type
            message = replace(
                message, content=rest.lstrip("\n"), reasoning=reasoning.strip("\n") or None, think_type=think_type
            )
    if message.tool_calls:
        return message, None
    text, calls = read_tagged_calls(message.content)
    if calls:
        style = "mirothinker" if _CALL_OPEN.findall(message.content)[0].startswith("<use_mcp_tool>") else "tagged"
        return replace(message, content=text, tool_calls=calls), style
    text = text.rstrip().removesuffix("Observation:").rstrip()
    if has_tools and text.endswith("}") and (action := _REACT.search(text)):
        call = call_from_openai({"name": action[1], "arguments": action[2]})
        return replace(message, content=text[: action.start()].strip(), tool_calls=(call,)), "react"
    return message, None


def read_tagged_calls(text: str) -> tuple[str, tuple[ToolCall, ...]]:
    """The text around the calls, and the calls. A <tool_call> inside a code fence is only quoted."""
    prose, calls, position, searched, fences = [], [], 0, 0, 0
    while opening := _CALL_OPEN.search(text, searched):
        fences += text.count("```", searched, opening.start())
        searched = opening.end()
        if fences % 2 and opening[0].startswith("<tool_call>"):
            continue
        prose.append(text[position : opening.start()])
        read = _read_mcp_call if opening[0].startswith("<use_mcp_tool>") else _read_call_block
        found, position = read(text, opening.end())
        calls, searched = calls + found, position
    if not calls:
        return text, ()
    around = "\n".join(filter(None, (part.strip() for part in [*prose, text[position:]])))
    return unescape(around, mirau.TAGS + mirothinker.TAGS), tuple(calls)


def _enclosed(text: str, start: int, closing: str) -> tuple[str, int]:
    """The text up to a closing tag that is not inside its JSON, and the position after that tag."""
    start = search_from = len(text) - len(text[start:].lstrip())
    with suppress(ValueError, RecursionError):
        search_from = json.JSONDecoder(strict=False).raw_decode(text, start)[1]
    end = text.find(closing, search_from)
    body, after = (text[start:], len(text)) if end < 0 else (text[start:end], end + len(closing))
    return body.strip().removesuffix("\\n"), after


def _read_call_block(text: str, position: int) -> tuple[list[ToolCall], int]:
    calls = []
    while head := _MIRAU_CALL.match(text, position):
        body, position = _enclosed(text, head.end(), "</call>")
        calls.append(replace(call_from_openai(body), id=head[1]))
    body, position = _enclosed(text, position, "</tool_call>")
    if calls and not body:
        return calls, position
    written = decoded(body, "The call")
    for call in written if isinstance(written, list) else [written]:
        # A misplaced brace leaves the name among the arguments in many Hermes rows.
        if isinstance(call, dict) and call.keys() == {"arguments"} and isinstance(call["arguments"], dict):
            call["name"] = call["arguments"].pop("name", None)
        calls.append(call_from_openai(call))
    return calls, position


def _read_mcp_call(text: str, position: int) -> tuple[list[ToolCall], int]:
    if not (head := _MCP_HEAD.match(text, position)):
        raise UserError("A <use_mcp_tool> block has no <tool_name>.")
    arguments, position = _enclosed(text, head.end(), "</arguments>") if head[3] else ("", head.end())
    rest, position = _enclosed(text, position, "</use_mcp_tool>")
    if rest:
        raise UserError(f"A <use_mcp_tool> block holds more than a call: {rest!r:.60}")
    server = (head[1] or "").strip()
    call = call_from_openai({"name": head[2].strip(), "arguments": arguments})
    return [replace(call, server=None if server in ("", mirothinker.DEFAULT_SERVER) else server)], position


def _results(message: Message, style: str) -> list[Message]:
    """The results in a message that follows calls written as text, then anything else that it says."""
    text = message.content
    if style == "mirothinker":
        return [replace(message, role="tool", content=unescape(text, mirothinker.TAGS))]
    if style == "react" and text.startswith("Observation:"):
        return [replace(message, role="tool", content=text.removeprefix("Observation:").strip())]
    results, position = [], 0
    if opening := re.match(r"\s*<tool_response>(?=\s*<response id=)", text):
        position = opening.end()
        while found := _MIRAU_RESULT.match(text, position):
            results.append(Message("tool", unescape(found[2], mirau.TAGS), tool_call_id=found[1]))
            position = found.end()
    else:
        while found := _HERMES_RESULT.match(text, position):
            results.append(_hermes_result(found[1], found[2]))
            position = found.end()
    if not results:
        return [message]
    rest = text[position:].strip().removeprefix("</tool_response>").strip()
    return [*results, replace(message, content=rest)] if rest else results


def _hermes_result(name: str | None, body: str) -> Message:
    if body.startswith(('{"name"', "{'name'")):
        with suppress(UserError):
            wrapper = decoded(body, "A result")
            if isinstance(wrapper, dict) and wrapper.keys() == {"name", "content"}:
                return Message("tool", text_of(wrapper["content"]), name=str(wrapper["name"]))
    return Message("tool", body, name=name)


def _split_listed_results(messages: list[Message]) -> list[Message]:
    """ShareGPT answers several calls with one observation that lists their results."""
    split = []
    for index, message in enumerate(messages):
        calls = len(messages[index - 1].tool_calls) if index and message.role == "tool" else 0
        listed = None
        if calls > 1 and not message.tool_call_id and all(m.role != "tool" for m in messages[index + 1 : index + 2]):
            with suppress(UserError):
                listed = decoded(message.content, "A result")
        if isinstance(listed, list) and len(listed) == calls:
            split += [replace(message, content=text_of(item)) for item in listed]
        else:
            split.append(message)
    return split
