"""Landlock and seccomp: confinement that needs no namespaces, and so works in an unprivileged container."""

from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from tempfile import mkdtemp

from .cpython import NOBODY, Launch, Launcher, open_cpython_pool, process_rlimit, unprivileged_user
from .inside.confine import ALL_FILE_ACCESS, EXECUTE, READ_DIR, READ_FILE, TRUNCATE, WRITE_FILE, landlock_abi
from .runtime import Runtime
from .sandbox import SandboxPool
from .settings import SandboxSettings
from .syscalls import compile_filter

MIN_ABI = 6
REMEDY = (
    "It needs Linux 6.12 or later with Landlock enabled, and libseccomp (`apt-get install libseccomp2`). "
    "Root also needs the capabilities that Docker grants by default. "
    "Otherwise use `sandbox: bubblewrap`, or `sandbox: monty` for a subset of Python."
)
READ = EXECUTE | READ_FILE | READ_DIR
HARMLESS_FILES = (
    *(f"/dev/{name}" for name in ("zero", "random", "urandom")),
    *(f"/proc/{name}" for name in ("cpuinfo", "meminfo", "loadavg", "stat", "uptime")),
)


def open_pool(settings: SandboxSettings) -> AbstractAsyncContextManager[SandboxPool]:
    return open_cpython_pool(settings, _prepare, REMEDY)


def _prepare(settings: SandboxSettings, runtime: Runtime) -> Launcher:
    if (abi := landlock_abi()) < MIN_ABI:
        raise OSError(f"this kernel has Landlock ABI {abi}, not {MIN_ABI}" if abi else "Landlock is not available")
    access = dict.fromkeys(HARMLESS_FILES, READ_FILE) | {"/dev/null": READ_FILE | WRITE_FILE | TRUNCATE}
    # The folder of the episodes' files is hidden too, in case TMPDIR lies somewhere readable.
    for path in runtime.readable:
        access.update(_rules_around(path.resolve(), [*runtime.hidden, runtime.links.parent]))
    access |= {str(path): READ for path in (*runtime.packages, runtime.links)}
    seccomp = compile_filter(on_host=True)

    def launch() -> Launch:
        root, user = mkdtemp(prefix="episode-", dir=runtime.links.parent), unprivileged_user()
        processes = process_rlimit(settings, counted_alone=user not in (None, NOBODY))
        config = seccomp | {"user": user, "user_processes": processes, "landlock": access | {root: ALL_FILE_ACCESS}}
        return Launch([], str(runtime.links), root, config)

    return launch


def _rules_around(path: Path, hidden: list[Path]) -> Iterator[tuple[str, int]]:
    """Landlock can only grant, so a hidden folder is left out by granting each of its neighbours."""
    if path in hidden or path.is_symlink():
        return
    if not any(path in folder.parents for folder in hidden):
        yield str(path), READ
        return
    yield str(path), READ_DIR
    for child in path.iterdir():
        yield from _rules_around(child, hidden)
