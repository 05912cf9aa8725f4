"""Why an episode failed."""

from collections.abc import Mapping
from enum import StrEnum
from typing import Any

from ..data.findings import find_problems, is_malformed_call
from ..data.openai_format import from_row
from ..rollout.episode import StopReason

RIGHT_TOOLS = "right_tools"
"""The score component in which a verifier of calls says whether the tools, if not the arguments, were right."""


class Failure(StrEnum):
    MALFORMED_CALL = "malformed_call"
    UNKNOWN_TOOL = "unknown_tool"
    WRONG_ARGUMENTS = "wrong_arguments"
    NO_CALL = "no_call"
    LOOP = "loop"
    LIMIT_REACHED = "limit_reached"
    WRONG_ANSWER = "wrong_answer"
    NO_PREDICTION = "no_prediction"


_OF_A_CALL = {
    "malformed_call": Failure.MALFORMED_CALL,
    "unknown_tool": Failure.UNKNOWN_TOOL,
    "invalid_arguments": Failure.WRONG_ARGUMENTS,
}
_OF_A_ROLLBACK = {"malformed": Failure.MALFORMED_CALL, "duplicate": Failure.LOOP, "refusal": Failure.WRONG_ANSWER}


def classify(row: Mapping[str, Any]) -> Failure:
    """The one cause of a failed episode's row. A bad call counts only if no good one came after it."""
    stop_reason, components = row.get("stop_reason", StopReason.FINISHED), row.get("rewards") or {}
    if stop_reason == StopReason.ROLLBACK_LIMIT and row.get("rollbacks"):
        return _OF_A_ROLLBACK.get(row["rollbacks"][-1]["reason"], Failure.LIMIT_REACHED)
    played = from_row({"messages": row["messages"][row.get("opening_length", 0) :], "tools": row.get("tools")})
    messages = played.messages
    problems = list(find_problems(played, {*_OF_A_CALL, "repeated_turn", "looping_text"}))
    if stop_reason == StopReason.TRUNCATED:
        loops = any(problem.kind == "looping_text" for problem in problems)
        return Failure.LOOP if loops else Failure.LIMIT_REACHED
    calling = [turn for turn, message in enumerate(messages) if message.tool_calls or is_malformed_call(messages, turn)]
    for problem in problems:
        if problem.kind in _OF_A_CALL and [problem.turn] == calling[-1:]:
            return _OF_A_CALL[problem.kind]
    # Calls are scored after one turn, so the turn limit is how such an episode always ends.
    if RIGHT_TOOLS in components and messages:
        if components[RIGHT_TOOLS]:
            return Failure.WRONG_ARGUMENTS
        return Failure.WRONG_ANSWER if calling else Failure.NO_CALL
    if sum(problem.kind == "repeated_turn" for problem in problems) >= 2:
        return Failure.LOOP
    return Failure.WRONG_ANSWER if stop_reason == StopReason.FINISHED else Failure.LIMIT_REACHED
