"""Messages as OpenAI, Anthropic, ShareGPT, LLaMA-Factory, ms-swift and SWE-agent write them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeGuard

from ..dialects.parsing import split_thinking
from ..errors import UserError, suggest
from ..openai_format import call_from_openai, message_from_openai
from ..trajectory import Message
from ..values import decoded, text_of
from .markup import read_tagged_calls

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool_call", "function_call", "tool_calls"), "call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "tool_result"), "tool"),
    **dict.fromkeys(("function_response", "function_call_output"), "tool"),
    "reasoning": "reasoning",
}
_CALL_BLOCKS = ("tool_use", "server_tool_use", "mcp_tool_use", "tool_call", "function_call")
_THINKING_BLOCKS = ("thinking", "reasoning", "redacted_thinking")
_TEXT_BLOCKS = ("text", "input_text", "output_text", "refusal")


def _written_role(given: Any) -> str:
    written = isinstance(given, dict) and (given.get("role") or given.get("from") or given.get("type"))
    return str(written or "").strip().lower().replace("-", "_")


def role_of(given: Any) -> str | None:
    """A message's role, where calls and reasoning written as messages of their own count as the assistant's."""
    role = _ROLES.get(_written_role(given))
    return "assistant" if role in ("call", "reasoning") else role


def read_messages(turns: list[Any]) -> list[Message]:
    messages: list[Message] = []
    thought_alone = False
    for number, given in enumerate(turns, 1):
        role = _ROLES.get(_written_role(given))
        try:
            parts = list(_read(given, role))
        except UserError as error:
            raise UserError(f"Message {number}: {error}") from None
        same_turn = role == "call" or (thought_alone and role in ("assistant", "reasoning"))
        if same_turn and messages and messages[-1].role == parts[0].role == "assistant":
            parts[0] = _joined(messages.pop(), parts[0])
        messages += parts
        thought_alone = role == "reasoning"
    return messages


def _read(given: Any, role: str | None) -> Iterator[Message]:
    if not isinstance(given, dict):
        raise UserError(f"It must be an object with a role, not {given!r:.60}.")
    if role is None:
        written = _written_role(given)
        raise UserError(f"Unknown role '{written:.40}'. {suggest(written, _ROLES)}" if written else "It has no role.")
    keys = ("content", "value", "text", "output", *(["system_prompt"] if role == "system" else []))
    content = next((given[key] for key in keys if given.get(key) is not None), None)
    ids = given.get("tool_call_ids")
    call_id = given.get("tool_call_id", given.get("call_id", ids[0] if isinstance(ids, list) and ids else None))
    is_plain = isinstance(content, str) and role not in ("call", "reasoning")
    fields = {"content": content if is_plain else None, "tool_call_id": call_id if role == "tool" else None}
    message = message_from_openai(given | fields | {"role": role_of(given)})
    if given.get("is_demo"):
        message = replace(message, train=False)
    if role == "call":
        yield _call_turn(replace(message, name=None), given if content is None and not message.tool_calls else content)
    elif role == "reasoning":
        yield replace(message, reasoning=text_of(content or given.get("summary") or None) or None)
    elif _is_blocks(content) and (role != "tool" or any(_is_result(block) for block in content)):
        yield from _read_blocks(message, content)
    else:
        yield message if is_plain or content is None else replace(message, content=text_of(content))


def _call_turn(message: Message, content: Any) -> Message:
    if content is None:
        return message
    if _is_blocks(content):
        content = text_of(content)
    if isinstance(content, str):
        reasoning, _, content = split_thinking(content, '"name"')
        message = replace(message, reasoning=reasoning or message.reasoning)
        text, calls = read_tagged_calls(content)
        if calls:
            return replace(message, content=text, tool_calls=calls)
    calls = decoded(content, "The call")
    return replace(message, tool_calls=tuple(map(call_from_openai, calls if isinstance(calls, list) else [calls])))


def _is_blocks(content: Any) -> TypeGuard[list[dict[str, Any]]]:
    return isinstance(content, list) and all(isinstance(item, dict) and "type" in item for item in content)


def _is_result(block: dict[str, Any]) -> bool:
    return str(block["type"]).endswith(("tool_result", "tool_response"))


def _read_blocks(blank: Message, blocks: list[dict[str, Any]]) -> Iterator[Message]:
    """A result inside a message is a message of its own, and splits the rest in two."""
    pending = blank if blank.tool_calls or blank.reasoning or not blocks else None
    for block in blocks:
        kind = block["type"]
        if _is_result(block):
            if pending:
                yield pending
            pending = None
            result = {"content": block.get("content", block.get("value")), "tool_call_id": block.get("tool_use_id")}
            yield message_from_openai(block | result | {"role": "tool"})
            continue
        part = replace(blank, reasoning=None, tool_calls=())
        if kind in _CALL_BLOCKS and blank.role == "assistant":
            part = _call_turn(part, block.get("value") or {key: block[key] for key in block if key != "type"})
        elif kind in _THINKING_BLOCKS:
            thought = next((block[key] for key in ("thinking", "value", "text", "reasoning") if block.get(key)), None)
            part = replace(part, reasoning=text_of(thought) or None)
        elif kind in _TEXT_BLOCKS:
            part = replace(part, content=text_of([block]))
        else:
            raise UserError(f"It holds a block of type '{kind!s:.40}', and tooltune trains on text only.")
        pending = _joined(pending, part) if pending else part
    if pending:
        yield pending


def _joined(first: Message, second: Message) -> Message:
    return replace(
        first,
        content="\n".join(filter(None, (first.content, second.content))),
        reasoning="\n".join(filter(None, (first.reasoning, second.reasoning))) or None,
        tool_calls=first.tool_calls + second.tool_calls,
        train=first.train and second.train,
    )
