"""A recipe's list of tools, and the opening of it."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, ClassVar

from pydantic import Field, model_validator

from ...data.errors import UserError, suggest
from ...data.registry import register_lazy, resolve
from ...data.settings import Settings
from ..environment import SandboxNeed, Session
from ..options import Options
from ..parameters import construct
from ..tool import BoundTool, ToolLike, bind

register_lazy(
    "tool",
    {
        "python": f"{__package__}.sandboxed:Python",
        "mirothinker_python": f"{__package__}.sandboxed:MiroThinkerPython",
        "linux": f"{__package__}.sandboxed:Linux",
        "mcp": f"{__package__}.mcp:McpServer",
        "web": f"{__package__}.web:Web",
        "documents": f"{__package__}.documents:Documents",
    },
)

ToolSource = Callable[[Session], Awaitable[Sequence[ToolLike]]]
"""Gives an episode its tools."""


class ToolSet(Settings):
    """Tools that share options or a connection. Its fields are the recipe's `options`."""

    needs_sandbox: ClassVar[SandboxNeed] = None

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        raise NotImplementedError

    @asynccontextmanager
    async def open(self) -> AsyncIterator[ToolSource]:
        """Override this instead of `tools` to hold something for the whole run."""
        yield self.tools


class Functions(ToolSet):
    functions: list[Any]

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return self.functions


class ToolSettings(Settings):
    """An entry in a list of tools. A bare string is the name."""

    name: str
    """`python`, `mirothinker_python`, `linux`, `mcp`, `web`, `documents`, or a function as `file.py:function`."""
    options: Options = Field(default_factory=dict)
    """The settings of a tool set."""
    exclude: list[str] = Field(default_factory=list)
    """Tools of the set that the model is not given."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def build(self) -> ToolSet:
        found = resolve("tool", self.name)
        if inspect.isclass(found) and issubclass(found, ToolSet):
            return construct(found, self.options, f"Tool set '{self.name}'")
        functions = list(found) if isinstance(found, list | tuple) else [found]
        if not all(inspect.isroutine(function) or isinstance(function, BoundTool) for function in functions):
            raise UserError(f"Tool '{self.name}' must be a function, a list of functions or a ToolSet class.")
        if self.options:
            raise UserError(f"Tool '{self.name}' is a plain function, so it takes no options.")
        for function in filter(inspect.isroutine, functions):
            bind(function, session=object())  # A signature that cannot work is found before the model loads.
        return Functions(functions=functions)

    def select(self, tools: Sequence[ToolLike], session: Session) -> list[BoundTool]:
        bound = [tool if isinstance(tool, BoundTool) else bind(tool, session=session) for tool in tools]
        offered = [tool.schema.name for tool in bound]
        for name in self.exclude:
            if name not in offered:
                raise UserError(f"Tool set '{self.name}' has no '{name}' to exclude. {suggest(name, offered)}")
        return [tool for tool in bound if tool.schema.name not in self.exclude]


@asynccontextmanager
async def open_tools(
    listed: Sequence[ToolSettings],
) -> AsyncIterator[Callable[[Session], Awaitable[list[BoundTool]]]]:
    """Start the listed tools for a run: `async with open_tools(listed) as tools: await tools(session)`."""
    async with AsyncExitStack() as stack:
        sources = [await stack.enter_async_context(entry.build().open()) for entry in listed]

        async def tools(session: Session) -> list[BoundTool]:
            pairs = zip(listed, sources, strict=True)
            return [tool for entry, source in pairs for tool in entry.select(await source(session), session)]

        yield tools
