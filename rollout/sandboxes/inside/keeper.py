"""The process that looks after one sandbox. It starts confined children, holds them to the limits and ends them.

It runs no model-written code and is out of that code's reach. It talks to tooltune on standard input, and cleans up
when that closes, so it also does so when tooltune is killed. Requests come in marshalled. Replies, which tooltune
trusts less, go out as lines of Python literals.
"""

import _signal as signal  # pyright: ignore[reportMissingImports]
import _socket as socket
import marshal
import os
import select
import time
from collections.abc import Callable
from contextlib import suppress

from . import confine, descriptors, metadata, repl, usage
from .child import confine_child
from .watchdog import Stopped, Watchdog


class Child:
    def __init__(self, pid: int, channel: socket.socket, output_pipe: int) -> None:
        self.pid, self.channel, self.output_pipe = pid, channel, output_pipe


class Keeper:
    def __init__(self, host: socket.socket, config: dict) -> None:
        self.host, self.config, self.root = host, config, config["root"]
        self.ruleset = confine.landlock_ruleset(config["landlock"]) if config["landlock"] else None
        self.poller = select.poll()
        self.poller.register(host, select.POLLIN)
        self.handlers: dict[int, Callable[[int], None]] = {}
        self.exit_codes: dict[int, int | None] = {}
        self.python: Child | None = None
        self.output, self.output_pipe = bytearray(), -1
        self.watchdog = Watchdog(config)
        self.stopped_between_calls: str | None = None
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        self._watch(woken, self._on_child_exit)

    def serve(self) -> None:
        while True:
            try:
                while not self._wait(float("inf")):
                    pass
            except Stopped as stop:
                self.stopped_between_calls = self._stop(stop)
                continue
            if (request := read_message(self.host)) is None:
                return
            self.host.sendall(ascii({"id": request["id"], **self._handle(request)}).encode() + b"\n")

    def end_all(self) -> None:
        while self._reap():
            usage.kill_members(os.getpid())
            time.sleep(0.001)
        self._forget_python()
        self.exit_codes.clear()

    def _handle(self, request: dict) -> dict:
        if request["kind"] == "cancel":
            return {}
        if request["kind"] == "processes":
            lines = {pid: usage.read_proc(pid, "cmdline").replace(b"\0", b" ") for pid in usage.members(os.getpid())}
            if self.python:
                lines[self.python.pid] = b"python"
            return {
                "processes": {pid: line[:200].decode(errors="replace").strip() for pid, line in lines.items() if line}
            }
        if stopped := self.stopped_between_calls:
            self.stopped_between_calls = None
            return {"stopped": stopped, "before_call": True, "output": ""}
        self.watchdog.expect_work()
        deadline = time.monotonic() + self.config["timeout_seconds"]
        try:
            run = self._run_python if request["kind"] == "python" else self._run_command
            reply = run(request, deadline)
            self.watchdog.check_disk([])
        except Stopped as stop:
            reply = {"stopped": self._stop(stop)}
        if self.output_pipe in self.handlers:
            self._on_output(self.output_pipe)
        output, self.output, self.output_pipe = self.output, bytearray(), -1
        return {**reply, "output": output.decode(errors="replace")}

    def _run_python(self, request: dict, deadline: float) -> dict:
        if self.python is None:
            self.python = self._start(repl.serve)
        pid, channel, self.output_pipe = self.python.pid, self.python.channel, self.python.output_pipe
        source = _memory_file(request["code"])
        with suppress(OSError):  # A process that has died is noticed below.
            descriptors.send(channel, source)
        os.close(source)
        self.poller.register(channel, select.POLLIN)
        while self.exit_codes[pid] is None:
            self._wait_in_call(deadline)
            with suppress(BlockingIOError, ConnectionError):
                if reply := channel.recv(8 * repl.MAX_ERROR_CHARS):
                    self.poller.unregister(channel)
                    return {"error": reply[1:].decode(errors="replace")}
                with suppress(KeyError):
                    self.poller.unregister(channel)
        self._forget_python()
        return {"python_exit_code": self.exit_codes.pop(pid)}

    def _run_command(self, request: dict, deadline: float) -> dict:
        def become_shell(_: socket.socket) -> None:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            os.execv("/bin/bash", ["bash", "-c", "--", request["command"].encode(errors="replace")])

        shell = self._start(become_shell, request["stdin"])
        shell.channel.close()
        self.output_pipe = shell.output_pipe
        while self.exit_codes[shell.pid] is None:
            self._wait_in_call(deadline)
        return {"exit_code": self.exit_codes.pop(shell.pid)}

    def _start(self, run: Callable[[socket.socket], None], stdin: str = "") -> Child:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        output, output_end = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                for target, source in enumerate((_memory_file(stdin), output_end, output_end)):
                    os.dup2(source, target)
                confine_child(self.config, self.ruleset, theirs)
                run(theirs)
            except BaseException as error:
                os.write(2, f"{error}\n".encode(errors="replace"))
                os._exit(126)
            finally:
                os._exit(0)
        theirs.close()
        os.close(output_end)
        try:
            listener = descriptors.receive(ours)
        except EOFError:
            listener = None
            if reason := os.read(output, 1000):  # Without one, background code has killed it.
                raise SystemExit(f"cannot confine a process: {reason.decode(errors='replace')}") from None
        if listener is not None:
            self._watch(listener, lambda it: metadata.answer(it, self.config["syscalls"], self.root))
        ours.setblocking(False)
        os.set_blocking(output, False)
        self._watch(output, self._on_output)
        self.exit_codes[pid] = None
        return Child(pid, ours, output)

    def _wait_in_call(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            raise Stopped("time")
        if self._wait(deadline):
            raise Stopped("cancelled")

    def _wait(self, deadline: float) -> bool:
        """Deal with the next events. Returns whether tooltune has something to say."""
        events = dict(self.poller.poll(max(0, min(deadline, self.watchdog.next_check) - time.monotonic()) * 1000))
        for descriptor, event in events.items():
            if descriptor not in self.handlers:
                continue
            if event & select.POLLIN:
                self.handlers[descriptor](descriptor)
            else:
                self.poller.unregister(descriptor)
                del self.handlers[descriptor]
                os.close(descriptor)
                if self.python and self.python.output_pipe == descriptor:
                    self.python.output_pipe = -1
        self.watchdog.check_if_due()
        return self.host.fileno() in events

    def _stop(self, stop: Stopped) -> str:
        self.end_all()
        if usage.files_fit(self.root, self.config["disk_bytes"]) and str(stop) != "disk":
            return str(stop)
        usage.empty_folder(self.root)
        usage.make_folders(self.root)
        return "disk"

    def _watch(self, descriptor: int, handler: Callable[[int], None]) -> None:
        self.handlers[descriptor] = handler
        self.poller.register(descriptor, select.POLLIN)

    def _on_output(self, pipe: int) -> None:
        """What a background process prints after its own call is dropped."""
        with suppress(BlockingIOError):
            chunk = os.read(pipe, 2**20)
            if pipe == self.output_pipe:
                self.output += chunk[: self.config["output_bytes"] - len(self.output)]

    def _on_child_exit(self, woken: int) -> None:
        os.read(woken, 4096)
        self.watchdog.expect_work()
        self._reap()

    def _reap(self) -> bool:
        """Returns whether any descendant is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] in self.exit_codes:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.exit_codes[ended[0]] = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def _forget_python(self) -> None:
        if self.python:
            with suppress(KeyError):
                self.poller.unregister(self.python.channel)
            self.python.channel.close()
            self.python = None


def _memory_file(text: str) -> int:
    descriptor = os.memfd_create("input")
    os.pwrite(descriptor, text.encode(errors="replace"), 0)
    return descriptor


def read_message(host: socket.socket) -> dict | None:
    """Reads no further than one message, so that polling the socket shows whether another waits."""
    header = host.recv(4, socket.MSG_WAITALL)
    message = bytearray()
    while missing := int.from_bytes(header) - len(message):
        if not (part := host.recv(missing)):
            return None
        message += part
    return marshal.loads(message) if message else None


def main() -> None:
    host = socket.socket(fileno=0)
    if (config := read_message(host)) is None:
        return
    root, user = config["root"], config["user"]
    if os.getsid(0) != os.getpid():
        os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 is deaf only to signals that it does not handle.
    os.umask(0o022)
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")  # If the machine runs out of memory, a sandbox dies rather than the trainer.
    if user is not None:
        os.chown(root, user, user)
    confine.drop_privileges(user, pass_closed_folders=bool(config["landlock"]))
    confine.prctl(confine.PR_SET_DUMPABLE, 0)
    confine.prctl(confine.PR_SET_CHILD_SUBREAPER, 1)
    usage.make_folders(root)
    keeper = Keeper(host, config)
    try:
        folder = os.open(root, os.O_RDONLY)
        descriptors.send(host, folder)
        os.close(folder)
        keeper.serve()
    except ConnectionError:
        pass
    finally:
        keeper.end_all()
        if config["landlock"]:
            usage.empty_folder(root)
            os.rmdir(root)
    os._exit(0)
