"""The forward and backward passes of one step. How it is split into trees and ranks never changes the gradient."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import DistributedType, gather_object
from torch import Tensor, nn

from ..data.segment import Segment
from ..model.head import Scoring
from ..model.tree import Tree, build_tree
from ..model.tree_model import TreeModel, trunk_step
from ..model.trunk import Trunk
from .memory import MemoryPlan, efficient_tree_tokens
from .objectives import Loss
from .packing import Grove, Place, TreeLimits, pack

# Run by a rank that is out of trees, because every rank must make the same collective calls.
_FILLER = build_tree([Segment(np.zeros(3, np.int32), np.array([0, 0, 1], np.float32))])


@dataclass(eq=False)
class Term:
    """A part of the loss that needs the log-probs of all its segments at once, such as a DPO pair."""

    segments: list[Segment]
    loss: Callable[["Term", Tensor], Loss]
    """Given the log-probs of the segments' trained tokens, end to end."""
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None


class Passes:
    """Every rank is given the same terms, and works on its share of them."""

    def __init__(
        self,
        accelerator: Accelerator,
        wrapped: nn.Module,
        model: TreeModel,
        terms: list[Term],
        memory: MemoryPlan,
        scoring: Scoring,
    ) -> None:
        self._accelerator, self._wrapped, self._model = accelerator, wrapped, model
        self._terms, self._scoring = terms, scoring
        device = accelerator.device.type
        self._deepspeed = accelerator.distributed_type == DistributedType.DEEPSPEED
        efficient = efficient_tree_tokens(device)
        limits = TreeLimits(memory.max_tree_tokens, efficient, memory.max_trunk_tokens, trunk_step(device))
        bundles = [term.segments for term in terms]
        by_rank = pack(bundles, accelerator.num_processes, limits if model.shares_prefixes else None)
        self._groves = by_rank[accelerator.process_index]
        self._sums: dict[str, Any] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._computed_tokens = 0

    def score_reference(self) -> None:
        """Fill in the reference log-probs that this rank's terms lack."""
        lacking = {index for index, term in enumerate(self._terms) if term.reference_logprobs is None}
        with self._model.as_reference():
            for index, logprobs in self._score(lacking).items():
                self._terms[index].reference_logprobs = logprobs

    def evaluate(self) -> dict[str, float]:
        for index, logprobs in self._score(set(range(len(self._terms)))).items():
            self._loss(index, logprobs)
        return self._metrics()

    def backward(self) -> dict[str, float]:
        """Accumulate the step's gradient, and return its loss and metrics."""
        accelerator = self._accelerator
        slopes = self._slopes_of_split_terms()
        trees = _in_step(self._groves, at_least=1)
        self._computed_tokens -= sum(trunk * (len(sharing) - 1) for trunk, sharing in self._groves)
        for number, (places, trunk) in enumerate(trees, 1):
            last = number == len(trees)
            # Without this, DeepSpeed would step its optimiser after every tree.
            accelerator.gradient_state._set_sync_gradients(last)
            with nullcontext() if last or self._deepspeed else accelerator.no_sync(self._wrapped):
                # The ranks' gradients are averaged, and the terms' shares must add up.
                accelerator.backward(self._tree_loss(places, trunk, slopes) * accelerator.num_processes)
        return self._metrics()

    def _tree_loss(self, places: list[Place], trunk: Trunk | None, slopes: dict[Place, Tensor]) -> Tensor:
        tree, logprobs, entropies = self._forward(places, trunk, self._scoring)
        total = logprobs[:0].sum()
        if not places:
            return total
        self._computed_tokens += len(tree)
        if self._scoring.entropy:
            self._record("entropy", entropies)
        whole: dict[int, list[Tensor]] = defaultdict(list)
        for place, part in _by_place(places, tree, logprobs):
            if place in slopes:
                total = total + (slopes[place] * part).sum()
            else:
                whole[place[0]].append(part)
        return sum((self._loss(index, torch.cat(parts)) for index, parts in whole.items()), total)

    def _slopes_of_split_terms(self) -> dict[Place, Tensor]:
        """For a term that spans trees, a pass without gradients gives the loss's slope in each of its log-probs."""
        spans = Counter(index for _, trees in self._groves for tree in trees for index in dict(tree))
        slopes = {}
        for index, logprobs in self._score({index for index, count in spans.items() if count > 1}).items():
            (slope,) = torch.autograd.grad(self._loss(index, logprobs.requires_grad_()), logprobs)
            lengths = [len(segment.trained_positions) for segment in self._terms[index].segments]
            slopes.update(((index, part), piece) for part, piece in enumerate(slope.split(lengths)))
        return slopes

    @torch.no_grad()
    def _score(self, wanted: set[int]) -> dict[int, Tensor]:
        """The log-probs of those wanted terms that are this rank's."""
        groves = [
            Grove(trunk, [kept for tree in trees if (kept := [place for place in tree if place[0] in wanted])])
            for trunk, trees in self._groves
        ]
        parts: dict[int, list[Tensor]] = defaultdict(list)
        for places, trunk in _in_step(groves):
            tree, logprobs, _ = self._forward(places, trunk, self._scoring._replace(entropy=False))
            for place, part in _by_place(places, tree, logprobs):
                parts[place[0]].append(part)
        return {index: torch.cat(pieces) for index, pieces in parts.items()}

    def _forward(self, places: list[Place], trunk: Trunk | None, scoring: Scoring) -> tuple[Tree, Tensor, Tensor]:
        tree = build_tree([self._terms[index].segments[part] for index, part in places]) if places else _FILLER
        logprobs, entropies = self._wrapped(tree=tree, scoring=scoring, trunk=trunk)
        return tree, logprobs, entropies

    def _loss(self, index: int, logprobs: Tensor) -> Tensor:
        term = self._terms[index]
        loss = term.loss(term, logprobs)
        self._sums["loss"] += loss.value.detach()
        for name, values in loss.metrics.items():
            self._record(name, values)
        return loss.value

    def _record(self, name: str, values: Tensor) -> None:
        self._sums[name] += values.detach().float().sum()
        self._counts[name] += values.numel()

    def _metrics(self) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float, loss=0.0)
        counts: Counter[str] = Counter()
        own = {name: float(total) for name, total in self._sums.items()} | {"computed_tokens": self._computed_tokens}
        for rank_sums, rank_counts in gather_object([(own, self._counts)]):
            counts += rank_counts
            for name, total in rank_sums.items():
                sums[name] += total
        return {name: total / counts.get(name, 1) for name, total in sums.items()}


def _in_step(groves: list[Grove], at_least: int = 0) -> list[tuple[list[Place], Trunk | None]]:
    """This rank's trees with their trunks, then empty ones until the busiest rank is done."""
    own: list[tuple[list[Place], Trunk | None]] = []
    for length, trees in groves:
        trunk = Trunk(length, len(trees)) if length else None
        own += [(tree, trunk) for tree in trees]
    return own + [([], None)] * (max(at_least, *gather_object([len(own)])) - len(own))


def _by_place(places: list[Place], tree: Tree, logprobs: Tensor) -> Iterator[tuple[Place, Tensor]]:
    gathered = logprobs[torch.as_tensor(np.concatenate(tree.predictions), device=logprobs.device)]
    return zip(places, gathered.split([len(chosen) for chosen in tree.predictions]), strict=False)
