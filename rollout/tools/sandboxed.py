"""The tool sets that work in the episode's sandbox, as recipes name them."""

from collections.abc import Sequence

from ..environment import Session
from ..tool import ToolLike
from .linux import linux_tools
from .python import mirothinker_python_tools, python_tools
from .settings import ToolSet


class Python(ToolSet):
    needs_sandbox = "python"

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return python_tools(session)


class MiroThinkerPython(ToolSet):
    needs_sandbox = "python"

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return mirothinker_python_tools(session)


class Linux(ToolSet):
    needs_sandbox = "shell"

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return linux_tools(session)
