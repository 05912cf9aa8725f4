import asyncio
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.environments import build, call, play, play_each, results, serve
from tooltune.data.errors import UserError
from tooltune.data.settings import validate
from tooltune.rollout.environment import Task
from tooltune.rollout.environments.settings import EnvironmentSettings
from tooltune.rollout.errors import Outage
from tooltune.rollout.tools.mcp import Connection, McpServer

SERVER = str(Path(__file__).with_name("counter_server.py"))
TURNS = {
    "work": [call("add", amount=2), call("add", amount=-1), call("add", amount="x"), call("describe")],
    "crash": [call("crash")],
}


def block(**options):
    return {"tools": [{"name": "mcp", "options": options}]}


def play_in_turn(options, *kinds):
    tasks = [Task(kind, "Go.") for kind in kinds]
    return play_each(build(block(**options)), tasks, lambda task: TURNS[task.id], together=False)


@pytest.fixture
def http_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen([sys.executable, SERVER, str(listener.fileno())], pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    yield url
    process.kill()
    process.wait()


def test_over_stdio_each_episode_has_its_own_server_and_none_is_left(monkeypatch):
    monkeypatch.setenv("WANTED", "1")
    monkeypatch.setenv("UNRELATED_KEY", "1")
    episodes = play_in_turn({"command": ["python", SERVER], "pass_env": ["WANTED"]}, "work", "work")
    schema = episodes[0].trajectory.tools[0]
    assert (schema.name, schema.description, schema.server) == ("add", "Add to the total.", "counter")
    for episode in episodes:
        total, refused, invalid, described = results(episode)
        assert (total.content, refused.is_error, invalid.is_error) == ("2", True, True)
        assert "Only upwards." in refused.content
        process = json.loads(described.content)
        assert "WANTED" in process["variables"]
        assert "UNRELATED_KEY" not in process["variables"]
        with pytest.raises(ProcessLookupError):
            os.kill(process["pid"], 0)


@pytest.mark.slow
def test_a_shared_server_that_crashes_is_an_outage_and_is_started_again():
    first, second, lost, after = play_in_turn(
        {"command": ["python", SERVER], "shared": True}, "work", "work", "crash", "work"
    )
    assert [results(episode)[0].content for episode in (first, second, after)] == ["2", "4", "2"]
    assert lost.score is None
    assert "MCP server" in lost.outage


@pytest.mark.parametrize("shared", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_over_http_a_lost_server_is_an_outage_and_earlier_episodes_stand(http_server, shared):
    before, lost = play_in_turn({"url": http_server, "shared": shared}, "work", "crash")
    assert [result.is_error for result in results(before)] == [False, True, True, False]
    assert before.score is not None
    assert lost.score is None
    assert "MCP server" in lost.outage


@pytest.mark.slow
def test_a_server_that_never_answers_is_an_outage(http_server):
    async def main():
        settings = McpServer(url=http_server)
        connection = Connection(settings)
        await connection.schemas()
        settings.timeout_seconds = 0.05
        with pytest.raises(Outage, match="no answer"):
            await connection.call("hang", {})
        settings.timeout_seconds = 120
        assert await connection.call("add", {"amount": 1}) == "1"
        await connection.aclose()

    asyncio.run(main())


def test_the_token_is_sent_and_never_shown(monkeypatch):
    monkeypatch.setenv("MCP_TOKEN", "s3cret")
    with serve(lambda _: (401, "no")) as server, pytest.raises(UserError, match="MCP server") as caught:
        play(block(url=server.url, api_key_env="MCP_TOKEN"), [])
    assert server.requests[0].headers["authorization"] == "Bearer s3cret"
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "no-such-program --flag"}, "no-such-program"),
        ({"command": "python -c pass"}, "MCP server .* failed"),
        ({"command": "python", "pass_env": ["NEVER_SET"]}, "NEVER_SET"),
        ({}, "either `command` or `url`"),
    ],
)
def test_a_server_that_cannot_start_stops_the_run(options, message):
    with pytest.raises(UserError, match=message):
        play_each(build(block(**options)), [])


@pytest.mark.parametrize(
    "options",
    [
        {"command": "server --api-key hunter2"},
        {"command": ["server", "--token", "hunter2"]},
        {"command": "server postgresql://me:hunter2@127.0.0.1/shop"},
        {"url": "http://127.0.0.1/mcp?shopApiKey=hunter2"},
        {"command": "server", "env": {"TICKETS_API_KEY": "hunter2"}},
        {"url": "http://127.0.0.1/mcp", "headers": {"Authorization": "Bearer hunter2"}},
    ],
)
def test_a_key_in_a_recipe_is_refused_without_being_shown(options):
    with pytest.raises(UserError, match="holds a key or password") as refusal:
        validate(EnvironmentSettings, block(**options), "recipe")
    assert "hunter2" not in str(refusal.value)


def test_a_variable_stands_for_a_key_in_a_command_or_a_url(http_server, monkeypatch):
    validate(EnvironmentSettings, block(command="server --api-key ${KEY} db://me:${KEY}@127.0.0.1"), "recipe")
    monkeypatch.setenv("KEY", "mcp")
    (episode,) = play_in_turn({"url": http_server.removesuffix("mcp") + "${KEY}?key=${KEY}"}, "work")
    assert results(episode)[0].content == "2"
    monkeypatch.setenv("KEY", "/hunter2")
    with pytest.raises(UserError, match=r"\$\{KEY\}") as failure:
        play_in_turn({"command": "${KEY}"}, "work")
    assert "hunter2" not in str(failure.value)
