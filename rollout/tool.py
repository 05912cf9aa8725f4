"""Typed Python functions as tools, and the running of a model's calls."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from threading import Thread
from typing import Any

import docstring_parser
from pydantic import PydanticInvalidForJsonSchema, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from ..data.errors import UserError, suggest
from ..data.settings import describe_invalid
from ..data.trajectory import Message, Tool, ToolCall
from .errors import Outage, ToolError
from .parameters import Parameters


@dataclass(frozen=True)
class BoundTool:
    schema: Tool
    run: Callable[[dict[str, Any]], Awaitable[str]]


ToolLike = BoundTool | Callable[..., Any]


def bind(function: Callable[..., Any], *, server: str | None = None, session: object = None) -> BoundTool:
    """A tool whose schema comes from the function's signature and docstring.

    A parameter named `session` is given the episode's session, and the model never sees it.
    """
    description = _describe(function)
    if description.parameters.hidden and session is None:
        raise UserError(f"Tool '{function.__name__}' takes the session, so return it as bind(tool, session=session).")
    supplied = dict.fromkeys(description.parameters.hidden, session)

    async def run(arguments: dict[str, Any]) -> str:
        try:
            named = description.parameters.check(arguments)
        except ValidationError as error:
            raise ToolError(f"Bad arguments. {describe_invalid(error)}") from None
        result = await call_function(function, **named, **supplied)
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return BoundTool(Tool(function.__name__, description.text, description.schema, server), run)


async def call_function(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """Await a user's function, sync or async, without holding up the other episodes."""
    if inspect.iscoroutinefunction(function):
        return await function(*arguments, **named)
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function(*arguments, **named))
        except (StopIteration, SystemExit) as error:  # One would never arrive, and the other would end the run.
            outcome.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            outcome.set_exception(error)

    # Not a pool: a few calls that hang would fill it, and would keep the process from exiting.
    Thread(target=work, daemon=True).start()
    result = await asyncio.wrap_future(outcome)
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


@dataclass(frozen=True)
class _Description:
    text: str
    parameters: Parameters
    schema: dict[str, Any]


# Every episode binds its own closures, and building a schema takes a millisecond.
_descriptions: dict[tuple[Any, ...], _Description] = {}


def _describe(function: Callable[..., Any]) -> _Description:
    signature = str(inspect.signature(function))
    key = (getattr(function, "__code__", function), function.__name__, function.__doc__, signature)
    if key not in _descriptions:
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        explained = {parameter.arg_name: parameter.description for parameter in docstring.params}
        parameters = Parameters(function, descriptions=explained, hidden={"session"})
        try:
            schema = parameters.model.model_json_schema(schema_generator=_UntitledSchema)
        except PydanticInvalidForJsonSchema as error:
            raise UserError(f"Tool '{function.__name__}': {error.message}. Use types that JSON can hold.") from None
        schema = {key: value for key, value in schema.items() if key not in ("title", "additionalProperties")}
        _descriptions[key] = _Description((docstring.description or "").strip(), parameters, schema)
    return _descriptions[key]
