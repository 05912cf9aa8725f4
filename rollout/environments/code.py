"""Small Python functions, checked by hidden tests."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

from ...data.trajectory import Message
from ..environment import Script, Session, Task
from ..rewards.hidden_tests import HiddenTests
from ..tool import ToolLike
from ..tools.python import python_tools
from .generated import Generated, calling, solution_of

INSTRUCTION = "\n\nEnd with a reply that holds your whole solution in exactly one code block."

# Each is the wording, the Python, and the same thing as a function, which gives the tests their values.
Step = tuple[str, str, Callable[..., Any]]
FILTERS: Sequence[Step] = (
    ("greater than {k}", "n > {k}", lambda n, k: n > k),
    ("less than {k}", "n < {k}", lambda n, k: n < k),
    ("divisible by {k}", "n % {k} == 0", lambda n, k: n % k == 0),
    ("not divisible by {k}", "n % {k} != 0", lambda n, k: n % k != 0),
    ("more than {k} away from zero", "abs(n) > {k}", lambda n, k: abs(n) > k),
)
CHANGES: Sequence[Step] = (
    ("adds {k} to each", "n + {k}", lambda n, k: n + k),
    ("multiplies each by {k}", "n * {k}", lambda n, k: n * k),
    ("subtracts each from {k}", "{k} - n", lambda n, k: k - n),
    ("squares each and then adds {k}", "n * n + {k}", lambda n, k: n * n + k),
)
RESULTS: Sequence[Step] = (
    ("their sum", "sum(kept)", sum),
    ("them as a list in ascending order", "sorted(kept)", sorted),
    ("them as a list in reverse order of appearance", "kept[::-1]", lambda kept: kept[::-1]),
    ("the largest, or None if none is left", "max(kept) if kept else None", lambda kept: max(kept, default=None)),
)


class Code(Generated):
    needs_sandbox = "python"
    verifier, component = HiddenTests(), "tests"

    def generate(self, random: Random) -> Task:
        keep, change, result = random.choice(FILTERS), random.choice(CHANGES), random.choice(RESULTS)
        bound, amount = random.randint(2, 15), random.randint(2, 30)
        prompt = (
            "Write a Python function `solve(numbers)` that takes a list of integers, keeps those that are "
            f"{keep[0].format(k=bound)}, {change[0].format(k=amount)}, and returns {result[0]}."
        )
        solution = (
            "def solve(numbers):\n"
            f"    kept = [{change[1].format(k=amount)} for n in numbers if {keep[1].format(k=bound)}]\n"
            f"    return {result[1]}\n"
        )
        edges = [[], [bound], [bound + 1, bound - 1], [-bound, -bound - 1, 2 * bound, 2 * bound]]
        tests = [
            f"assert solve({numbers}) == {result[2]([change[2](n, amount) for n in numbers if keep[2](n, bound)])}"
            for numbers in (*edges, *(random.choices(range(-40, 41), k=10) for _ in range(3)))
        ]
        return Task("", prompt, data={"tests": tests, "solution": solution})

    def adopt(self, task: Task) -> Task:
        prompt = task.prompt + INSTRUCTION if isinstance(task.prompt, str) else task.prompt
        return super().adopt(replace(task, prompt=prompt))

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return python_tools(session)

    def script(self, task: Task, random: Random) -> Script:
        solution = solution_of(task).strip()
        yield calling("python", code=solution)
        yield Message("assistant", f"```python\n{solution}\n```")
