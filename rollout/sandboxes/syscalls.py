"""The seccomp filter of the CPython sandboxes, compiled once a run by libseccomp."""

import ctypes
import errno
import os
import socket
from typing import Any

from .inside.metadata import MEDIATED

ALLOW, NOTIFY, FAIL_WITH = 0x7FFF0000, 0x7FC00000, 0x00050000
NOT_EQUAL, GREATER, MASKED_EQUAL = 1, 6, 7
CLONE_NEWUSER = 0x10000000
FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR = 0x40086602, 0x401C5820

# Ways out of the session or the namespaces, and the parts of the kernel that are most often exploited.
REFUSED = """setsid unshare setns mount umount2 pivot_root chroot ptrace process_vm_readv process_vm_writev pidfd_getfd
bpf perf_event_open userfaultfd keyctl add_key request_key syslog open_by_handle_at ioprio_set"""
# Memory that no process would be charged for, and calls whose arguments a filter cannot see. Programs fall back.
ABSENT = """memfd_create memfd_secret shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl
mq_open mq_unlink clone3 io_uring_setup"""
# Calls newer than the lists above, such as fchmodat2 and setxattrat.
FIRST_UNREVIEWED, LAST_UNREVIEWED = 451, 511
# What namespaces would contain and Landlock does not.
REFUSED_ON_HOST = "socket connect bind chown fchown lchown fchownat utime utimes futimesat inotify_add_watch"
UNSUPPORTED_ON_HOST = "fallocate setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"
FIRST_ARGUMENT_IS_A_PID = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr"


class Comparison(ctypes.Structure):
    _fields_ = (("argument", ctypes.c_uint), ("test", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


def compile_filter(*, on_host: bool) -> dict[str, Any]:
    """The keeper's `seccomp` and `syscalls` settings. `on_host` is for code that runs outside any namespace."""
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(library.seccomp_init(ALLOW))

    def number(name: str) -> int:
        return library.seccomp_syscall_resolve_name(name.encode())

    def add(action: int, calls: str | range, *tests: Comparison) -> None:
        for call in map(number, calls.split()) if isinstance(calls, str) else calls:
            if call < 0:  # Not on this architecture.
                continue
            if code := library.seccomp_rule_add_array(context, action, call, len(tests), (Comparison * 1)(*tests)):
                raise OSError(-code, f"libseccomp refused a rule for system call {call}")

    refuse = FAIL_WITH | errno.EPERM
    try:
        add(refuse, REFUSED)
        add(FAIL_WITH | errno.ENOSYS, ABSENT)
        add(FAIL_WITH | errno.ENOSYS, range(FIRST_UNREVIEWED, LAST_UNREVIEWED + 1))
        add(refuse, "clone", Comparison(0, MASKED_EQUAL, CLONE_NEWUSER, CLONE_NEWUSER))
        add(refuse, FIRST_ARGUMENT_IS_A_PID, Comparison(0, NOT_EQUAL, 0))
        add(refuse, "setpriority", Comparison(0, NOT_EQUAL, os.PRIO_PROCESS))
        add(refuse, "setpriority", Comparison(1, NOT_EQUAL, 0))
        if on_host:
            add(refuse, REFUSED_ON_HOST)
            add(FAIL_WITH | errno.EOPNOTSUPP, UNSUPPORTED_ON_HOST)
            for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # Such a pair could send to any socket file.
                add(refuse, "socketpair", Comparison(1, MASKED_EQUAL, 0xF, kind))
            for request in (FS_IOC_SETFLAGS, FS_IOC_FSSETXATTR):
                add(refuse, "ioctl", Comparison(1, MASKED_EQUAL, 0xFFFFFFFF, request))
            add(NOTIFY, " ".join(MEDIATED))
        else:
            add(refuse, "socket", Comparison(0, GREATER, socket.AF_INET6))  # Some families ignore namespaces.
        with os.fdopen(os.memfd_create("filter"), "rb") as file:
            if code := library.seccomp_export_bpf(context, file.fileno()):
                raise OSError(-code, "libseccomp could not compile the filter")
            file.seek(0)
            program = file.read()
    finally:
        library.seccomp_release(context)
    return {"seccomp": program, "syscalls": {name: number(name) for name in ("seccomp", *MEDIATED)}}
