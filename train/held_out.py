"""Success on held-out tasks, during training."""

from collections.abc import Sequence
from random import Random
from statistics import fmean

from ..rollout.environment import Task
from ..rollout.loop import Player
from .arena import Arena
from .run_folder import RunFolder
from .settings import TrainRecipe


class HeldOut:
    def __init__(self, recipe: TrainRecipe, arena: Arena, folder: RunFolder) -> None:
        self._recipe, self._arena, self._folder = recipe, arena, folder
        self.tasks = self.subset(arena.environment.tasks("test")) if arena.environment and recipe.eval_tasks else []
        self._player: Player | None = None

    def subset(self, tasks: Sequence[Task]) -> list[Task]:
        """The same tasks for every seed and stage, so that their scores compare."""
        chosen = Random(0).sample(range(len(tasks)), min(len(tasks), self._recipe.eval_tasks))
        return [tasks[index] for index in sorted(chosen)]

    def evaluate(self, step: int) -> dict[str, float]:
        if not self.tasks:
            return {}
        self._player = self._player or self._arena.player(self._arena.policy(self._recipe.eval_temperature))
        return self.play(step, self._player, self.tasks, "success")

    def play(self, step: int, player: Player, tasks: Sequence[Task], name: str) -> dict[str, float]:
        self._arena.publish(step)
        episodes = self._arena.play(player, tasks, 1, seed=0, label="Held-out tasks")
        self._folder.write_episodes(
            f"eval-{name}", step, [episode.to_row() | {"split": "test"} for episode in episodes]
        )
        self._arena.check_outages(episodes)
        scores = [episode.score for episode in episodes if episode.score]
        if not scores:
            return {}
        return {name: fmean(score.success for score in scores), f"{name}_tasks": len(scores)}
