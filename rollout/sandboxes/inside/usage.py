"""Finding, measuring and ending a sandbox's processes, and measuring and removing its files.

The processes are those in the keeper's session, which seccomp forbids them to leave.
"""

import _signal as signal  # pyright: ignore[reportMissingImports]
import os
import stat
import time
from contextlib import suppress

WORK, TEMPORARY = "work", "tmp"
MAX_FILES = 10_000
MAX_DEPTH = 64
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def members(session: int) -> list[int]:
    found = []
    for name in os.listdir("/proc"):
        try:
            if name.isdigit() and os.getsid(pid := int(name)) == session != pid:
                found.append(pid)
        except OSError:
            continue
    return found


def kill_members(session: int) -> None:
    for pid in members(session):
        with suppress(OSError):
            # A whole group dies at once, so a process cannot get away by forking.
            if (group := os.getpgid(pid)) != session:
                os.killpg(group, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)


def cpu_nanoseconds(pid: int) -> int | None:
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)  # The id that clock_getcpuclockid(3) would give.
    except OSError:
        return None


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def threads_and_resident_bytes(pid: int) -> tuple[int, int]:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    return (int(fields[17]), int(fields[21]) * PAGE_BYTES) if fields else (0, 0)


def proportional_bytes(pid: int) -> int:
    """Memory with shared pages split among their users: fairer than the resident size, and slower to read."""
    after = read_proc(pid, "smaps_rollup").partition(b"\nPss:")[2]
    return int(after.split()[0]) * 1024 if after else threads_and_resident_bytes(pid)[1]


def deleted_open_bytes(pids: list[int], device: int) -> int:
    sizes = {}
    for pid in pids:
        with suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    status = os.stat(f"/proc/{pid}/fd/{name}")
                    if status.st_nlink == 0 and status.st_dev == device:
                        sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def files_fit(root: str, max_bytes: int) -> bool:
    """Whether the tree is within the limits on bytes, entries and depth."""
    device = os.stat(root).st_dev
    sizes: dict[int, int] = {}
    entries = 0

    def visit(name: str, parent: int | None, depth: int) -> bool:
        nonlocal entries
        folder = _open_folder(name, parent)
        try:
            for child in os.listdir(folder):
                entries += 1
                if entries > MAX_FILES or depth > MAX_DEPTH:
                    return False
                with suppress(OSError):  # The tree is changing as it is read.
                    status = os.lstat(child, dir_fd=folder)
                    if not stat.S_ISDIR(status.st_mode):
                        sizes[status.st_ino] = status.st_blocks * 512
                    elif status.st_dev == device and not visit(child, folder, depth + 1):
                        return False
            return True
        finally:
            os.close(folder)

    return visit(root, None, 0) and sum(sizes.values()) <= max_bytes


def _open_folder(name: str, parent: int | None) -> int:
    """Gives the owner back the right to list it: a closed folder would hide its files from the limit."""
    handle = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        mode = os.fstat(handle).st_mode
        if mode & 0o500 != 0o500:
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode) | 0o500)
        return os.open(".", os.O_RDONLY, dir_fd=handle)
    finally:
        os.close(handle)


def make_folders(root: str) -> None:
    for name in (WORK, TEMPORARY):
        with suppress(OSError):
            os.mkdir(f"{root}/{name}")


def empty_folder(root: str) -> None:
    for name in os.listdir(root):
        with suppress(OSError):
            os.rmdir(f"{root}/{name}")
    if os.listdir(root):
        # These cope with any depth and any modes, and follow no links.
        script = 'exec 2>/dev/null; chmod -R u+rwx "$0"; find "$0" -xdev -mindepth 1 -delete'
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", script, root], {"PATH": "/usr/bin:/bin"}), 0)
