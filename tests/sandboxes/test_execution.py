"""What well-meaning code can rely on."""

import asyncio

import pytest

from support.sandboxes import ALL, WITH_SHELL, one_sandbox, require
from tooltune.rollout.sandboxes import Execution, SandboxSettings, open_sandboxes

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("nothing_left_behind")]


@pytest.mark.parametrize("name", ALL)
async def test_python_behaves_as_a_repl(name):
    steps = [
        ("x = 20", ""),
        ("print('first')\nx + 1  # a comment", "first\n21\n"),
        ("word = 'né'; word", "'né'\n"),
        ("(x,\n 2)", "(20, 2)\n"),
        ("None", ""),
        ("", ""),
        ("if x:\n    x", ""),
        ("class Point:\n    def __repr__(self):\n        return 'a point'\nPoint()", "a point\n"),
        ("import math\ndef root():\n    return math.isqrt(x)", ""),
        ("root()", "4\n"),
        (f"len('{'a' * 500_000}')", "500000\n"),
        ("len('\ud800')", "1\n"),
    ]
    async with one_sandbox(name) as sandbox:
        for code, output in steps:
            assert await sandbox.run_python(code) == Execution(output)


@pytest.mark.parametrize("name", ALL)
async def test_an_exception_keeps_the_output_and_the_variables(name):
    async with one_sandbox(name) as sandbox:
        failed = await sandbox.run_python("x = 1\nprint('before')\n1 / 0")
        assert failed == Execution("before\n", "ZeroDivisionError: division by zero")
        for broken in ("def f(:", "a\0b", "(" * 500):
            assert (await sandbox.run_python(broken)).error.startswith(("SyntaxError", "ValueError"))
        assert len((await sandbox.run_python("raise ValueError('x' * 10**6)")).error) <= 1000
        assert await sandbox.run_python("x") == Execution("1\n")


@pytest.mark.parametrize("name", ALL)
async def test_files_pass_between_the_host_and_the_code(name):
    async with one_sandbox(name) as sandbox:
        await sandbox.write_file("data/in.txt", b"abc")
        code = (
            "for path in ('data/in.txt', 'data/out.txt'):\n    with open(path, 'a') as file:\n        file.write('d')"
        )
        assert await sandbox.run_python(code) == Execution("")
        assert await sandbox.list_files() == ["data/in.txt", "data/out.txt"]
        assert await sandbox.read_file("data/in.txt") == b"abcd"
        with pytest.raises(FileNotFoundError):
            await sandbox.read_file("missing")


@pytest.mark.parametrize("name", ALL)
async def test_episodes_share_nothing(name):
    require(name)
    async with open_sandboxes(SandboxSettings(name=name, timeout_seconds=120)) as pool:
        async with pool.open() as first, pool.open() as second:
            made = await first.run_python("x = 1\nimport os\nopen('mine', 'w').write('private')\nprint(os.getcwd())")
            assert (await second.run_python("x")).error.startswith("NameError")
            stolen = await second.run_python(f"open('{made.output.strip()}/mine').read()")
            assert stolen.error.startswith(("FileNotFoundError", "PermissionError"))
        async with pool.open() as later:
            assert (await later.run_python("x")).error.startswith("NameError")
            assert await later.list_files() == []


@pytest.mark.parametrize("name", ALL)
async def test_calls_made_at_once_each_get_their_own_result(name):
    async with one_sandbox(name) as sandbox:
        results = await asyncio.gather(*(sandbox.run_python(f"{number} * 2") for number in range(8)))
        assert [result.output for result in results] == [f"{number * 2}\n" for number in range(8)]


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_numpy_and_sympy_work(name):
    async with one_sandbox(name, packages=SandboxSettings().packages) as sandbox:
        code = "import numpy, sympy\nprint(numpy.linalg.inv([[2.0]]), sympy.sqrt(8))"
        assert await sandbox.run_python(code) == Execution("[[0.5]] 2*sqrt(2)\n")


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_the_standard_library_works(name):
    code = """
import asyncio, os, pickle, shutil, subprocess, tempfile, threading
class Saved: ...
assert isinstance(pickle.loads(pickle.dumps(Saved())), Saved)
asyncio.run(asyncio.sleep(0))
with tempfile.NamedTemporaryFile() as file:
    os.utime(file.name, (5, 7))
    shutil.copy2(file.name, 'copy')
assert (os.stat('copy').st_mtime, os.stat('copy').st_mode & 0o777) == (7, 0o600)
thread = threading.Thread(target=print, args=['thread']); thread.start(); thread.join()
subprocess.run('echo shell | cat | cat', shell=True)
if os.fork():
    os.wait()
    print('parent')
"""
    async with one_sandbox(name) as sandbox:
        assert await sandbox.run_python(code) == Execution("thread\nshell\nparent\n")


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_a_command_gives_its_output_and_exit_code(name):
    async with one_sandbox(name) as sandbox:
        run = sandbox.run_command
        assert await run("cat; echo err >&2; exit 3", "in\n") == Execution("in\nerr\n", None, 3)
        assert await run("yes | head -1; printf '\\xff'") == Execution("y\n\ufffd", None, 0)
        assert (await run("echo 'echo ran' > script; chmod +x script; ./script")).output == "ran\n"
        assert (await run("echo 'print(6 * 7)' > a.py; python a.py")).output == "42\n"
        assert (await run("kill -KILL $$")).exit_code == 137
        assert (await run("echo \0")).exit_code == (await run("echo " + "x" * 3_000_000)).exit_code == 126


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_a_background_process_outlives_its_call_without_printing_into_another(name):
    async with one_sandbox(name) as sandbox:
        await sandbox.run_command("mkfifo go done; (cat go; echo late; echo > done) &")
        assert await sandbox.run_command("echo > go; cat done > /dev/null") == Execution("", None, 0)


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_code_that_ends_python_or_removes_its_folder_gets_new_ones(name):
    async with one_sandbox(name) as sandbox:
        assert await sandbox.run_python("x = 1\nexit()") == Execution("")
        assert (await sandbox.run_python("exit(x)")).error == "SystemExit: 1"
        assert (await sandbox.run_python("input()")).error.startswith("EOFError")
        assert "exit code 0" in (await sandbox.run_python("import os\nos._exit(0)")).error
        assert "exit code 139" in (await sandbox.run_python("import ctypes\nctypes.string_at(0)")).error
        await sandbox.run_command('rmdir "$PWD"')
        await sandbox.run_command("echo new > file")
        assert await sandbox.read_file("file") == b"new\n"
        assert await sandbox.run_python("print(open('file').read(), end='')") == Execution("new\n")
