"""What a process gives up between being forked by the keeper and running a model's code."""

import _signal as signal  # pyright: ignore[reportMissingImports]
import _socket as socket
import os
import resource
from contextlib import suppress

from . import confine, descriptors, usage

MAX_OPEN_FILES = 256


def confine_child(config: dict, ruleset: int | None, channel: socket.socket) -> None:
    """Tells the keeper on `channel` once it is confined, and under Landlock hands over the seccomp listener."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)
    usage.make_folders(config["root"])  # Earlier code may have removed them.
    with suppress(OSError):
        os.chdir(f"{config['root']}/{usage.WORK}")
    if ruleset is not None:
        confine.enter_landlock(ruleset)
    os.closerange(3, channel.fileno())
    os.closerange(channel.fileno() + 1, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    mediated = ruleset is not None
    listener = confine.enter_seccomp(config["seccomp"], config["syscalls"]["seccomp"], with_listener=mediated)
    descriptors.send(channel, listener if mediated else None)
    if mediated:
        os.close(listener)
    for kind, limit in (
        (resource.RLIMIT_DATA, config["memory_bytes"]),
        (resource.RLIMIT_FSIZE, config["disk_bytes"]),
        (resource.RLIMIT_NPROC, config["user_processes"]),
        (resource.RLIMIT_NOFILE, MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError):  # The limit that was inherited is lower still.
            resource.setrlimit(kind, (limit, limit))
    confine.prctl(confine.PR_SET_DUMPABLE, 1)  # Lets the keeper measure it.
