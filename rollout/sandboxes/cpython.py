"""What the bubblewrap and Landlock sandboxes share: tooltune's side of the talk with an episode's keeper."""

import ast
import asyncio
import marshal
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ...data.errors import UserError
from ..errors import Outage
from .folder import Folder
from .inside.usage import MAX_DEPTH, MAX_FILES, TEMPORARY, WORK, kill_members
from .runtime import Runtime, prepare_runtime
from .sandbox import STATE_LOST, Execution, Output, Sandbox, SandboxPool
from .settings import MEGABYTE, SandboxSettings

GRACE_SECONDS = 120
"""How long a keeper on a loaded machine may take, beyond the time limit, before it counts as broken."""
NOBODY = 65534
START_KEEPER = "import sys; sys.path.append(sys.argv[1]); from inside.keeper import main; sys.path.pop(); main()"


@dataclass(frozen=True)
class Launch:
    """How to start one keeper. The paths are as the sandbox sees them."""

    wrapper: list[str]
    links: str
    root: str
    config: dict[str, Any]
    pass_fds: tuple[int, ...] = ()


Launcher = Callable[[], Launch]


@asynccontextmanager
async def open_cpython_pool(
    settings: SandboxSettings, prepare: Callable[[SandboxSettings, Runtime], Launcher], remedy: str
) -> AsyncIterator[SandboxPool]:
    """`prepare` raises OSError where the machine lacks something. One sandbox is then tried out."""
    with TemporaryDirectory(prefix="tooltune-sandboxes-") as folder:
        try:
            if sys.platform != "linux":
                raise OSError("it needs Linux")
            runtime = prepare_runtime(Path(folder).resolve(), settings.packages)
            launcher = prepare(settings, runtime)
            patient = settings.model_copy(update={"timeout_seconds": GRACE_SECONDS})
            async with SandboxPool(patient, True, lambda: CPythonSandbox(patient, runtime, launcher)).open() as trial:
                result = await trial.run_command("python -c 'import zlib' && touch file")
            if result.exit_code != 0:
                raise Outage(f"{result.output} {result.error or ''}".strip())
        except (OSError, Outage) as error:
            reason = str(error.__cause__ or error).rstrip(".")
            raise UserError(f"The {settings.name} sandbox cannot start: {reason}. {remedy}") from error
        yield SandboxPool(settings, True, lambda: CPythonSandbox(settings, runtime, launcher))


def unprivileged_user() -> int | None:
    """For root, an id that nothing else has, so that the kernel counts this sandbox's processes alone."""
    if os.geteuid() != 0:
        return None
    user = 2**30 + secrets.randbelow(2**30)
    ranges = [tuple(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    return user if any(first <= user < first + count for first, _, count in ranges) else NOBODY


def process_rlimit(settings: SandboxSettings, *, counted_alone: bool) -> int:
    """Where the user's other processes count too, this is only a backstop, and the keeper holds the limit."""
    if counted_alone:
        return settings.max_processes + 1
    on_this_machine = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2])
    return on_this_machine + settings.max_processes + 4096


class CPythonSandbox(Sandbox):
    supports_shell = True

    def __init__(self, settings: SandboxSettings, runtime: Runtime, launcher: Launcher) -> None:
        super().__init__(settings)
        self._runtime, self._launcher = runtime, launcher
        self._starting: asyncio.Task[tuple[asyncio.StreamReader, asyncio.StreamWriter, Folder]] | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._requests = 0

    async def run_python(self, code: str) -> Execution:
        return self._execution(await self._ask(kind="python", code=code))

    async def run_command(self, command: str, stdin: str = "") -> Execution:
        return self._execution(await self._ask(kind="command", command=command, stdin=stdin))

    async def list_processes(self) -> dict[int, str]:
        return (await self._ask(kind="processes"))["processes"]

    async def close(self) -> None:
        starting, self._starting = self._starting, None
        if starting:
            with suppress(Outage):
                _, writer, folder = await starting
                folder.close()
                with suppress(OSError):  # Unlike closing, this works even if a forked process has a copy.
                    writer.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
                writer.transport.abort()
        process, self._process = self._process, None
        if process:
            await _reap(process)

    async def _folder(self) -> Folder:
        return (await self._connection())[2]

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, Folder]:
        self._starting = self._starting or asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    async def _start(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, Folder]:
        ours = None
        try:
            ours, theirs = socket.socketpair()
            ours.setblocking(False)
            with theirs:
                config = self._spawn(theirs)
            async with asyncio.timeout(GRACE_SECONDS):
                with suppress(ConnectionError):  # What it said before it died is read below.
                    await asyncio.get_running_loop().sock_sendall(ours, _framed(config))
                await _until_readable(ours.fileno())
                said, descriptors, *_ = socket.recv_fds(ours, 2**16, 1)
                if not descriptors:
                    with suppress(ConnectionError):
                        while more := await asyncio.get_running_loop().sock_recv(ours, 2**16):
                            said += more
                    raise OSError(_last_line(said))
            os.set_inheritable(descriptors[0], False)
            # An escape takes at most six bytes for each byte of output.
            reader, writer = await asyncio.open_connection(sock=ours, limit=6 * config["output_bytes"] + 8 * MEGABYTE)
            return reader, writer, Folder(descriptors[0])
        except OSError as error:
            if ours:
                ours.close()
            raise Outage(f"The {self.settings.name} sandbox did not start: {str(error) or 'no answer'}") from error

    def _spawn(self, channel: socket.socket) -> dict[str, Any]:
        launch, settings = self._launcher(), self.settings
        try:
            self._process = subprocess.Popen(
                [*launch.wrapper, self._runtime.python, "-SPu", "-c", START_KEEPER, launch.links],
                stdin=channel.fileno(),
                stdout=channel.fileno(),
                stderr=channel.fileno(),
                cwd="/",
                env=_environment(launch),
                pass_fds=launch.pass_fds,
                start_new_session=True,
            )
        finally:
            for descriptor in launch.pass_fds:
                os.close(descriptor)
        return launch.config | {
            "root": launch.root,
            "timeout_seconds": settings.timeout_seconds,
            "memory_bytes": settings.memory_mb * MEGABYTE,
            "disk_bytes": settings.disk_mb * MEGABYTE,
            "max_processes": settings.max_processes,
            "output_bytes": 4 * (settings.max_output_chars + 1),
        }

    async def _ask(self, **request: str) -> dict[str, Any]:
        async with self._turn:
            reader, writer, _ = await self._connection()
            self._requests += 1
            writer.write(_framed({"id": self._requests, **request}))
            try:
                async with asyncio.timeout(self.settings.timeout_seconds + GRACE_SECONDS):
                    while (line := await reader.readline()).startswith(b"{"):
                        if (reply := ast.literal_eval(line.decode()))["id"] == self._requests:
                            return reply
                    raise OSError(_last_line(line + await reader.read()))
            except asyncio.CancelledError:
                writer.write(_framed({"id": None, "kind": "cancel"}))
                raise
            except (OSError, ValueError, SyntaxError) as error:
                raise Outage(f"The {self.settings.name} sandbox failed: {str(error) or 'no answer'}") from error

    def _execution(self, reply: dict[str, Any]) -> Execution:
        output = Output(self.settings.max_output_chars)
        output.write(reply["output"])
        error = reply.get("error") or None
        if error == "MemoryError":
            error = self._out_of_memory()
        elif "python_exit_code" in reply:
            error = f"Python ended with exit code {reply['python_exit_code']}. {STATE_LOST}"
        elif "stopped" in reply:
            error = f"{self._explain_stop(reply['stopped'])} {STATE_LOST}"
            if reply.get("before_call"):
                error = f"This call was not run, because earlier code passed a limit. {error}"
        return Execution(str(output), error, reply.get("exit_code"))

    def _explain_stop(self, limit: str) -> str:
        return {
            "time": self._out_of_time(),
            "memory": self._out_of_memory(),
            "processes": f"Stopped at the limit of {self.settings.max_processes} processes and threads.",
            "disk": f"Stopped at the disk limit of {self.settings.disk_mb} MB, {MAX_FILES} files or {MAX_DEPTH} "
            "levels of folders. All files were removed.",
        }[limit]


def _environment(launch: Launch) -> dict[str, str]:
    return {
        "PATH": f"{launch.links}/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        "HOME": f"{launch.root}/{WORK}",
        "TMPDIR": f"{launch.root}/{TEMPORARY}",
        "USER": "user",
        "SHELL": "/bin/bash",
        "LANG": "C.UTF-8",
        "TZ": "UTC",
        "PYTHONPATH": f"{launch.links}/packages",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONDONTWRITEBYTECODE": "1",
        # A thread for every core would use up the limits on processes and memory.
        **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    }


def _framed(message: dict[str, Any]) -> bytes:
    body = marshal.dumps(message)
    return len(body).to_bytes(4) + body


def _last_line(said: bytes) -> str:
    return said.decode(errors="replace").strip().rpartition("\n")[2] or "its keeper process has died"


async def _until_readable(descriptor: int) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(descriptor)


async def _reap(keeper: subprocess.Popen[bytes]) -> None:
    ended = os.pidfd_open(keeper.pid)
    try:
        try:
            await asyncio.wait_for(_until_readable(ended), GRACE_SECONDS)
        except TimeoutError:
            keeper.kill()
            await _until_readable(ended)
        # Until it is reaped its id, which is also its session's, cannot pass to another process.
        status = os.waitid(os.P_PIDFD, ended, os.WEXITED | os.WNOWAIT)  # noqa: ASYNC222 (it has ended)
        if status and status.si_status:
            kill_members(keeper.pid)  # The keeper did not live to do it.
        keeper.wait()
    finally:
        os.close(ended)
