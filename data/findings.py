"""What can be wrong inside a trajectory that reads well. `inspect` lists these, and recipes filter on them."""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from .pairs import message_key
from .schemas import schema_type
from .trajectory import Message, Tool, ToolCall, Trajectory, match_results

# Prose and code compress to about a third of their size; a text that loops, to almost nothing.
_LOOP_CHARACTERS, _LOOP_RATIO = 600, 0.1


@dataclass(frozen=True, slots=True)
class Problem:
    kind: str
    turn: int
    """The index of the message."""
    message: str


def find_problems(trajectory: Trajectory, kinds: Collection[str]) -> Iterator[Problem]:
    """Only the checks for `kinds` are run."""
    for check, found in _CHECKS.items():
        if any(kind in kinds for kind in found):
            yield from (problem for problem in check(trajectory) if problem.kind in kinds)


def content_digest(sides: Sequence[Trajectory]) -> bytes:
    """Equal for rows with the same tools and messages."""
    content = [(side.tools, side.variables, [message_key(message) for message in side.messages]) for side in sides]
    return hashlib.blake2b(ascii(content).encode(), digest_size=8).digest()


def _check_calls(trajectory: Trajectory) -> Iterator[Problem]:
    for turn, message in enumerate(trajectory.messages):
        for call in message.tool_calls:
            named = [tool for tool in trajectory.tools if tool.name == call.name]
            offered = [tool for tool in named if not call.server or tool.server in (None, call.server)]
            if not offered:
                reason = "is not among the row's tools" if trajectory.tools else "has no schema: the row has no tools"
                where = f" on server '{call.server}'" if named else ""
                yield Problem("unknown_tool", turn, f"Unknown tool: '{call.name}'{where} {reason}.")
            elif all(faults := [_schema_fault(call, tool) for tool in offered]):
                yield Problem("invalid_arguments", turn, f"Arguments of '{call.name}' break its schema: {faults[0]}")


def _schema_fault(call: ToolCall, tool: Tool) -> str | None:
    try:
        error = next(_validator(json.dumps(tool.parameters)).iter_errors(call.arguments), None)
    except Exception:  # a broken schema fails in many ways, and says nothing about the call
        return None
    if error:
        return "".join(f"{part}: " for part in error.path) + error.message[:200]
    declared = tool.parameters.get("properties")
    is_open = tool.parameters.keys() & {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
    if declared and not is_open and (extra := [name for name in call.arguments if name not in declared]):
        return f"'{extra[0]}' is not a parameter"
    return None


@lru_cache(maxsize=1024)
def _validator(schema: str) -> Any:
    from jsonschema import Draft202012Validator
    from referencing import Registry

    def with_standard_type(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(node.get("required"), bool):
            del node["required"]
        if isinstance(node.get("type"), str) and (kind := schema_type(node.pop("type"))):
            node["type"] = kind
        return node

    # An empty registry, so that a `$ref` in a data file is never fetched.
    return Draft202012Validator(json.loads(schema, object_hook=with_standard_type), registry=Registry())


def is_malformed_call(messages: list[Message], turn: int) -> bool:
    """A turn without calls that was answered with an error, as the episode loop records one."""
    answer = messages[turn + 1 : turn + 2]
    unanswerable = messages[turn].role == "assistant" and not messages[turn].tool_calls
    return unanswerable and any(result.role == "tool" and result.is_error for result in answer)


def _check_malformed(trajectory: Trajectory) -> Iterator[Problem]:
    for turn in range(len(trajectory.messages)):
        if is_malformed_call(trajectory.messages, turn):
            yield Problem("malformed_call", turn, "A malformed call: the turn has no call, but an error answers it.")


def _check_results(trajectory: Trajectory) -> Iterator[Problem]:
    messages = trajectory.messages
    matches = match_results(messages)
    answered = set(matches.values())
    last_spoken = max((index for index, message in enumerate(messages) if message.role != "tool"), default=0)
    for turn, message in enumerate(messages):
        if turn in matches:
            caller, position = matches[turn]
            ids = [call.id for call in messages[caller].tool_calls]
            if message.tool_call_id and all(ids) and message.tool_call_id not in ids:
                yield Problem(
                    "result_without_call", turn, f"A result has id '{message.tool_call_id}', but no call does."
                )
            if message.is_error:
                name = messages[caller].tool_calls[position].name
                yield Problem("failed_call", caller, f"The call to '{name}' returned an error.")
        elif message.role == "tool" and not (turn and is_malformed_call(messages, turn - 1)):
            yield Problem("result_without_call", turn, "A tool result has no call before it.")
        for position, call in enumerate(message.tool_calls if turn < last_spoken else ()):
            if (turn, position) not in answered:
                yield Problem("call_without_result", turn, f"The call to '{call.name}' has no result.")


def _check_repeats(trajectory: Trajectory) -> Iterator[Problem]:
    """A call made again is a repeat if it learns nothing: the same results, and no word from the user between."""
    messages = trajectory.messages
    results: dict[int, list[str]] = {}
    for index, (turn, _) in match_results(messages).items():
        results.setdefault(turn, []).append(messages[index].content)
    seen, previous, answers = {}, None, 0
    for turn, message in enumerate(messages):
        if message.role == "user":
            seen = {}
        if message.role != "assistant":
            continue
        said = message_key(Message("assistant", tool_calls=message.tool_calls) if message.tool_calls else message)
        answers = answers + 1 if said == previous else 1
        first = seen.setdefault((said, *results.get(turn, ())), turn)
        if first != turn:
            yield Problem("repeated_turn", turn, f"The turn repeats message {first + 1}.")
        elif answers > 2 and not message.tool_calls:
            yield Problem("repeated_turn", turn, f"The same answer is repeated {answers} times in a row.")
        previous = said


def _check_loops(trajectory: Trajectory) -> Iterator[Problem]:
    for turn, message in enumerate(trajectory.messages):
        texts = (message.reasoning or "", message.content) if message.role == "assistant" else ()
        endings = [text[-4000:].encode(errors="replace") for text in texts if len(text) >= _LOOP_CHARACTERS]
        if any(len(zlib.compress(ending)) < _LOOP_RATIO * len(ending) for ending in endings):
            yield Problem("looping_text", turn, "The text loops: it repeats itself over and over.")


_CHECKS = {
    _check_calls: ("unknown_tool", "invalid_arguments"),
    _check_malformed: ("malformed_call",),
    _check_results: ("call_without_result", "result_without_call", "failed_call"),
    _check_repeats: ("repeated_turn",),
    _check_loops: ("looping_text",),
}
