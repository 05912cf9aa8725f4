"""A recipe's list of rewards, and their sum."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, SupportsFloat

from pydantic import Field, model_validator

from ...data.errors import UserError
from ...data.registry import register_lazy, resolve
from ...data.settings import Settings
from ...data.trajectory import Trajectory
from ..environment import Score, Session
from ..options import Options
from ..parameters import Parameters, construct
from ..tool import call_function
from .answers import sole_answer
from .reward import Reward

register_lazy(
    "reward",
    {
        "answer": f"{__package__}.correctness:Answer",
        "math": f"{__package__}.correctness:MathAnswer",
        "tests": f"{__package__}.hidden_tests:HiddenTests",
        "final_state": f"{__package__}.final_state:FinalState",
        "calls": f"{__package__}.calls:ExpectedCalls",
        "format": f"{__package__}.calls:CallFormat",
        "length": f"{__package__}.length:Length",
        "judge": f"{__package__}.judge:Judged",
        "mirothinker": f"{__package__}.mirothinker:MiroThinkerReward",
    },
)


class FunctionReward(Reward):
    """A user's function, which is given whichever of `answer`, `task`, `trajectory` and `session` it names."""

    function: Callable[..., Any]
    wanted: set[str]

    async def grade(self, session: Session, trajectory: Trajectory) -> float | Score:
        answer = sole_answer(trajectory) or ""
        offered = {"answer": answer, "task": session.task, "trajectory": trajectory, "session": session}
        return await call_function(self.function, **{name: offered[name] for name in self.wanted})


class RewardSettings(Settings):
    """An entry in a list of rewards. A bare string is the name."""

    name: str
    """A built-in reward, or a function as `file.py:function`."""
    weight: float = 1.0
    """Its factor in the episode's reward."""
    shaping: bool | None = None
    """True keeps it from deciding success. By default, true for `format` and `length` only."""
    options: Options = Field(default_factory=dict)
    """The reward's own settings."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def build(self) -> Reward:
        found, source = resolve("reward", self.name), f"Reward '{self.name}'"
        if inspect.isclass(found) and issubclass(found, Reward):
            return construct(found, self.options, source)
        if not inspect.isroutine(found):
            raise UserError(f"{source} must be a function or a Reward class.")
        parameters = Parameters(found, hidden={"answer", "task", "trajectory", "session"})
        source += ", whose parameters other than answer, task, trajectory and session are options"
        function = partial(found, **parameters.check_options(self.options, source))
        return FunctionReward(function=function, wanted=set(parameters.hidden))


class Rewards:
    """Weighted rewards. An episode succeeds when every one that is not shaping gives its full mark of 1."""

    def __init__(self, listed: Sequence[RewardSettings]) -> None:
        self._listed = listed
        self.parts = [entry.build() for entry in listed]
        self._deciding = [
            not (part.shaping if entry.shaping is None else entry.shaping)
            for entry, part in zip(listed, self.parts, strict=True)
        ]
        self.decide_success = any(self._deciding)

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Callable[[Session, Trajectory, Score | None], Awaitable[Score]]]:
        """Gives a function that adds these rewards to an environment's own score, if there is one."""
        async with AsyncExitStack() as stack:
            graders = [await stack.enter_async_context(part.open()) for part in self.parts]

            async def add_up(session: Session, trajectory: Trajectory, own: Score | None) -> Score:
                total = own or Score(0.0, self.decide_success)
                for entry, grade, deciding in zip(self._listed, graders, self._deciding, strict=True):
                    score = _as_score(await grade(session, trajectory), entry.name.rpartition(":")[2])
                    total = Score(
                        total.reward + entry.weight * score.reward,
                        total.success and (score.success or not deciding),
                        _merged(total.components, score.components),
                    )
                return total

            yield add_up


def _as_score(value: object, name: str) -> Score:
    if isinstance(value, Score):
        return value
    if not isinstance(value, SupportsFloat) or not math.isfinite(number := float(value)):
        raise UserError(f"The reward '{name}' returned {value!r:.80}. It must return a finite number or a bool.")
    return Score(number, number >= 1, {name: number})


def _merged(components: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    merged = dict(components)
    for name, value in more.items():
        label, count = name, 1
        while label in merged:
            count += 1
            label = f"{name}_{count}"
        merged[label] = value
    return merged
