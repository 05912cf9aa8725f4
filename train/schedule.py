"""What happens between steps: progress, held-out evaluation, checkpoints, and stopping on a signal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState

from .progress import Progress
from .run_folder import RunFolder
from .trainer import TreeTrainer

# The first of these that a run has decides which adapter is its best, with the sign that makes higher better.
BEST_BY = {"eval_success": 1, "eval_next_call_accuracy": 1, "eval_loss": -1}


def evaluations(folder: RunFolder) -> list[dict[str, Any]]:
    return [row for row in folder.metrics() if BEST_BY.keys() & row.keys()]


def best_evaluation(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The latest of the best."""
    name = next((name for name in BEST_BY if any(name in row for row in rows)), None)
    if name is None:
        return None
    return max((row for row in rows if name in row), key=lambda row: (BEST_BY[name] * row[name], row["step"]))


class Schedule(TrainerCallback):
    def __init__(
        self, trainer: TreeTrainer, folder: RunFolder, progress: Progress, advance: Callable[[str], None]
    ) -> None:
        self._trainer, self._folder, self._progress, self._advance = trainer, folder, progress, advance
        self._recipe = trainer.stage.recipe
        self._signal = 0
        self.stopped_by = 0
        """The signal that ended training early, if one did."""

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == 0 and self._recipe.eval_on_start:
            self._evaluate(0)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **named: Any) -> None:
        logs, step = named["logs"], state.global_step
        if "loss" not in logs:
            return
        self._advance("  ".join(f"{name} {logs[name]:.3f}" for name in ("loss", "reward") if name in logs))
        last = step == state.max_steps
        if last or (self._recipe.eval_steps and step % self._recipe.eval_steps == 0):
            self._evaluate(step)
        # A checkpoint inside a reused batch could not be resumed exactly, since the batch is not saved.
        per_batch = self._trainer.stage.steps_per_batch
        if step % per_batch == 0 and not last:
            self.stopped_by = max(gather_object([self._signal]))
        due = step % per_batch == 0 and step % self._recipe.save_steps < per_batch
        control.should_save = bool(due or last or self.stopped_by)
        control.should_training_stop = bool(last or self.stopped_by)

    @contextmanager
    def saving_on_signals(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM ends the step and saves. A second Ctrl-C stops at once."""

        def note(number: int, frame: Any) -> None:
            if self._signal == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._signal = self._signal or number
            self._progress.say("Saving a checkpoint after this step. Ctrl-C again stops at once.")

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _evaluate(self, step: int) -> None:
        if not (metrics := self._trainer.evaluate_held_out()):
            return
        shown = ", ".join(f"{name} {metric:.3g}" for name, metric in metrics.items())
        self._progress.say(f"Held out, step {step}: {shown}")
        best = best_evaluation(evaluations(self._folder)) if self._folder.writes else None
        if any(gather_object([best is not None and best["step"] == step])):
            self._trainer.save_adapter_as("best-adapter")
