import asyncio
import threading
from typing import Literal

import pytest
from pydantic import BaseModel

from support.environments import call, play, results
from tooltune.data.errors import UserError
from tooltune.data.trajectory import Message, ToolCall
from tooltune.rollout.episode import StopReason
from tooltune.rollout.errors import Outage
from tooltune.rollout.policy import Reply
from tooltune.rollout.tool import Toolbox, bind


class Point(BaseModel):
    x: int


def move(session, to: Point, speed: Literal["slow", "fast"] = "slow") -> dict:
    """Move the robot.

    Args:
        to: Where to.
    """
    return {"x": to.x, "speed": speed, "task": session.task.id}


async def divide(a: int, b: int) -> float:
    return a / b


def leave() -> None:
    raise SystemExit(0)


def database() -> str:
    raise Outage("The database is down.")


TOOLS = [move, divide, leave, database]
BLOCK = {"tools": [f"{__file__}:TOOLS"]}


def test_the_schema_comes_from_the_signature_and_hides_the_session():
    episode = play(BLOCK, [call("move", to={"x": 3}), call("move", to={"x": 3}, session="mine")])
    schema = episode.trajectory.tools[0]
    assert (schema.description, schema.parameters["required"]) == ("Move the robot.", ["to"])
    assert list(schema.parameters["properties"]) == ["to", "speed"]
    assert schema.parameters["properties"]["to"]["description"] == "Where to."
    assert [result.is_error for result in results(episode)] == [False, True]
    assert results(episode)[0].content == '{"x":3,"speed":"slow","task":"any"}'


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        (Reply(Message("assistant", '{"a": 1, "b'), problem="The arguments are cut short."), "cut short"),
        (call("divid", a=1, b=1), "no tool 'divid'. Did you mean 'divide'?"),
        (call("divide", a=1), "b: Field required"),
        (call("divide", a=1, b="two"), "b: Input should be a valid integer"),
        (call("divide", a=1, b=0), "ZeroDivisionError"),
        (call("leave"), "SystemExit"),
    ],
)
def test_a_bad_call_gets_a_specific_error_and_the_episode_goes_on(turn, error):
    episode = play(BLOCK, [turn, call("divide", a=6, b=3), "Two."])
    failed, worked = results(episode)
    assert failed.is_error
    assert error in failed.content
    assert (worked.content, episode.stop_reason) == ("2.0", StopReason.FINISHED)


def test_a_tool_can_declare_an_outage():
    episode = play(BLOCK, [call("database")])
    assert (episode.score, episode.outage) == (None, "The database is down.")


def test_blocked_calls_hold_up_no_other_call():
    everyone = threading.Barrier(64)

    def wait() -> int:
        return everyone.wait(timeout=120)

    async def main():
        toolbox = Toolbox([wait])
        return await asyncio.gather(*(toolbox.call(ToolCall("wait", {})) for _ in range(64)))

    assert sorted(int(result.content) for result in asyncio.run(main())) == list(range(64))


def test_a_call_that_hangs_is_an_error():
    released = threading.Event()

    def hang() -> None:
        released.wait()

    result = asyncio.run(Toolbox([hang]).call(ToolCall("hang", {}), timeout_s=0.01))
    released.set()
    assert (result.is_error, result.content) == (True, "No result within 0.01 s.")


def test_tools_can_be_excluded_by_name():
    episode = play({"tools": [{"name": f"{__file__}:TOOLS", "exclude": ["leave", "database"]}]}, [])
    assert [tool.name for tool in episode.trajectory.tools] == ["move", "divide"]
    with pytest.raises(UserError, match="Did you mean 'leave'"):
        play({"tools": [{"name": f"{__file__}:TOOLS", "exclude": ["leav"]}]}, [])


def test_a_signature_that_a_model_cannot_fill_is_refused():
    def spread(*words: str): ...

    def opaque(event: threading.Event): ...

    for function in (spread, opaque):
        with pytest.raises(UserError, match=function.__name__):
            bind(function)
