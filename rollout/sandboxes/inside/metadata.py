"""Landlock does not govern a file's mode or times, so the keeper changes them on the code's behalf.

It acts on a descriptor whose place it has checked, so that swapping a path or a link meanwhile gains nothing.
"""

import errno
import fcntl
import os
import struct
import time
from contextlib import ExitStack, suppress

MEDIATED = ("chmod", "fchmod", "fchmodat", "utimensat")

NOTIFICATION = struct.Struct("QIIiIQ6Q")
SECCOMP_IOCTL_NOTIF_RECV, SECCOMP_IOCTL_NOTIF_SEND = 0xC0502100, 0xC0182101
AT_FDCWD, AT_SYMLINK_NOFOLLOW = -100, 0x100
UTIME_NOW, UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2
PATH_MAX = 4096


def answer(listener: int, numbers: dict[str, int], root: str) -> None:
    """Carry out or refuse one waiting system call."""
    with suppress(FileNotFoundError):  # Its caller has died.
        received = bytearray(NOTIFICATION.size)
        fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, received)
        identity, pid, _, number, _, _, *arguments = NOTIFICATION.unpack(received)
        failure = 0
        try:
            _carry_out(next(name for name in MEDIATED if numbers[name] == number), pid, arguments, root)
        except OSError as error:
            failure = error.errno or errno.EPERM
        except (OverflowError, ValueError, struct.error):
            failure = errno.EINVAL
        fcntl.ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, struct.pack("QqiI", identity, 0, -failure, 0))


def _carry_out(name: str, pid: int, arguments: list[int], root: str) -> None:
    if name == "chmod":
        arguments = [AT_FDCWD, *arguments]
    elif name == "fchmod":
        arguments = [arguments[0], 0, arguments[1]]
    base, path_address, value = arguments[:3]
    base = (base + 2**31) % 2**32 - 2**31
    no_follow = os.O_NOFOLLOW if name == "utimensat" and arguments[3] & AT_SYMLINK_NOFOLLOW else 0
    with ExitStack() as opened:
        memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        opened.callback(os.close, memory)
        path = f"/proc/{pid}/cwd" if base == AT_FDCWD else f"/proc/{pid}/fd/{base}"
        if path_address:
            given = os.fsdecode(os.pread(memory, PATH_MAX, path_address).partition(b"\0")[0])
            path = os.path.join(path, given.replace("/proc/self/", f"/proc/{pid}/", 1))
        descriptor = os.open(path, os.O_PATH | no_follow)
        opened.callback(os.close, descriptor)
        target = f"/proc/self/fd/{descriptor}"
        if not os.readlink(target).startswith(f"{root}/"):
            raise OSError(errno.EPERM, "outside the sandbox")
        if name != "utimensat":
            os.chmod(target, value & 0o7777)
        elif not value:
            os.utime(target)
        else:
            status, times = os.fstat(descriptor), struct.unpack("4q", os.pread(memory, 32, value))
            os.utime(target, ns=(_time(*times[:2], status.st_atime_ns), _time(*times[2:], status.st_mtime_ns)))


def _time(seconds: int, nanoseconds: int, present: int) -> int:
    return {UTIME_NOW: time.time_ns(), UTIME_OMIT: present}.get(nanoseconds, seconds * 10**9 + nanoseconds)
