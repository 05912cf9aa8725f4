"""What happens between steps: progress, checkpoints and held-out evaluation."""

import time
from collections.abc import Callable
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState

from .arena import Arena
from .run_folder import RunFolder
from .trainer import TreeTrainer

# The first of these that a run has decides which adapter is its best, with the sign that makes higher better.
BEST_BY = {"eval_success": 1, "eval_next_call_accuracy": 1, "eval_loss": -1}


def evaluations(folder: RunFolder) -> list[dict[str, Any]]:
    """As the main rank has them, since another machine may see its files late."""
    return gather_object([row for row in folder.metrics() if BEST_BY.keys() & row.keys()] if folder.writes else [])


def best_evaluation(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The latest of the best."""
    name = next((name for name in BEST_BY if any(name in row for row in rows)), None)
    if name is None:
        return None
    return max((row for row in rows if name in row), key=lambda row: (BEST_BY[name] * row[name], row["step"]))


class Schedule(TrainerCallback):
    """A checkpoint comes before each evaluation, so a failing one loses no steps and none is ever rewound."""

    def __init__(self, trainer: TreeTrainer, folder: RunFolder, arena: Arena, advance: Callable[[str], None]) -> None:
        self._trainer, self._folder, self._arena, self._advance = trainer, folder, arena, advance
        self._stage, self._recipe = trainer.stage, trainer.stage.recipe

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        step = state.global_step
        if self._evaluates_at(step) and all(row["step"] != step for row in evaluations(self._folder)):
            self._evaluate(step)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **named: Any) -> None:
        logs, step = named["logs"], state.global_step
        if "loss" not in logs:
            return
        self._advance("  ".join(f"{name} {logs[name]:.3f}" for name in ("loss", "reward") if name in logs))
        if self._is_due(step, self._recipe.save_steps) or self._evaluates_at(step):
            self._trainer.save_checkpoint()
        if self._is_due(step, 1):
            self._arena.signals.check()
        if self._evaluates_at(step):
            self._evaluate(step)

    def _is_due(self, step: int, every: int | None) -> bool:
        """Never inside a batch that is used for several steps, because a checkpoint does not hold the batch."""
        per_batch = self._stage.steps_per_batch
        return step == self._stage.total_steps or bool(every and step % per_batch == 0 and step % every < per_batch)

    def _evaluates_at(self, step: int) -> bool:
        return self._is_due(step, self._recipe.eval_steps) if step else self._recipe.eval_on_start

    def _evaluate(self, step: int) -> None:
        started = time.perf_counter()
        if not (metrics := self._trainer.evaluate_held_out()):
            return
        shown = ", ".join(f"{name} {metric:.3g}" for name, metric in metrics.items() if not name.endswith("_tasks"))
        self._arena.progress.say(f"Held out, step {step}: {shown}")
        row = metrics | {"step": step}
        # The row is written last: without it, a resumed run does all of this again.
        if best_evaluation([*evaluations(self._folder), row]) is row:
            self._trainer.save_adapter_as("best-adapter")
        self._trainer.log(metrics | {"time/evaluation": time.perf_counter() - started})
