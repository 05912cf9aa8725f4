"""The kernel's restrictions: identity, capabilities, Landlock and seccomp."""

import ctypes
import os
import stat
import struct

_libc = ctypes.CDLL(None, use_errno=True)

PR_SET_DUMPABLE, PR_SET_SECUREBITS, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS, PR_CAP_AMBIENT = 4, 28, 36, 38, 47
PR_CAP_AMBIENT_RAISE = 2
SECBIT_NO_SETUID_FIXUP = 1 << 2
CAP_DAC_OVERRIDE = 1
CAPABILITY_VERSION_3 = 0x20080522
SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER = 1, 1 << 3

# These system calls have the same numbers on every architecture.
LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446
LANDLOCK_RULE_PATH_BENEATH = 1
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE = 1 << 0, 1 << 1, 1 << 2, 1 << 3, 1 << 14
ALL_FILE_ACCESS = (1 << 16) - 1
TCP_BIND_AND_CONNECT = SIGNALS_AND_ABSTRACT_SOCKETS = 0b11


def _call(function: str, *arguments: int | bytes) -> int:
    result = getattr(_libc, function)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, first: int, second: int = 0) -> None:
    _call("prctl", option, first, second, 0, 0)


def drop_privileges(user: int | None, *, pass_closed_folders: bool) -> None:
    """Give up all capabilities and, for root, become `user`: the kernel exempts root from the process limit.

    With `pass_closed_folders`, one capability stays, to reach an interpreter under /root. Landlock bounds it.
    """
    kept = 1 << CAP_DAC_OVERRIDE if user is not None and pass_closed_folders else 0
    if kept:
        prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP)
    if user is not None:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    _call("capset", struct.pack("Ii", CAPABILITY_VERSION_3, 0), struct.pack("6I", kept, kept, kept, 0, 0, 0))
    if kept:
        prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, CAP_DAC_OVERRIDE)
    prctl(PR_SET_NO_NEW_PRIVS, 1)


def landlock_abi() -> int:
    """The version of Landlock that this kernel offers, or 0."""
    try:
        return _call("syscall", LANDLOCK_CREATE_RULESET, 0, 0, 1)
    except OSError:
        return 0


def landlock_ruleset(access_by_path: dict[str, int]) -> int:
    handled = struct.pack("QQQ", ALL_FILE_ACCESS, TCP_BIND_AND_CONNECT, SIGNALS_AND_ABSTRACT_SOCKETS)
    ruleset = _call("syscall", LANDLOCK_CREATE_RULESET, handled, len(handled), 0)
    for path, access in access_by_path.items():
        try:
            descriptor = os.open(path, os.O_PATH)
        except (FileNotFoundError, PermissionError):
            continue
        if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
            access &= EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
        rule = struct.pack("=Qi", access, descriptor)
        _call("syscall", LANDLOCK_ADD_RULE, ruleset, LANDLOCK_RULE_PATH_BENEATH, rule, 0)
        os.close(descriptor)
    return ruleset


def enter_landlock(ruleset: int) -> None:
    _call("syscall", LANDLOCK_RESTRICT_SELF, ruleset, 0)


def enter_seccomp(program: bytes, seccomp_number: int, *, with_listener: bool) -> int:
    """Load a compiled filter. Returns the listener's descriptor, where one is asked for."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    flags = SECCOMP_FILTER_FLAG_NEW_LISTENER if with_listener else 0
    return _call("syscall", seccomp_number, SECCOMP_SET_MODE_FILTER, flags, header)
