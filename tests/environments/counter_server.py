"""An MCP server with state, for the tests. With an argument, it speaks HTTP on that inherited socket."""

import os
import socket
import sys

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("counter", log_level="CRITICAL")
added = []


@server.tool()
def add(amount: int) -> int:
    """Add to the total."""
    if amount < 0:
        raise ToolError("Only upwards.")
    added.append(amount)
    return sum(added)


@server.tool()
def describe() -> dict:
    return {"pid": os.getpid(), "variables": sorted(os.environ)}


@server.tool()
def crash() -> None:
    os._exit(1)


@server.tool()
async def hang() -> None:
    await anyio.sleep_forever()


if __name__ == "__main__":
    if sys.argv[1:]:
        listener = socket.socket(fileno=int(sys.argv[1]))
        uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
    else:
        server.run("stdio")
