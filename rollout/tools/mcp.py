"""An MCP server's tools, over stdio or streamable HTTP."""

import asyncio
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Self

from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.oauth import BearerAuth
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import Field, field_validator, model_validator
from pydantic_core import to_json

from ...data.errors import UserError
from ...data.trajectory import Tool
from ..endpoint import KeyVariable, check_url, read_key
from ..environment import Session
from ..errors import Outage, ToolError
from ..tool import BoundTool
from .settings import ToolSet, ToolSource

_REFERENCE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


class McpServer(ToolSet):
    command: list[str] | None = Field(None, min_length=1)
    """Starts a server that speaks over stdio. `python` means the interpreter that runs tooltune."""
    pass_env: list[KeyVariable] = Field(default_factory=list)
    """The variables that the command is given, beyond basic ones such as `PATH` and `HOME`."""
    url: str | None = None
    """A server that speaks streamable HTTP. Here and in `command`, write a key as `${NAME}`."""
    api_key_env: KeyVariable | None = None
    """The variable that holds the bearer token for `url`."""
    server: str | None = None
    """The name that the model sees, in dialects that group tools. By default, the server's own."""
    shared: bool = False
    """One process or connection for all episodes: much cheaper, and right only if the server keeps no state."""
    timeout_seconds: float = Field(120, gt=0)
    """A server that takes longer to start or to answer is an outage."""

    @field_validator("command", mode="before")
    @classmethod
    def _split(cls, given: Any) -> Any:
        return shlex.split(given) if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        base, mark, query = url.partition("?")
        if mark and not all(_REFERENCE.fullmatch(pair.partition("=")[2]) for pair in query.split("&")):
            raise ValueError("is saved with the run, so write each value in its query as ${NAME}, a variable")
        return check_url(base) + mark + query

    @model_validator(mode="after")
    def _one_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either `command` or `url`")
        if (self.url and self.pass_env) or (self.command and self.api_key_env):
            raise ValueError("`pass_env` goes with `command`, and `api_key_env` with `url`")
        return self

    @property
    def title(self) -> str:
        return f"The MCP server `{self.url or shlex.join(self.command or [])}`"

    def client(self) -> Client:
        if self.url:
            auth = BearerAuth(read_key(self.api_key_env)) if self.api_key_env else None
            return Client(_expanded(self.url), auth=auth, keep_open_on_network_error=True)
        program, *arguments = map(_expanded, self.command or [])
        if missing := [name for name in self.pass_env if name not in os.environ]:
            raise UserError(f"{self.title} needs the environment variable {missing[0]}, which is not set.")
        program = sys.executable if program == "python" else program
        passed = {name: os.environ[name] for name in self.pass_env}
        return Client(StdioServerParameters(command=program, args=arguments, env=passed))

    @asynccontextmanager
    async def open(self) -> AsyncIterator[ToolSource]:
        async with aclosing(Connection(self)) as common:
            try:
                schemas = await common.schemas()
            except Outage as outage:
                raise UserError(str(outage)) from None
            if not self.shared:
                await common.aclose()

            async def tools(session: Session) -> Sequence[BoundTool]:
                own = common if self.shared else await session.resources.enter_async_context(aclosing(Connection(self)))
                return [BoundTool(schema, partial(own.call, schema.name)) for schema in schemas]

            yield tools


class Connection:
    """Connects on first use, and again after the server has gone away."""

    def __init__(self, settings: McpServer) -> None:
        self._settings = settings
        self._current: tuple[asyncio.Task[None], asyncio.Future[Client]] | None = None
        self._holders: set[asyncio.Task[None]] = set()

    async def schemas(self) -> list[Tool]:
        async with self._connected() as client:
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
            server = self._settings.server or (client.server_info.name if client.server_info else None)
        listed = [tool for page in pages for tool in page.tools]
        return [Tool(tool.name, tool.description or "", tool.input_schema, server) for tool in listed]

    async def call(self, name: str, arguments: dict[str, Any]) -> str:
        async with self._connected() as client:
            try:
                result = await client.call_tool(name, arguments)
            except MCPError as error:
                if error.code == types.INVALID_PARAMS:
                    raise ToolError(error.message) from None
                raise
        text = "\n".join(map(_text_of, result.content))
        if not text and result.structured_content is not None:
            text = to_json(result.structured_content).decode()
        if result.is_error:
            raise ToolError(text)
        return text

    async def aclose(self) -> None:
        self._drop()
        await asyncio.shield(asyncio.gather(*self._holders, return_exceptions=True))

    def _drop(self) -> None:
        if self._current:
            self._current[0].cancel()
            self._current = None

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        if self._current is None or self._current[0].done():
            ready: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            holder = asyncio.create_task(_hold(self._settings.client(), ready))
            self._holders.add(holder)
            holder.add_done_callback(self._holders.discard)
            self._current = holder, ready
        used = self._current
        try:
            async with asyncio.timeout(self._settings.timeout_seconds):
                yield await asyncio.shield(used[1])
        except ToolError:
            raise
        except Exception as error:
            if isinstance(error, ConnectionClosedError | SessionNotFoundError) and self._current is used:
                self._drop()
            raise Outage(f"{self._settings.title} failed: {self._explain(error)}") from None

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"no answer within {self._settings.timeout_seconds:g} s."
        said = str(error) or type(error).__name__
        for name in _REFERENCE.findall(self._settings.title):
            said = said.replace(read_key(name), f"${{{name}}}")
        return said


def _expanded(text: str) -> str:
    return _REFERENCE.sub(lambda found: read_key(found[1]), text)


async def _hold(client: Client, ready: "asyncio.Future[Client]") -> None:
    # The client must be entered and left by one task, and it cancels that task when its transport breaks.
    try:
        async with client:
            ready.set_result(client)
            await asyncio.Event().wait()
    except Exception as error:
        if not ready.done():
            ready.set_exception(error)


def _text_of(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink(uri=uri):
            return str(uri)
    return f"[{block.type} left out]"
