"""One timed run, as the runners see it. This module is also imported in ms-swift's environment."""

import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, TrainerCallback

LEARNING_RATE = 1e-5
GROUPS, TOOL_TURNS, TURN_TOKENS = 2, 3, 32


@dataclass
class Job:
    stage: str
    model: str
    device: str
    dtype: str
    lora: dict[str, Any]
    steps: int
    seconds: float
    """After `least_steps`, no step starts once the steps have taken this long."""
    folder: str
    rows: list[dict[str, Any]]
    """The batch as token ids. Every step trains on this one batch."""
    recipe: dict[str, Any]
    """What makes tooltune read the same batch from its file."""
    options: dict[str, Any] = field(default_factory=dict)
    least_steps: int = 1


class StepTimer(TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job
        self.seconds: list[float] = []
        self.losses: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = _now()

    def on_step_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
        self.seconds.append(_now() - self._started)
        control.should_training_stop |= (
            len(self.seconds) >= self._job.least_steps and sum(self.seconds) >= self._job.seconds
        )

    def on_log(self, *_: Any, **named: Any) -> None:
        self.losses += [named["logs"]["loss"]] if "loss" in named["logs"] else []


def _now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def run(train: Callable[[Job, StepTimer], None]) -> None:
    """Run the job that the command line names, and write the result beside it."""
    file = Path(sys.argv[1])
    job = Job(**json.loads(file.read_text()))
    timer = StepTimer(job)
    if Path(job.model).is_dir() and not any(Path(job.model).glob("*.safetensors")):
        _load_random_weights(job)
    train(job, timer)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if job.device == "cuda" else resident
    result = {"seconds": timer.seconds, "first_loss": timer.losses[0], "peak_bytes": peak}
    file.with_name("result.json").write_text(json.dumps(result))


def _load_random_weights(job: Job) -> None:
    """A folder with a config and no weights stands for that shape of model. Speed does not depend on the values."""

    def create(*_: Any, **__: Any) -> Any:
        torch.manual_seed(0)
        with torch.device(job.device):
            return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(job.model), dtype=job.dtype)

    AutoModelForCausalLM.from_pretrained = create
