"""What every sandbox offers."""

import asyncio
import errno
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from ...data.errors import UserError
from ..errors import ToolError
from .folder import Folder
from .settings import MEGABYTE, SandboxSettings

STATE_LOST = "Python was restarted, so its variables are gone."


@dataclass(frozen=True)
class Execution:
    """The result of one call. What the code did wrong is an `error`; a broken sandbox raises `Outage` instead."""

    output: str
    """Standard output and error, then the repr of a last expression, as in a REPL."""
    error: str | None = None
    """The exception, or the limit that stopped the call."""
    exit_code: int | None = None
    """Of a command that ran to its end."""

    def text(self) -> str:
        """The output as a tool's result. A failure raises a ToolError that keeps what was printed before it."""
        output = self.output.rstrip("\n")
        failure = self.error or (f"Exit code {self.exit_code}" if self.exit_code else None)
        if failure:
            raise ToolError(f"{output}\n{failure}" if output else failure)
        return output


class Output:
    """Keeps the start of a call's output."""

    def __init__(self, max_chars: int) -> None:
        self._max_chars = max_chars
        self._kept = ""

    def write(self, text: str) -> None:
        self._kept += text[: self._max_chars + 1 - len(self._kept)]

    def __str__(self) -> str:
        if len(self._kept) <= self._max_chars:
            return self._kept
        return f"{self._kept[:-1]}\n[output cut at {self._max_chars} characters]"


class Sandbox(ABC):
    """One episode's Python state and working folder. It starts on first use, and runs one call at a time."""

    supports_shell: bool

    def __init__(self, settings: SandboxSettings) -> None:
        self.settings = settings
        self._turn = asyncio.Lock()

    @abstractmethod
    async def run_python(self, code: str) -> Execution: ...

    async def run_command(self, command: str, stdin: str = "") -> Execution:
        """Run `command` in a new bash that starts in the working folder."""
        raise self.no_shell()

    async def list_processes(self) -> dict[int, str]:
        """The command line of each of the episode's processes, by id."""
        raise self.no_shell()

    def no_shell(self) -> UserError:
        return UserError(f"The {self.settings.name} sandbox has no shell. Set `sandbox` to bubblewrap or landlock.")

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _folder(self) -> Folder: ...

    async def write_file(self, path: str, content: bytes) -> None:
        """Write a file, and any missing parents, at a path relative to the working folder."""
        async with self._turn:
            folder = await self._folder()
            if folder.used_bytes() + len(content) > self.settings.disk_mb * MEGABYTE:
                raise OSError(errno.ENOSPC, f"No room within sandbox.disk_mb ({self.settings.disk_mb})", path)
            folder.write(path, content)

    async def read_file(self, path: str) -> bytes:
        """A regular file of the working folder. Anything else, such as a link or a pipe, raises OSError."""
        async with self._turn:
            return (await self._folder()).read(path, self.settings.disk_mb * MEGABYTE)

    async def list_files(self) -> list[str]:
        """The sorted paths of all that the working folder holds, other than folders. Links are not followed."""
        async with self._turn:
            return (await self._folder()).paths()

    def _out_of_time(self) -> str:
        return f"TimeoutError: stopped at the time limit of {self.settings.timeout_seconds:g} s."

    def _out_of_memory(self) -> str:
        return f"MemoryError: stopped at the memory limit of {self.settings.memory_mb} MB."


@dataclass(frozen=True)
class SandboxPool:
    """Gives each episode of a run its own sandbox."""

    settings: SandboxSettings
    supports_shell: bool
    create: Callable[[], Sandbox]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sandbox]:
        sandbox = self.create()
        try:
            yield sandbox
        finally:
            # A cancelled episode must still end its processes.
            await asyncio.shield(sandbox.close())
