"""A benchmark is an environment with fixed tasks, whose scorer can also grade predictions made elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..data.trajectory import Tool, Trajectory
from ..rollout.endpoint import EndpointSettings
from ..rollout.environment import Environment, Split, Task
from ..rollout.rewards.answers import final_answer
from ..rollout.settings import PlaySettings
from ..rollout.tools.settings import ToolSettings
from .summary import Outcome


@dataclass(frozen=True)
class BenchmarkOptions:
    data: str | None = None
    """A file or a Hub id. By default, the benchmark's own place on the Hub."""
    judge: EndpointSettings | None = None
    tools: Sequence[ToolSettings] = field(default_factory=list)
    """What the model may use on a benchmark that brings no tools."""
    schemas: str | None = None
    """A file of tool schemas, for trajectories that carry none."""
    underscore_names: bool = False
    """BFCL's `math.hypot` is `math_hypot`, as the OpenAI API needs."""


class Benchmark(Environment):
    """A task whose `answer` is None is played and kept, and gets no grade. `data["group"]` is its category."""

    scorer: str
    """Names the rule that grades, for the report."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks
        self.cautions: list[str] = []
        """What a reader of the score must know."""

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks if split == "test" else []

    def prepare(self, settings: PlaySettings, tasks: Sequence[Task]) -> tuple[PlaySettings, Sequence[Task]]:
        """The settings and the chosen tasks, made ready to play."""
        return settings, tasks

    def schemas(self, task: Task) -> list[Tool]:
        """The tools that come with the task itself."""
        return []

    def prediction(self, task: Task, trajectory: Trajectory) -> dict[str, Any]:
        """The fields of a line of a predictions file."""
        return {"prediction": final_answer(trajectory) or ""}

    def submission(self, predictions: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
        """The lines that a leaderboard takes, from each task's predictions."""
        return []

    def metrics(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        """Its own figures beside accuracy, from the graded episodes."""
        return {}
