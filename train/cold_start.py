"""SFT and DPO: the stages that learn from a fixed data set."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import Example, PreparedData
from ..data.segment import Segment
from ..model.head import Scoring
from .held_out import HeldOut
from .objectives import Loss, dpo_loss, sft_loss
from .passes import Passes, Term
from .settings import ColdStartRecipe, DpoRecipe
from .stage import MakePasses, Stage


class ColdStart(Stage):
    def __init__(self, recipe: ColdStartRecipe, data: PreparedData, held_out: HeldOut) -> None:
        self.recipe, self._data, self._held_out = recipe, data, held_out
        self.size, self.fingerprint, self.counts = len(data.train), data.fingerprint, data.counts
        self.longest_segment = data.longest

    @abstractmethod
    def _passes(self, split: str, indices: Sequence[int], make_passes: MakePasses) -> tuple[Passes, float]:
        """The passes over some examples, and how much their mean loss counts among other batches."""

    def _examples(self, split: str, indices: Sequence[int]) -> list[Example]:
        return [getattr(self._data, split)[index] for index in indices]

    def train_step(self, step: int, make_passes: MakePasses) -> dict[str, float]:
        return self._passes("train", self.batch(step), make_passes)[0].backward()

    def evaluate(self, step: int, make_passes: MakePasses) -> dict[str, float]:
        indices = range(len(self._data.validation))
        columns: dict[str, list[float]] = defaultdict(list)
        weights = []
        for start in indices[:: self.recipe.batch_size]:
            passes, weight = self._passes("validation", indices[start : start + self.recipe.batch_size], make_passes)
            weights.append(weight)
            for name, metric in passes.evaluate().items():
                columns[name].append(metric)
        means = {name: float(np.average(column, weights=weights)) for name, column in columns.items()}
        return means | self._held_out.evaluate(step)


class Sft(ColdStart):
    def _passes(self, split: str, indices: Sequence[int], make_passes: MakePasses) -> tuple[Passes, float]:
        segments = [segment for (side,) in self._examples(split, indices) for segment in side]
        step_weight = sum(float(segment.weights.sum()) for segment in segments)

        def loss(term: Term, logprobs: Tensor) -> Loss:
            (segment,) = term.segments
            weights = torch.as_tensor(segment.weights[segment.trained_positions], device=logprobs.device)
            return sft_loss(logprobs, weights, step_weight)

        return make_passes([Term([segment], loss) for segment in segments], Scoring()), step_weight


class Dpo(ColdStart):
    recipe: DpoRecipe  # type: ignore[assignment]

    def __init__(self, recipe: DpoRecipe, data: PreparedData, held_out: HeldOut) -> None:
        super().__init__(recipe, data, held_out)
        self._references: dict[tuple[str, int], Tensor] = {}

    def _passes(self, split: str, indices: Sequence[int], make_passes: MakePasses) -> tuple[Passes, float]:
        pairs = self._examples(split, indices)
        chosen_tokens = [_trained_tokens(chosen) for chosen, _ in pairs]

        def loss(chosen: int, term: Term, logprobs: Tensor) -> Loss:
            assert term.reference_logprobs is not None
            return dpo_loss(
                logprobs,
                term.reference_logprobs.to(logprobs.device),
                chosen,
                beta=self.recipe.beta,
                step_pairs=len(pairs),
                sft_weight_per_token=self.recipe.sft_weight / max(1, sum(chosen_tokens)),
            )

        terms = [
            Term([*chosen, *rejected], partial(loss, count), self._references.get((split, index)))
            for index, count, (chosen, rejected) in zip(indices, chosen_tokens, pairs, strict=True)
        ]
        passes = make_passes(terms, Scoring())
        passes.score_reference()
        # The reference never changes, so later epochs and evaluations need no pass for it.
        for index, term in zip(indices, terms, strict=True):
            if term.reference_logprobs is not None:
                self._references[split, index] = term.reference_logprobs.cpu()
        return passes, len(pairs)


def _trained_tokens(segments: list[Segment]) -> int:
    return sum(len(segment.trained_positions) for segment in segments)
