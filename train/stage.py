"""What the trainer needs from a stage."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..model.head import Scoring
from .passes import Passes, Term
from .settings import TrainRecipe

MakePasses = Callable[[list[Term], Scoring], Passes]


class Stage(ABC):
    recipe: TrainRecipe
    size: int
    """How many examples or tasks there are."""
    longest_segment: int
    fingerprint: str
    """Changes when the data does, so that a run cannot resume on other data."""
    counts: dict[str, Any]
    steps_per_batch = 1

    @abstractmethod
    def train_step(self, step: int, make_passes: MakePasses) -> dict[str, float]:
        """Accumulate the gradient of a step, counted from zero, and return its metrics."""

    @abstractmethod
    def evaluate(self, step: int, make_passes: MakePasses) -> dict[str, float]:
        """Held-out metrics. Empty if nothing is held out."""

    @property
    def described_counts(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')}: {count}" for name, count in self.counts.items() if count)

    @property
    def batches_per_epoch(self) -> int:
        return math.ceil(self.size / self.recipe.batch_size)

    @property
    def total_steps(self) -> int:
        return (
            self.recipe.max_steps
            or math.ceil(self.recipe.num_train_epochs * self.batches_per_epoch) * self.steps_per_batch
        )

    def batch(self, step: int) -> list[int]:
        """A function of the step alone, so that resuming needs no loader state."""
        epoch, number = divmod(step // self.steps_per_batch, self.batches_per_epoch)
        start = number * self.recipe.batch_size
        return _shuffled(self.size, self.recipe.seed, epoch)[start : start + self.recipe.batch_size].tolist()


@lru_cache(maxsize=2)
def _shuffled(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)
