"""The parser of mirau's turns. Standard library only: exports carry a copy."""

import re
from typing import cast, get_args

from ..trajectory import Message, ParsedTurn, ThinkType, ToolCall
from .parsing import COMMON_TAGS, MalformedCall, Scanner, split_thinking, unescape

TAGS = (*COMMON_TAGS, "<call id=", "</call>", "<response id=", "</response>")
# The least reasoning, in characters, of each type: about 100 and 500 tokens.
MID_THINKING, COMPLEX_THINKING = 400, 2000

_CALL_MARKUP = re.compile(r"</?tool_call>|<call id=|</call>")


def think_type_for(reasoning_length: int) -> ThinkType:
    """The think type of reasoning that is so many characters long."""
    if reasoning_length < MID_THINKING:
        return "quick"
    return "mid" if reasoning_length < COMPLEX_THINKING else "complex"


def parse(text: str) -> ParsedTurn:
    reasoning, label, rest = split_thinking(text, "<tool_call>")
    think_type = cast(ThinkType, label) if label in get_args(ThinkType) else None
    if reasoning is not None:
        rest = rest.removeprefix("\n")
    if not (markup := _CALL_MARKUP.search(rest)):
        return ParsedTurn(Message("assistant", unescape(rest), reasoning, think_type))
    try:
        calls = _read_calls(Scanner(rest, markup.start()))
    except MalformedCall as problem:
        return ParsedTurn(Message("assistant", text), str(problem))
    content = unescape(rest[: markup.start()].removesuffix("\n"), TAGS)
    return ParsedTurn(Message("assistant", content, reasoning, think_type, calls))


def _read_calls(scanner: Scanner) -> tuple[ToolCall, ...]:
    scanner.expect("<tool_call>", "Calls must stand between <tool_call> and </tool_call>.")
    calls: list[ToolCall] = []
    while scanner.take(r'<call id="[^"<>]*">'):
        position = len(calls)
        body = scanner.json_object(f"Call {position}")
        if body.keys() != {"name", "args"} or not isinstance(body["name"], str) or not isinstance(body["args"], dict):
            raise MalformedCall(f'Call {position} must have exactly two keys: "name", a string, and "args", an object.')
        scanner.expect("</call>", f"Call {position} must be closed with </call> right after its JSON.")
        calls.append(ToolCall(body["name"], body["args"], str(position)))
    if not calls:
        raise MalformedCall('Each call inside <tool_call> must open with a tag such as <call id="0">.')
    scanner.expect("</tool_call>", "The calls must be closed with </tool_call>.")
    scanner.expect(r"\Z", "Nothing may follow </tool_call>. Put every call in one block, at the end of the turn.")
    return tuple(calls)
