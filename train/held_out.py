"""Held-out episodes during training: success on the environment's tasks, and next calls on the validation split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from statistics import fmean

from ..data.errors import UserError
from ..data.trajectory import Trajectory
from ..eval.calls import NextCall
from ..rollout.environment import Environment, Task
from ..rollout.loop import AgentSettings, Player
from .arena import Arena
from .run_folder import RunFolder
from .settings import TrainRecipe


@dataclass(frozen=True)
class _Exam:
    tasks: list[Task]
    player: Callable[[], Player]


class HeldOut:
    def __init__(self, recipe: TrainRecipe, arena: Arena, folder: RunFolder) -> None:
        self._recipe, self._arena, self._folder = recipe, arena, folder
        self._exams: dict[str, _Exam] = {}
        if recipe.plays_held_out_tasks:
            self._add("success", arena.environment.tasks("test"), arena.environment, recipe.agent)

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(exam.tasks) for name, exam in self._exams.items()}

    def add_next_calls(self, trajectories: list[Trajectory]) -> None:
        try:
            benchmark = NextCall(trajectories)
        except UserError as error:
            self._arena.progress.say(f"Next-call accuracy is not measured. {error}")
            return
        settings, tasks = benchmark.prepare(self._recipe, benchmark.tasks("test"))
        self._add("next_call_accuracy", tasks, self._arena.enter(benchmark), settings.agent)

    def evaluate(self, step: int) -> dict[str, float]:
        arena, metrics = self._arena, {}
        for name, exam in self._exams.items():
            arena.publish(step)
            episodes = arena.play(exam.player(), exam.tasks, 1, seed=0, label="Held-out tasks")
            rows = [episode.to_row() | {"split": "test"} for episode in episodes]
            self._folder.write_episodes(f"eval-{name}", step, rows)
            arena.check_outages(episodes)
            if scores := [episode.score for episode in episodes if episode.score]:
                metrics |= {name: fmean(score.success for score in scores), f"{name}_tasks": len(scores)}
        return metrics

    def _add(self, name: str, tasks: Sequence[Task], environment: Environment, agent: AgentSettings) -> None:
        arena, recipe = self._arena, self._recipe
        # The same tasks for every seed and stage, so that their scores compare.
        if chosen := sorted(Random(0).sample(range(len(tasks)), min(len(tasks), recipe.eval_tasks))):
            arena.connect()
            player = cache(lambda: arena.player(arena.policy(recipe.eval_temperature), environment, agent))
            self._exams[name] = _Exam([tasks[index] for index in chosen], player)
