"""Rewards for the calls that the model makes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ...data.errors import UserError
from ...data.findings import find_problems
from ...data.openai_format import call_from_openai
from ...data.trajectory import Message, Tool, ToolCall, Trajectory
from ...data.values import decoded
from ..environment import Session, Task
from .reward import Reward, played_messages

T = TypeVar("T")


def same_value(given: Any, expected: Any) -> bool:
    """Equality as JSON has it: 1 is 1.0, and is not true."""
    if isinstance(given, dict) and isinstance(expected, dict):
        return given.keys() == expected.keys() and all(same_value(given[key], expected[key]) for key in given)
    if isinstance(given, list) and isinstance(expected, list):
        return len(given) == len(expected) and all(map(same_value, given, expected))
    return given == expected and isinstance(given, bool) == isinstance(expected, bool)


def same_call(call: ToolCall, expected: ToolCall) -> bool:
    return call.name == expected.name and same_value(call.arguments, expected.arguments)


def match_calls(
    made: Sequence[ToolCall], expected: Sequence[T], same: Callable[[ToolCall, T], bool] = same_call
) -> bool:
    """Whether the calls pair off one to one with the expected ones, in any order."""
    if len(made) != len(expected):
        return False
    fits = [[place for place, wanted in enumerate(expected) if same(call, wanted)] for call in made]
    holders: dict[int, int] = {}

    # Taking the first fit is not enough where `same` is lenient: an earlier call may have to move over.
    def seat(call: int, tried: set[int]) -> bool:
        for place in fits[call]:
            if place not in tried:
                tried.add(place)
                if place not in holders or seat(holders[place], tried):
                    holders[place] = call
                    return True
        return False

    return all(seat(call, set()) for call in range(len(made)))


def fits_schema(call: ToolCall, tools: Sequence[Tool]) -> bool:
    """A known tool on its own server, with the required arguments, of the right types, and no others."""
    closed = [replace(tool, parameters={"unevaluatedProperties": False} | tool.parameters) for tool in tools]
    turn = Trajectory([Message("assistant", tool_calls=(call,))], closed)
    return not any(find_problems(turn, {"unknown_tool", "invalid_arguments"}))


def expected_calls(task: Task) -> list[ToolCall]:
    try:
        if not isinstance(calls := decoded(task.data.get("expected_calls"), "It"), list):
            raise UserError("It must be a list of `name` and `arguments`.")
        return [call_from_openai(call) for call in calls]
    except UserError as error:
        raise UserError(f"Task {task.id} needs `expected_calls`. {error}") from None


def _attempts(task: Task, trajectory: Trajectory) -> tuple[list[ToolCall], bool]:
    """The model's calls, and whether it also wrote one that could not be read."""
    played = played_messages(task, trajectory)
    malformed = any(message.role == "tool" and message.is_error and message.name is None for message in played)
    return [call for message in played for call in message.tool_calls], malformed


class ExpectedCalls(Reward):
    """1 if the model makes the task's `expected_calls` in any order, and no others."""

    def check(self, task: Task) -> None:
        expected_calls(task)

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        made, malformed = _attempts(session.task, trajectory)
        replied = any(message.content.strip() for message in played_messages(session.task, trajectory))
        if malformed or not (made or replied):
            return 0.0

        def with_defaults(call: ToolCall) -> ToolCall:
            schema = next((tool.parameters for tool in trajectory.tools if tool.name == call.name), {})
            described = schema.get("properties", {}).items()
            defaults = {
                name: about["default"] for name, about in described if isinstance(about, dict) and "default" in about
            }
            return ToolCall(call.name, defaults | call.arguments)

        return match_calls([*map(with_defaults, made)], [*map(with_defaults, expected_calls(session.task))])


class CallFormat(Reward):
    """1 if the model made at least one call, and every call fits its tool's schema."""

    shaping = True

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        made, malformed = _attempts(session.task, trajectory)
        return bool(made) and not malformed and all(fits_schema(call, trajectory.tools) for call in made)
