"""Skills as an MCP server."""

from collections.abc import Sequence
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from ...data.trajectory import ToolCall
from ..errors import Outage
from ..sandboxes import SandboxPool, SandboxSettings, open_sandboxes
from ..tool import Toolbox
from .skills import Skill


def skill_server(skills: Sequence[Skill], sandboxes: SandboxPool) -> Server[Any]:
    """Each call of a script gets a fresh sandbox, so that no call sees another's files."""

    async def list_tools(_context: Any, _request: Any) -> types.ListToolsResult:
        schemas = [skill.schema for skill in skills]
        tools = [
            types.Tool(name=tool.name, description=tool.description, input_schema=tool.parameters) for tool in schemas
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(_context: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
        try:
            async with sandboxes.open() as sandbox:
                toolbox = Toolbox(skill.bind(None if skill.script is None else sandbox) for skill in skills)
                result = await toolbox.call(ToolCall(request.name, request.arguments or {}))
            text, failed = result.content, result.is_error
        except Outage as outage:
            text, failed = str(outage), True
        return types.CallToolResult(content=[types.TextContent(text=text)], is_error=failed)

    return Server("skills", on_list_tools=list_tools, on_call_tool=call_tool)


async def serve_skills(skills: Sequence[Skill], sandbox: SandboxSettings) -> None:
    """Serve on standard input and output until the client leaves."""
    async with open_sandboxes(sandbox) as sandboxes, stdio_server() as (incoming, outgoing):
        server = skill_server(skills, sandboxes)
        await server.run(incoming, outgoing, server.create_initialization_options())
