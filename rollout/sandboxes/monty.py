"""Monty: an interpreter for a subset of Python that has no system calls to misuse."""

import ast
import asyncio
import os
import sys
import warnings
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from pydantic_monty import (
    AsyncMonty,
    AsyncMontySession,
    MontyCrashedError,
    MontyError,
    MontyRuntimeError,
    MontySyntaxError,
    MountDir,
)

from ...data.errors import UserError
from ..errors import Outage
from .folder import DIRECTORY, Folder
from .inside.repl import MAX_ERROR_CHARS
from .inside.usage import WORK
from .sandbox import STATE_LOST, Execution, Output, Sandbox, SandboxPool
from .settings import MEGABYTE, SandboxSettings

MAX_WORKERS = 4096  # An episode keeps its worker, so a low cap would make episodes wait for each other.
MAX_FILE_OPERATIONS = 2000  # In an episode. They are not on its clock, so this bounds their time too.


@asynccontextmanager
async def open_pool(settings: SandboxSettings) -> AsyncIterator[SandboxPool]:
    async with AsyncExitStack() as stack:
        try:
            # The limit counts CPU time, so that a busy machine does not change rewards. Wall time is a backstop.
            workers = await stack.enter_async_context(
                AsyncMonty(
                    max_processes=MAX_WORKERS,
                    execution_clock="cpu" if sys.platform == "linux" else "wall",
                    request_timeout=60 + 10 * settings.timeout_seconds,
                )
            )
        except (MontyError, OSError, RuntimeError) as error:
            raise UserError(
                f"The monty sandbox cannot start: {error}. Run `pip install --force-reinstall pydantic-monty`."
            ) from error
        yield SandboxPool(settings, MontySandbox.supports_shell, lambda: MontySandbox(settings, workers))


class MontySandbox(Sandbox):
    supports_shell = False

    def __init__(self, settings: SandboxSettings, workers: AsyncMonty) -> None:
        super().__init__(settings)
        self._workers = workers
        self._session: AsyncMontySession | None = None
        self._directory: TemporaryDirectory[str] | None = None
        self._files: Folder | None = None

    async def run_python(self, code: str) -> Execution:
        output = Output(self.settings.max_output_chars)
        async with self._turn:
            try:
                await self._feed(code.encode(errors="replace").decode(), output)
            except (MontyRuntimeError, MontySyntaxError, MontyCrashedError) as error:
                return Execution(str(output), await self._explain(error))
            except asyncio.CancelledError:
                await self._end_session()
                raise
            except (MontyError, OSError, RuntimeError) as error:
                await self._end_session()
                raise Outage(f"The monty sandbox failed: {error}") from error
        return Execution(str(output))

    async def close(self) -> None:
        await self._end_session()
        if self._files and self._directory:
            self._files.close()
            self._directory.cleanup()
            self._files = self._directory = None

    async def _folder(self) -> Folder:
        if self._files is None:
            self._directory = TemporaryDirectory(prefix="tooltune-sandbox-")
            Path(self._directory.name, WORK).mkdir()
            self._files = Folder(os.open(self._directory.name, DIRECTORY))
        return self._files

    async def _feed(self, code: str, output: Output) -> None:
        free_bytes = max(0, self.settings.disk_mb * MEGABYTE - (await self._folder()).used_bytes())
        assert self._directory
        if self._session is None:
            self._session = await self._workers.checkout(
                limits={
                    "max_feed_duration_secs": self.settings.timeout_seconds,
                    "max_memory": self.settings.memory_mb * MEGABYTE,
                    "max_suspensions": MAX_FILE_OPERATIONS,
                },
                os_policy={"sleep": "zero"},
                assert_message_annotations=False,
            ).__aenter__()
        with MountDir(
            host_path=Path(self._directory.name, WORK),
            virtual_path="/work",
            mode="read-write",
            write_bytes_limit=free_bytes,
        ) as mount:
            value = await self._session.feed_run(
                _printing_last_expression(code), mount=mount, print_callback=lambda _, text: output.write(text)
            )
            if value is not None:  # Syntax that Monty knows and this interpreter does not.
                output.write(f"{value}\n")

    async def _explain(self, error: MontyRuntimeError | MontySyntaxError | MontyCrashedError) -> str:
        if isinstance(error, MontyCrashedError):
            await self._end_session()
            if not error.timed_out:
                raise Outage(f"The monty sandbox's worker died: {error}") from error
            return f"{self._out_of_time()} {STATE_LOST}"
        message = error.display("type-msg")
        # A limit stops Monty in mid-operation, after which its heap cannot be trusted.
        for start, explanation in (
            ("TimeoutError: feed time limit", self._out_of_time()),
            ("MemoryError", self._out_of_memory()),
        ):
            if message.startswith(start):
                await self._end_session()
                return f"{explanation} {STATE_LOST}"
        return message[:MAX_ERROR_CHARS]

    async def _end_session(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.__aexit__(None, None, None)


def _printing_last_expression(code: str) -> str:
    """Have the sandbox take the repr: it alone can call a class's own `__repr__`, and under its limits."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return code
    if not statements or not isinstance(last := statements[-1], ast.Expr):
        return code
    lines = code.encode().splitlines(keepends=True)
    before = b"".join(lines[: last.lineno - 1]) + lines[last.lineno - 1][: last.col_offset]
    return f"{before.decode()}_ = ({ast.get_source_segment(code, last)})\nif _ is not None: print(repr(_))"
