"""Typed Python functions as tools, and the running of a model's calls."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from ..data.errors import UserError, suggest
from ..data.settings import describe_invalid
from ..data.trajectory import Message, Tool, ToolCall
from .errors import Outage, ToolError


@dataclass(frozen=True)
class BoundTool:
    schema: Tool
    run: Callable[[dict[str, Any]], Awaitable[str]]


ToolLike = BoundTool | Callable[..., Any]


def bind(function: Callable[..., Any], *, server: str | None = None) -> BoundTool:
    """A tool whose schema comes from the function's signature and docstring."""
    description, arguments_model, parameters = _describe(function)

    async def run(arguments: dict[str, Any]) -> str:
        try:
            checked = arguments_model.model_validate(arguments)
        except ValidationError as error:
            raise ToolError(f"Bad arguments. {describe_invalid(error)}") from None
        named = {field.alias or name: getattr(checked, name) for name, field in arguments_model.model_fields.items()}
        result = await call_function(function, **named)
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return BoundTool(Tool(function.__name__, description, parameters, server), run)


async def call_function(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Await a user's function, sync or async, without holding up the other episodes."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **named)
    result = await asyncio.to_thread(function, *arguments, **named)
    return await result if inspect.isawaitable(result) else result


class Toolbox:
    """The tools of one episode."""

    def __init__(self, tools: Iterable[ToolLike]) -> None:
        self._tools: dict[str, BoundTool] = {}
        for tool in tools:
            bound = tool if isinstance(tool, BoundTool) else bind(tool)
            if self._tools.setdefault(bound.schema.name, bound) is not bound:
                raise UserError(f"Two tools are named '{bound.schema.name}'.")

    @property
    def schemas(self) -> list[Tool]:
        return [tool.schema for tool in self._tools.values()]

    async def call(self, call: ToolCall, timeout_s: float | None = None) -> Message:
        """The result of a call. Whatever the model got wrong comes back as an error that it can read."""
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                text = await self._find(call.name).run(call.arguments)
            return Message("tool", text, tool_call_id=call.id, name=call.name)
        except (Outage, UserError):
            raise
        except ToolError as error:
            text = str(error)
        except Exception as error:
            text = f"No result within {timeout_s} s." if deadline.expired() else f"{type(error).__name__}: {error}"
        return Message("tool", text, tool_call_id=call.id, name=call.name, is_error=True)

    def _find(self, name: str) -> BoundTool:
        if name not in self._tools:
            raise ToolError(f"There is no tool '{name}'. {suggest(name, self._tools) if self._tools else ''}".strip())
        return self._tools[name]


class _UntitledSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


# Every episode binds its own closures, and building a schema takes a millisecond.
_descriptions: dict[tuple[Any, ...], tuple[str, type[BaseModel], dict[str, Any]]] = {}


def _describe(function: Callable[..., Any]) -> tuple[str, type[BaseModel], dict[str, Any]]:
    signature = inspect.signature(function)
    key = (getattr(function, "__code__", function), function.__name__, function.__doc__, str(signature))
    if key not in _descriptions:
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        explained = {parameter.arg_name: parameter.description for parameter in docstring.params}
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for place, (name, parameter) in enumerate(signature.parameters.items()):
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UserError(f"Tool '{function.__name__}': a model cannot pass '{parameter}' by name.")
            default = ... if parameter.default is parameter.empty else parameter.default
            description: dict[str, Any] = {"description": explained[name]} if explained.get(name) else {}
            # Aliases let an argument be called `json`, `schema` or `copy`, which BaseModel has taken.
            fields[f"argument_{place}"] = (hints.get(name, Any), Field(default, alias=name, **description))
        model = create_model(function.__name__, __config__=ConfigDict(extra="forbid"), **fields)
        schema = model.model_json_schema(schema_generator=_UntitledSchema)
        parameters = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        _descriptions[key] = ((docstring.description or "").strip(), model, parameters)
    return _descriptions[key]
