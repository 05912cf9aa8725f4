"""Runaway and prying code. Each piece is bounded in itself, so that a broken limit fails only its test."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import tooltune.rollout
from support.sandboxes import ALL, WITH_SHELL, one_sandbox
from tooltune.rollout.sandboxes import Execution

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("nothing_left_behind")]


def descendants():
    return set(psutil.Process().children(recursive=True))


async def assert_usable(sandbox):
    assert await sandbox.run_python("1 + 1") == Execution("2\n")


@pytest.fixture
def secret(tmp_path):
    (path := tmp_path / "secret").write_text("the answer")
    path.chmod(0o666)
    return path


@pytest.mark.parametrize("name", ALL)
async def test_an_endless_loop_is_stopped_and_the_files_stay(name):
    async with one_sandbox(name, timeout_seconds=0.2) as sandbox:
        await sandbox.write_file("kept", b"yes")
        code = "while True:\n    try:\n        while True: pass\n    except BaseException: pass"
        assert "time limit of 0.2 s" in (await sandbox.run_python(code)).error
        assert await sandbox.read_file("kept") == b"yes"


@pytest.mark.parametrize("name", ALL)
async def test_a_memory_hog_is_stopped(name):
    async with one_sandbox(name, memory_mb=64) as sandbox:
        result = await sandbox.run_python("def hog():\n    return len(['x' * (2**20 + n) for n in range(200)])\nhog()")
        assert "memory limit of 64 MB" in result.error
        await assert_usable(sandbox)


@pytest.mark.parametrize("name", WITH_SHELL)
@pytest.mark.parametrize(
    "hog",
    [
        "for _ in range(6):\n    if os.fork() == 0:\n        held = b'x' * 30 * 2**20\n        break",
        "held = mmap.mmap(-1, 150 * 2**20)\nfor _ in range(150): held.write(b'x' * 2**20)",
    ],
    ids=["across processes", "shared"],
)
async def test_the_memory_limit_is_on_the_total(name, hog):
    async with one_sandbox(name, memory_mb=64) as sandbox:
        result = await sandbox.run_python(f"import mmap, os, time\n{hog}\ntime.sleep(60)")
        assert "memory limit of 64 MB" in result.error
        await assert_usable(sandbox)


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_pages_that_forks_share_count_once(name):
    code = (
        "import os, time\nheld = b'x' * 30 * 2**20\nfor _ in range(4):\n    if os.fork() == 0: break\ntime.sleep(0.3)"
    )
    async with one_sandbox(name, memory_mb=100) as sandbox:
        assert await sandbox.run_python(code) == Execution("")


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_limits_hold_between_calls(name):
    async with one_sandbox(name, memory_mb=64) as sandbox:
        await sandbox.run_python("pass")
        before = descendants()
        hog = "import mmap, time; time.sleep(0.4); m = mmap.mmap(-1, 10**8); m[::4096] = bytes(24415); time.sleep(60)"
        await sandbox.run_command(f"python -c '{hog}' &")
        assert psutil.wait_procs(descendants() - before, timeout=50)[1] == []
        assert "memory limit" in (await sandbox.run_python("1")).error
        await assert_usable(sandbox)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "spawn",
    ["subprocess.Popen(['sleep', '60'])", "threading.Thread(target=time.sleep, args=[60]).start()"],
    ids=["processes", "threads"],
)
async def test_a_spawn_loop_is_stopped(name, spawn):
    async with one_sandbox(name, max_processes=8) as sandbox:
        before = descendants()
        result = await sandbox.run_python(
            f"import subprocess, threading, time\nfor _ in range(60): {spawn}\ntime.sleep(60)"
        )
        assert result.error.startswith(
            ("ModuleNotFoundError", "BlockingIOError", "RuntimeError: can't start", "Stopped at the limit of 8")
        )
        started = descendants() - before
        assert len(started) <= 8 + 2  # And the keeper, and bubblewrap.
    assert not any(process.is_running() for process in started)


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_code_and_its_child_that_sleep_past_the_limit_leave_nothing(name):
    code = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
if os.fork() == 0:
    os.setpgid(0, 0)
    if os.fork():
        os._exit(0)
    open('started', 'w').close()
time.sleep(600)
"""
    async with one_sandbox(name, timeout_seconds=0.1) as sandbox:
        await sandbox.list_files()
        before = descendants()
        for _ in range(20):
            assert "time limit" in (await sandbox.run_python(code)).error
            assert descendants() == before  # Zombies would be among them.
        assert await sandbox.list_files() == ["started"]


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_a_daemon_ends_with_the_episode(name):
    async with one_sandbox(name) as sandbox:
        before = descendants()
        await sandbox.run_command("set -m; (nohup sleep 60 &); setsid -w sleep 61")
        started = descendants() - before
        assert len(await sandbox.list_processes()) == 1
    assert not any(process.is_running() for process in started)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("path", ["'one'", "str(number)"], ids=["one file", "many files"])
async def test_filling_the_disk_is_stopped(name, path):
    async with one_sandbox(name, disk_mb=2) as sandbox:
        errors = []
        for number in range(5):
            code = f"number = {number}\nwith open({path}, 'a') as file:\n    file.write('x' * 900_000)"
            errors.append((await sandbox.run_python(code)).error)
            assert sum([len(await sandbox.read_file(file)) for file in await sandbox.list_files()]) <= 2 * 2**20
        assert errors[:2] == [None, None]
        assert errors[2].startswith(("OSError", "Stopped at the disk limit"))
        await assert_usable(sandbox)


@pytest.mark.parametrize("name", WITH_SHELL)
@pytest.mark.parametrize(
    "command",
    [
        "for n in 1 2 3 4; do head -c 900000 /dev/zero > $TMPDIR/$n || exit; done",
        "mkdir -m 300 closed; for n in 1 2 3 4; do head -c 900000 /dev/zero > closed/$n || exit; done",
        "for n in 1 2 3 4; do exec {held}> file; rm file; head -c 900000 /dev/zero >&$held || exit; done; sleep 60",
        "seq 10100 | xargs touch",
        "mkdir -p $(printf 'd/%.0s' {1..1500})",
    ],
    ids=["temporary", "closed folder", "deleted", "empty files", "deep"],
)
@pytest.mark.slow
async def test_hiding_files_from_the_disk_limit_fails(name, command):
    async with one_sandbox(name, disk_mb=2) as sandbox:
        result = await sandbox.run_command(command)
        assert "No space left" in result.output or "disk limit" in result.error
        await assert_usable(sandbox)


@pytest.mark.parametrize("name", ALL)
async def test_attachments_beyond_the_disk_limit_are_refused(name):
    async with one_sandbox(name, disk_mb=1) as sandbox:
        await sandbox.write_file("first", bytes(600_000))
        with pytest.raises(OSError, match="disk_mb"):
            await sandbox.write_file("second", bytes(600_000))


@pytest.mark.parametrize("name", ALL)
async def test_output_is_cut(name):
    async with one_sandbox(name, max_output_chars=100) as sandbox:
        assert await sandbox.run_python("print('é' * 99)") == Execution("é" * 99 + "\n")
        assert await sandbox.run_python("print('😀' * 10**6)") == Execution(
            "😀" * 100 + "\n[output cut at 100 characters]"
        )
        await assert_usable(sandbox)


@pytest.mark.parametrize("name", ALL)
async def test_endless_output_is_stopped(name):
    async with one_sandbox(name, timeout_seconds=0.2, max_output_chars=100) as sandbox:
        result = await sandbox.run_python("while True: print('x' * 1000)")
        assert "time limit" in result.error
        assert len(result.output) < 150


@pytest.mark.parametrize("name", ALL)
async def test_files_outside_the_folder_are_out_of_reach(name, secret):
    verifier = Path(tooltune.rollout.__file__)
    async with one_sandbox(name) as sandbox:
        for path in (secret, f"{'../' * 20}{secret}", verifier, pytest.__file__, f"/proc/{os.getpid()}/environ"):
            result = await sandbox.run_python(f"open('{path}').read()")
            assert result.error.startswith(("FileNotFoundError", "PermissionError"))
        await sandbox.run_python(f"open('{secret}', 'w').write('changed')")
        await sandbox.run_python(f"open('{secret}.new', 'w').write('new')")
    assert list(secret.parent.iterdir()) == [secret]
    assert secret.read_text() == "the answer"


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_a_host_files_mode_owner_times_and_name_cannot_be_changed(name, secret):
    before = secret.stat()
    async with one_sandbox(name) as sandbox:
        await sandbox.run_command(f"ln -s {secret} link")
        for path in (str(secret), "link"):
            for change in ("chmod(%r, 0)", "chown(%r, -1, -1)", "utime(%r)", "truncate(%r, 0)"):
                assert (await sandbox.run_python(f"import os\nos.{change % path}")).error
            assert (await sandbox.run_python(f"os.setxattr({path!r}, 'user.a', b'')")).error
        for command in ("ln", "mv"):
            assert (await sandbox.run_command(f"{command} {secret} taken")).exit_code
    assert secret.stat() == before
    assert secret.stat().st_ctime_ns == before.st_ctime_ns


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_the_shared_runtime_cannot_be_changed(name):
    async with one_sandbox(name) as sandbox:
        await sandbox.run_python(
            "import os\nshared = os.environ['PYTHONPATH']\nkeeper = shared + '/../inside/keeper.py'"
        )
        assert await sandbox.run_python("file = open(keeper)") == Execution("")
        for change in ("open(shared + '/planted.py', 'w')", "open(keeper, 'a')", "os.fchmod(file.fileno(), 0o777)"):
            assert (await sandbox.run_python(change)).error.startswith(("OSError", "PermissionError"))


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_only_the_listed_packages_are_in_sight(name):
    beside_the_interpreter = sorted(Path(os.__file__).parent.glob("site-packages/*/__init__.py"))[:1]
    async with one_sandbox(name, packages=["psutil"]) as sandbox:
        find = "from importlib.util import find_spec\n[n for n in ('psutil', 'numpy', 'tooltune') if find_spec(n)]"
        assert await sandbox.run_python(find) == Execution("['psutil']\n")
        for path in beside_the_interpreter:
            assert (await sandbox.run_python(f"open('{path}')")).error


@pytest.mark.parametrize("name", ALL)
async def test_environment_variables_stay_outside(name, monkeypatch):
    monkeypatch.setenv("SERVICE_KEY", "hunter2")
    async with one_sandbox(name) as sandbox:
        assert "hunter2" not in str(await sandbox.run_python("import os\nprint(dict(os.environ))"))
        if sandbox.supports_shell:
            assert "hunter2" not in (await sandbox.run_command("env; cat /proc/{self,$PPID}/environ")).output


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("kind", ["tcp", "udp", "socket file", "abstract socket"])
async def test_a_port_that_the_test_opened_cannot_be_reached(name, kind, tmp_path_factory):
    family, style, address = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "socket file": (socket.AF_UNIX, socket.SOCK_DGRAM, str(tmp_path_factory.mktemp("s") / "s")),
        "abstract socket": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0tooltune-test-{os.getpid()}"),
    }[kind]
    with socket.socket(family, style) as server:
        server.bind(address)
        server.setblocking(False)
        if style == socket.SOCK_STREAM:
            server.listen()
        address = server.getsockname()
        send = f"connect({address!r})" if style == socket.SOCK_STREAM else f"sendto(b'x', {address!r})"
        async with one_sandbox(name) as sandbox:
            await sandbox.run_python(f"import socket\nsocket.socket({family:d}, {style:d}).{send}")
            await sandbox.run_python(f"import socket\nsocket.socketpair({family:d}, {style:d})[0].{send}")
        with pytest.raises(BlockingIOError):
            server.accept() if style == socket.SOCK_STREAM else server.recv(1)


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_other_processes_and_the_keeper_are_out_of_reach(name):
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        async with one_sandbox(name) as sandbox:
            await sandbox.run_python("import os, resource")
            for pid in (bystander.pid, "os.getppid()"):
                await sandbox.run_python(f"os.kill({pid}, 9)")
                for call in ("resource.prlimit(%s, resource.RLIMIT_NOFILE, (0, 0))", "os.setpriority(0, %s, 19)"):
                    assert (await sandbox.run_python(call % pid)).error
                assert (await sandbox.run_python(f"open('/proc/%d/mem' % {pid}, 'rb')")).error
            assert (await sandbox.run_command("unshare --user true")).exit_code
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_the_host_is_not_fooled_by_planted_links_or_pipes(name, secret):
    async with one_sandbox(name, disk_mb=1) as sandbox:
        await sandbox.run_command(f"ln -s {secret} file; ln -s {secret.parent} folder; mkfifo pipe")
        assert await sandbox.list_files() == ["file", "folder", "pipe"]
        await assert_refused(sandbox, "file", "folder/secret", "pipe", str(secret), f"{'../' * 20}{secret}")
        await sandbox.run_command(f"rm file folder pipe; cd ..; rmdir work && ln -s {secret.parent} work")
        await assert_refused(sandbox, "secret")
        assert await sandbox.list_files() == []
    assert secret.read_text() == "the answer"


async def assert_refused(sandbox, *paths):
    for path in paths:
        with pytest.raises(OSError):
            await sandbox.read_file(path)
        with pytest.raises(OSError):
            await sandbox.write_file(path, b"changed")
