"""Trajectories as OpenAI chat rows, the form in which tooltune saves them. Nothing is lost on the way."""

import json
from functools import lru_cache
from typing import Any, cast, get_args

from .errors import UserError
from .schemas import as_json_schema
from .trajectory import Message, PreferencePair, Role, ThinkType, Tool, ToolCall, Trajectory
from .values import decoded, finite_number, present, text_of

_ROLES: dict[str, Role] = {"developer": "system", "function": "tool", **{role: role for role in get_args(Role)}}
_OWN_KEYS = {"messages", "tools", "chat_template_kwargs", "task_id", "reward", "metadata"}


def tool_to_openai(tool: Tool) -> dict[str, Any]:
    function = present(name=tool.name, description=tool.description or None, parameters=tool.parameters)
    function |= present(strict=tool.strict, server=tool.server, return_type=tool.return_type)
    return {"type": "function", "function": function}


def tool_from_openai(given: Any) -> Tool:
    """Also reads a bare function, and Anthropic's and MCP's names for the schema."""
    tool = decoded(given, "A tool")
    function = tool.get("function") or tool if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"A tool must be an object with a name, not {given!r:.80}.")
    schema = function.get("parameters") or function.get("input_schema") or function.get("inputSchema") or {}
    return Tool(
        function["name"],
        text_of(function.get("description")),
        as_json_schema(decoded(schema, f"The schema of '{function['name']}'"), function.get("required")),
        text_of(function.get("server")) or None,
        text_of(function.get("return_type")) or None,
        function.get("strict"),
    )


def call_from_openai(given: Any) -> ToolCall:
    """Also reads a bare function, and the other usual names for its arguments."""
    call = decoded(given, "A call")
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f"A call must be an object with a name, not {given!r:.80}.")
    keys = ("arguments", "args", "parameters", "input")
    arguments = next((function[key] for key in keys if function.get(key) not in (None, "")), {})
    what = f"The argument text of '{function['name']}'"
    arguments = decoded(decoded(arguments, what), what)  # some files encode it twice
    if arguments not in (None, []) and not isinstance(arguments, dict):
        raise UserError(f"The arguments of '{function['name']}' must be an object, not {arguments!r:.80}.")
    id = call.get("call_id", call.get("id"))
    return ToolCall(function["name"], arguments or {}, _optional_text(id), _optional_text(call.get("server")))


def message_to_openai(message: Message, *, object_arguments: bool = False) -> dict[str, Any]:
    """Arguments are JSON text, as the API has them, or with `object_arguments` objects, as templates take them."""
    calls = []
    for call in message.tool_calls:
        arguments = call.arguments if object_arguments else json.dumps(call.arguments, ensure_ascii=False)
        function = {"name": call.name, "arguments": arguments}
        calls.append(present(id=call.id, type="function", function=function, server=call.server))
    return present(
        role=message.role,
        content=message.content,
        reasoning_content=message.reasoning,
        think_type=message.think_type,
        tool_calls=calls or None,
        tool_call_id=message.tool_call_id,
        name=message.name,
        is_error=message.is_error or None,
        weight=None if message.train else 0,
    )


def message_from_openai(given: Any) -> Message:
    if not isinstance(given, dict):
        raise UserError(f"A message must be an object, not {given!r:.80}.")
    if (role := _ROLES.get(str(given.get("role")))) is None:
        raise UserError(f"Unknown role {given.get('role')!r:.80}. The roles are system, user, assistant and tool.")
    calls = decoded(given.get("tool_calls") or given.get("function_call") or [], "tool_calls") or []
    if calls and role != "assistant":
        raise UserError(f"A {role} message cannot hold tool calls.")
    if (think_type := given.get("think_type")) not in (None, *get_args(ThinkType)):
        raise UserError(f"think_type must be quick, mid or complex, not {think_type!r:.80}.")
    reasoning = given.get("reasoning_content")
    if reasoning is None:
        reasoning = given.get("reasoning") or given.get("thinking") or None
    return Message(
        role,
        text_of(given.get("content") if given.get("content") is not None else given.get("refusal")),
        None if reasoning is None else text_of(reasoning),
        cast(ThinkType | None, think_type),
        tuple(call_from_openai(call) for call in (calls if isinstance(calls, list) else [calls])),
        _optional_text(given.get("tool_call_id")),
        _optional_text(given.get("name")),
        bool(given.get("is_error")),
        train=all(given.get(key) != 0 for key in ("weight", "loss", "train")),
    )


def to_row(trajectory: Trajectory) -> dict[str, Any]:
    return present(
        messages=[message_to_openai(message) for message in trajectory.messages],
        tools=[tool_to_openai(tool) for tool in trajectory.tools] or None,
        chat_template_kwargs=trajectory.variables or None,
        task_id=trajectory.task_id,
        reward=trajectory.reward,
        metadata=trajectory.metadata or None,
    )


def from_row(row: dict[str, Any]) -> Trajectory:
    """The inverse of `to_row`. Other top-level keys, such as an episode's `stop_reason`, join the metadata."""
    if not isinstance(row.get("messages"), list):
        raise UserError("'messages' must be a list.")
    return with_row_fields([message_from_openai(message) for message in row["messages"]], row)


def with_row_fields(messages: list[Message], row: dict[str, Any]) -> Trajectory:
    """A trajectory of these messages, with everything else taken from the row."""
    variables = decoded(row.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise UserError("'chat_template_kwargs' must be an object.")
    metadata = row.get("metadata") or {}
    extras = {key: value for key, value in row.items() if key not in _OWN_KEYS}
    return Trajectory(
        messages,
        tools_from_openai(row.get("tools")),
        dict(variables),
        _optional_text(row.get("task_id")),
        finite_number(row.get("reward"), "reward"),
        (metadata if isinstance(metadata, dict) else {"metadata": metadata}) | extras,
    )


def tools_from_openai(given: Any) -> list[Tool]:
    if given and isinstance(given, str):
        return list(_tools_from_text(given))
    return [tool_from_openai(tool) for tool in (given if isinstance(given, list) else [given] if given else [])]


@lru_cache(maxsize=64)
def _tools_from_text(text: str) -> list[Tool]:
    return tools_from_openai(decoded(text, "The tool list"))


def pair_to_row(pair: PreferencePair) -> dict[str, Any]:
    """TRL's preference layout with an implicit prompt: each side is a whole conversation."""
    chosen, rejected = to_row(pair.chosen), to_row(pair.rejected)
    row = {"chosen": chosen.pop("messages"), "rejected": rejected.pop("messages"), **chosen}
    differing = [key for key in sorted(chosen.keys() | rejected.keys()) if chosen.get(key) != rejected.get(key)]
    return row | {f"rejected_{key}": rejected.get(key) for key in differing}


def _optional_text(value: Any) -> str | None:
    return None if value is None else str(value)
