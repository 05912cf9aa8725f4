"""A reward for code that passes tests which it cannot see.

Only the calls go into the sandbox. The expected values stay here, so code that exits early, patches `assert` or
returns an object that equals everything has nothing to work on.
"""

import ast
import math
import re
from typing import Any

from ...data.errors import UserError
from ...data.trajectory import Trajectory
from ..environment import Session, Task
from .answers import final_reply
from .reward import Reward

_FENCE = re.compile(r"^[ \t]*```.*\n?", re.MULTILINE)
_NOT_A_LITERAL = (ValueError, TypeError, SyntaxError, MemoryError, RecursionError)


def read_tests(task: Task) -> list[tuple[str, Any]]:
    """Each test's expression, and the value that it must have."""
    given = task.data.get("tests") or ""
    source = "\n".join(map(str, given)) if isinstance(given, list) else str(given)
    try:
        tests = [_split(statement) for statement in ast.parse(source).body]
    except _NOT_A_LITERAL as error:
        raise UserError(f"Task {task.id}: write each of `tests` as `assert CALL == LITERAL`. {error}") from None
    if not tests:
        raise UserError(f"Task {task.id} needs `tests`: lines such as `assert double(2) == 4`.")
    return tests


def _split(statement: ast.stmt) -> tuple[str, Any]:
    match statement:
        case ast.Assert(test=ast.Compare(left=call, ops=[ast.Eq() | ast.Is()], comparators=[value])):
            return ast.unparse(call), ast.literal_eval(value)
    raise ValueError(f"Found: {ast.unparse(statement)}")


def sole_code_block(reply: str) -> str | None:
    parts = _FENCE.split(reply)
    return parts[1] if len(parts) == 3 else None


class HiddenTests(Reward):
    """1 if the one code block of the closing reply passes all the task's `tests`, in a fresh sandbox."""

    needs_sandbox = "python"

    def check(self, task: Task) -> None:
        read_tests(task)

    async def grade(self, session: Session, trajectory: Trajectory) -> float:
        tests = read_tests(session.task)
        if (code := sole_code_block(final_reply(trajectory))) is None:
            return 0.0
        async with session.fresh_sandbox() as sandbox:
            if (await sandbox.run_python(code)).error:
                return 0.0
            for call, expected in tests:
                result = await sandbox.run_python(f"print('\\n' + repr({call}))")
                if result.error or not _shows(result.output.rstrip("\n").rpartition("\n")[2], expected):
                    return 0.0
        return 1.0


def _shows(printed: str, expected: Any) -> bool:
    try:
        value = ast.literal_eval(printed)
    except _NOT_A_LITERAL:
        return False
    if isinstance(value, float) and isinstance(expected, float):
        return math.isclose(value, expected)
    return value == expected
