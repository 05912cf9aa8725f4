"""Starting, cancelling, breaking and closing."""

import asyncio
import subprocess
import sys

import psutil
import pytest

from support.sandboxes import ALL, WITH_SHELL, one_sandbox, require
from tooltune.data.errors import UserError
from tooltune.data.settings import validate
from tooltune.rollout.errors import Outage
from tooltune.rollout.sandboxes import Execution, SandboxSettings, open_sandboxes, why_unavailable

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("nothing_left_behind")]

SPIN = "while True: pass"


def descendants():
    return set(psutil.Process().children(recursive=True))


async def test_a_bare_name_is_a_setting_and_a_wrong_one_is_refused():
    assert validate(SandboxSettings, "landlock", "sandbox").name == "landlock"
    with pytest.raises(UserError, match="bubblewrap"):
        validate(SandboxSettings, "docker", "sandbox")


async def test_a_missing_bubblewrap_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install bubblewrap" in await why_unavailable(SandboxSettings(name="bubblewrap"))


async def test_bubblewraps_own_complaint_is_passed_on(monkeypatch, tmp_path):
    require("bubblewrap")
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho 'bwrap: No permissions to create new namespace' >&2; exit 1")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UserError, match=r"cannot start: bwrap: No permissions .* use `sandbox: landlock`"):
        async with open_sandboxes(SandboxSettings(name="bubblewrap")):
            pass


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_a_package_that_is_not_installed_is_named(name):
    require(name)
    assert "'not-a-package'" in await why_unavailable(SandboxSettings(name=name, packages=["not-a-package"]))


async def test_monty_says_that_it_has_no_shell():
    async with one_sandbox("monty") as sandbox:
        with pytest.raises(UserError, match="bubblewrap or landlock"):
            await sandbox.run_command("ls")


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("patience", [0.001, 0.2], ids=["starting", "running"])
async def test_a_cancelled_call_does_not_disturb_the_next(name, patience):
    async with one_sandbox(name) as sandbox:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run_python(SPIN), patience)
        assert await sandbox.run_python("1 + 1") == Execution("2\n")


@pytest.mark.parametrize("name", ALL)
async def test_episodes_that_end_or_are_cancelled_leak_no_descriptor(name):
    require(name)
    async with open_sandboxes(SandboxSettings(name=name, timeout_seconds=120)) as pool:

        async def episode(code):
            async with pool.open() as sandbox:
                await sandbox.run_python(code)

        await episode("1")
        before = psutil.Process().num_fds()
        for patience in (0, 0.001, 0.01, 0.1):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(episode(SPIN), patience)
            await episode("1")
        assert psutil.Process().num_fds() <= before


@pytest.mark.parametrize("name", ALL)
async def test_a_sandbox_killed_from_outside_is_an_outage(name):
    require(name)
    before = descendants()
    async with one_sandbox(name) as sandbox:
        await sandbox.run_python("x = 1")
        if sandbox.supports_shell:
            await sandbox.run_command("sleep 60 &")
        started = descendants() - before
        for process in started:
            if process.ppid() == psutil.Process().pid:
                keeper = process.children()[0] if name == "bubblewrap" else process
        keeper.kill()
        with pytest.raises(Outage, match=name):
            await sandbox.run_python("x")
    assert_all_end(started)


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_killing_tooltune_ends_its_sandboxes(name, tmp_path):
    require(name)
    script = f"""
import asyncio
from tooltune.rollout.sandboxes import SandboxSettings, open_sandboxes
async def main():
    async with open_sandboxes(SandboxSettings(name={name!r}, timeout_seconds=120)) as pool, pool.open() as sandbox:
        await sandbox.run_command('echo x > made; sleep 100 &')
        print(flush=True)
        await sandbox.run_command('sleep 100')
asyncio.run(main())
"""
    environment = psutil.Process().environ() | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, env=environment) as host:
        host.stdout.readline()
        started = psutil.Process(host.pid).children(recursive=True)
        host.kill()
    assert len(started) >= 2
    assert_all_end(started)
    assert list(tmp_path.rglob("made")) == []


def assert_all_end(processes):
    """An orphan stays a zombie in a container whose first process reaps nothing."""
    for _ in range(500):
        processes = [process for process in psutil.wait_procs(processes, timeout=0.1)[1] if is_alive(process)]
        if not processes:
            return
    pytest.fail(f"still running: {processes}")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
