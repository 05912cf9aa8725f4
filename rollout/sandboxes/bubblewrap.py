"""Bubblewrap: namespaces give each episode its own files, processes and network."""

import os
import shutil
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from .cpython import NOBODY, Launch, Launcher, open_cpython_pool, process_rlimit, unprivileged_user
from .runtime import Runtime
from .sandbox import SandboxPool
from .settings import MEGABYTE, SandboxSettings
from .syscalls import compile_filter

REMEDY = (
    "It needs bubblewrap 0.8 or later and libseccomp (`apt-get install bubblewrap libseccomp2`), and the right to "
    "make namespaces, which Docker's defaults and Ubuntu 24.04 deny. In a container, use `sandbox: landlock`. "
    "On Ubuntu, give bwrap an AppArmor profile that allows `userns`."
)
ROOT, LINKS = "/sandbox", "/run/python"


def open_pool(settings: SandboxSettings) -> AbstractAsyncContextManager[SandboxPool]:
    return open_cpython_pool(settings, _prepare, REMEDY)


def _prepare(settings: SandboxSettings, runtime: Runtime) -> Launcher:
    if not (program := shutil.which("bwrap")):
        raise OSError("bwrap is not installed")
    command = [program, *_isolation(), *_mounts(settings, runtime)]
    seccomp = compile_filter(on_host=False)

    def launch() -> Launch:
        user = unprivileged_user()
        uid, gid = (user, user) if user else (os.getuid(), os.getgid())
        accounts = {"/etc/passwd": f"user:x:{uid}:{gid}::{ROOT}/work:/bin/bash\n", "/etc/group": f"user:x:{gid}:\n"}
        wrapper, descriptors = list(command), []
        for path, text in accounts.items():
            descriptors.append(os.memfd_create("accounts"))
            os.pwrite(descriptors[-1], text.encode(), 0)
            wrapper += ["--perms", "0644", "--file", str(descriptors[-1]), path]
        processes = process_rlimit(settings, counted_alone=user != NOBODY)
        config = seccomp | {"user": user, "user_processes": processes, "landlock": None}
        return Launch([*wrapper, "--remount-ro", "/", "--"], LINKS, ROOT, config, tuple(descriptors))

    return launch


def _isolation() -> list[str]:
    arguments = ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    arguments += ["--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"]
    if os.geteuid() != 0:
        return [*arguments, "--unshare-user"]
    # Root makes the mounts, which reaches an interpreter under /root. The keeper then becomes another user.
    return [*arguments, "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_CHOWN"]


def _mounts(settings: SandboxSettings, runtime: Runtime) -> list[str]:
    arguments = ["--size", str(settings.disk_mb * MEGABYTE), "--tmpfs", ROOT, "--proc", "/proc"]
    arguments += ["--perms", "1777", "--dir", f"{ROOT}/tmp", "--symlink", f".{ROOT}/tmp", "/tmp"]

    def mount(option: str, source: Path | str, target: Path | str) -> None:
        # Parents that bubblewrap makes by itself would be closed to the sandbox's user.
        arguments.extend(["--dir", str(Path(target).parent), option, str(source), str(target)])

    for name in ("null", "zero", "full", "random", "urandom"):
        mount("--dev-bind", f"/dev/{name}", f"/dev/{name}")
    for name, target in {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}.items():
        mount("--symlink", f"/proc/self/fd{target}", f"/dev/{name}")
    mount("--symlink", f"{ROOT}/tmp", "/dev/shm")
    for path in runtime.readable:
        if path.is_symlink() and path.resolve() in runtime.readable:
            mount("--symlink", path.readlink(), path)
        else:
            mount("--ro-bind", path, path)
    for path in runtime.hidden:
        arguments += ["--tmpfs", str(path)]
    for path in runtime.packages:
        mount("--ro-bind", path, path)
    for path in runtime.hidden:
        arguments += ["--remount-ro", str(path)]
    mount("--ro-bind", runtime.links, LINKS)
    return arguments
