"""Divide a step's segments among ranks and trees, keeping common prefixes together."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..data.segment import Segment, common_prefix_length
from ..model.tree import model_inputs

WORTH_SHARING = 0.1

Place = tuple[int, int]
"""A segment, as the index of its bundle and its index there."""


class TreeLimits(NamedTuple):
    max_tokens: int
    """Of a tree with its trunk."""
    efficient_tokens: int
    """Past this a larger tree is no faster in itself, so it takes only bundles that share with it."""
    max_trunk_tokens: int
    trunk_step: int
    """A trunk's length is a multiple of this."""


class Grove(NamedTuple):
    """Trees that begin with the same `trunk_tokens`, which are computed once for them all."""

    trunk_tokens: int
    trees: list[list[Place]]


class _Filling:
    """Counts the distinct tokens of a tree as it fills."""

    def __init__(self, inputs: Sequence[NDArray[np.int32]] = ()) -> None:
        self._sorted = list(inputs)

    def copy(self) -> "_Filling":
        return _Filling(self._sorted)

    def add(self, segment: Segment) -> int:
        """How many tokens the segment adds."""
        ids = model_inputs(segment)
        place = bisect(self._sorted, ids.tobytes(), key=np.ndarray.tobytes)
        neighbours = self._sorted[max(0, place - 1) : place + 1]
        self._sorted.insert(place, ids)
        return len(ids) - max((common_prefix_length(ids, neighbour) for neighbour in neighbours), default=0)


def pack(bundles: Sequence[Sequence[Segment]], ranks: int, limits: TreeLimits | None) -> list[list[Grove]]:
    """Each rank's trees. A bundle stays on one rank, and in one tree if it fits. None gives each segment its own."""
    order = sorted(range(len(bundles)), key=lambda index: bundles[index][0].ids.tobytes())
    everything = _Filling()
    costs = np.array([sum(map(everything.add, bundles[index])) + 1 for index in order])
    owners = (np.cumsum(costs) - costs / 2) * ranks // max(1, costs.sum())
    shares = [[index for index, owner in zip(order, owners, strict=True) if owner == rank] for rank in range(ranks)]
    if limits is None:
        alone = [[[(index, part)] for index in share for part in range(len(bundles[index]))] for share in shares]
        return [[Grove(0, trees)] for trees in alone]
    return [_fill_groves(bundles, share, limits) for share in shares]


def _fill_groves(bundles: Sequence[Sequence[Segment]], share: list[int], limits: TreeLimits) -> list[Grove]:
    groves, loose = [], []
    for family, common in _families(bundles, share):
        context = min(common, limits.max_trunk_tokens)
        trunk = context // limits.trunk_step * limits.trunk_step
        trees = _fill_trees(bundles, family, limits, context) if trunk else []
        # A trunk is one more pass, which a few tokens do not repay.
        if trunk * (len(trees) - 1) > WORTH_SHARING * limits.efficient_tokens:
            groves.append(Grove(trunk, trees))
        else:
            loose += family
    return [*groves, Grove(0, _fill_trees(bundles, loose, limits, 0))]


def _families(bundles: Sequence[Sequence[Segment]], share: list[int]) -> Iterator[tuple[list[int], int]]:
    """Runs of bundles, each with the length of the untrained context that all of it starts with."""
    contexts = [_common_context(bundles[index]) for index in share]
    overlaps = [0, *starmap(common_prefix_length, pairwise(contexts)), 0]
    start = 0
    for end in range(1, len(share) + 1):
        # A run ends where the next bundle shares much less with it than their other neighbours do.
        if end == len(share) or 2 * overlaps[end] <= max(overlaps[end - 1], overlaps[end + 1]):
            yield share[start:end], min(overlaps[start + 1 : end], default=len(contexts[start]))
            start = end


def _common_context(bundle: Sequence[Segment]) -> NDArray[np.int32]:
    contexts = [segment.ids[: segment.trained_positions[0] - 1] for segment in bundle]
    return contexts[0][: min(common_prefix_length(contexts[0], context) for context in contexts)]


def _fill_trees(
    bundles: Sequence[Sequence[Segment]], indices: list[int], limits: TreeLimits, context: int
) -> list[list[Place]]:
    trees: list[list[Place]] = []
    filling, size = _Filling(), 0
    for index in indices:
        bundle = bundles[index]
        added, alone = sum(map(filling.copy().add, bundle)), sum(map(_Filling().add, bundle)) - context
        shares = added < (1 - WORTH_SHARING) * alone
        limit = limits.max_tokens if shares else min(limits.max_tokens, context + limits.efficient_tokens)
        if not trees or size + added > limit:
            trees.append([])
            filling, size = _Filling(), 0
        for part, segment in enumerate(bundle):
            added = filling.add(segment)
            if trees[-1] and added and size + added > limits.max_tokens:
                trees.append([])
                filling, size = _Filling(), 0
                added = filling.add(segment)
            trees[-1].append((index, part))
            size += added
    return trees
