"""Tools that run Python in the episode's sandbox."""

from ..environment import Session
from ..errors import ToolError
from ..tool import ToolLike, bind

SANDBOX_ID = "sandbox-1"


def python_tools(session: Session) -> list[ToolLike]:
    sandbox = session.sandbox

    async def python(code: str) -> str:
        """Run Python and return what it prints. Variables last between calls."""
        return (await sandbox.run_python(code)).text()

    return [python]


def mirothinker_python_tools(session: Session) -> list[ToolLike]:
    """MiroThinker's names and arguments. An episode has one sandbox, however often it asks for another."""
    sandbox = session.sandbox
    created = False

    async def create_sandbox(timeout: int = 600) -> str:
        """Get a sandbox for running code. Returns the id that run_python_code needs.

        Args:
            timeout: Seconds for which the sandbox is wanted. It lasts until the task ends.
        """
        nonlocal created
        created = True
        return f"Sandbox created with sandbox_id: {SANDBOX_ID}"

    async def run_python_code(code_block: str, sandbox_id: str) -> str:
        """Run Python in a sandbox and return what it prints. Variables last between calls.

        Args:
            code_block: The source to run.
            sandbox_id: An id from create_sandbox.
        """
        if not created or sandbox_id != SANDBOX_ID:
            raise ToolError(f"There is no sandbox '{sandbox_id}'. Use the id that create_sandbox returns.")
        return (await sandbox.run_python(code_block)).text()

    return [bind(tool, server="tool-python") for tool in (create_sandbox, run_python_code)]
