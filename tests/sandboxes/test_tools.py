import json
from contextlib import asynccontextmanager

import pytest

from support.sandboxes import WITH_SHELL, require
from tooltune.data.errors import UserError
from tooltune.data.trajectory import ToolCall
from tooltune.rollout.environment import Environment, Task
from tooltune.rollout.sandboxes import SandboxSettings
from tooltune.rollout.tool import Toolbox
from tooltune.rollout.tools.linux import linux_tools
from tooltune.rollout.tools.python import mirothinker_python_tools, python_tools

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("nothing_left_behind")]


@asynccontextmanager
async def opened(tool_set, name="monty"):
    """Gives `call(tool, **arguments)`, whose result starts with "! " if it is an error."""
    require(name)
    environment = Environment()
    environment.sandbox = SandboxSettings(name=name, timeout_seconds=120)
    async with environment, environment.session(Task("task", "")) as session:
        toolbox = Toolbox(tool_set(session))

        async def call(tool, /, **arguments):
            result = await toolbox.call(ToolCall(name=tool, arguments=arguments))
            return f"! {result.content}" if result.is_error else result.content

        call.schemas = toolbox.schemas
        yield call


async def test_python_returns_output_and_reports_errors():
    async with opened(python_tools) as call:
        assert await call("python", code="x = 6\nx * 7") == "42"
        assert await call("python", code="print(x)\nx / 0") == "! 6\nZeroDivisionError: division by zero"


async def test_mirothinker_runs_code_only_in_a_sandbox_that_it_created():
    async with opened(mirothinker_python_tools) as call:
        assert {schema.server for schema in call.schemas} == {"tool-python"}
        assert "! There is no sandbox" in await call("run_python_code", code_block="1", sandbox_id="sandbox-1")
        created = (await call("create_sandbox", timeout=60)).split()[-1]
        assert await call("run_python_code", code_block="1 + 1", sandbox_id=created) == "2"
        assert "! There is no sandbox" in await call("run_python_code", code_block="1", sandbox_id="default")


async def test_linux_tools_need_a_shell():
    with pytest.raises(UserError, match="no shell"):
        async with opened(linux_tools):
            pass


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_file_tools_take_names_and_content_literally(name):
    path, content = "-n $(touch injected)/it's *.txt", "one `two` \\n\n" + "é" * 200_000
    async with opened(linux_tools, name) as call:
        assert await call("write_file", file_path=path, content=content) == "true"
        assert await call("write_file", file_path=f"~/{path}", content="\nend", mode="a") == "true"
        assert await call("read_file", file_path=path, lines=1) == "one `two` \\n"
        assert "(644), regular file, 400017 bytes" in await call("check_permissions", path=path)
        assert json.loads(await call("search_files", directory=".")) == [path]
        assert await call("search_files", directory=".", pattern="*.txt", recursive=False) == "[]"
        assert await call("search_files", directory=".", pattern="*.md") == "[]"
        for tool, argument in (
            ("read_file", "file_path"),
            ("search_files", "directory"),
            ("check_permissions", "path"),
        ):
            result = await call(tool, **{argument: "missing"})
            assert result.startswith("! ") and "No such file" in result


@pytest.mark.parametrize("name", WITH_SHELL)
async def test_system_tools_describe_the_sandbox(name):
    async with opened(linux_tools, name) as call:
        assert len(call.schemas) == 9
        assert await call("execute_command", command="echo no; exit 2") == "! no\nExit code 2"
        await call("execute_command", command="sleep 77 & true")
        assert len(json.loads(await call("check_process", process_name="sleep 77"))) == 1
        assert await call("check_process", process_name="pytest") == "[]"
        assert await call("get_environment_vars", var_name="TZ") == "UTC"
        assert await call("get_environment_vars", var_name="HF_TOKEN") == "(not set)"
        assert "TZ=UTC" in await call("get_environment_vars")
        lines = (await call("get_system_info")).splitlines()
        assert [line.split()[0] for line in lines] == [
            *("Linux", "MemTotal:", "MemAvailable:", "Cores:", "Load:", "Working", "Network:")
        ]
        assert (await call("monitor_system", duration=0, metrics="cpu, disk")).count("Load:") == 2
        assert "! There is no metric 'gpu'" in await call("monitor_system", metrics="gpu")
        assert "! The duration must be under" in await call("monitor_system", duration=500)
