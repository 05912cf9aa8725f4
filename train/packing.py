"""Divide a step's segments among ranks and trees, keeping common prefixes together."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..data.segment import Segment, common_prefix_length
from ..model.tree import model_inputs

WORTH_SHARING = 0.1

Place = tuple[int, int]
"""A segment, as the index of its bundle and its index there."""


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


def pack(
    bundles: Sequence[Sequence[Segment]], ranks: int, max_tokens: int | None, efficient_tokens: int
) -> list[list[list[Place]]]:
    """Each rank's trees. A bundle stays on one rank, and in one tree if it fits. None gives each segment its own.

    Past `efficient_tokens` a larger tree is no faster in itself, so it takes only bundles that share with it.
    """
    order = sorted(range(len(bundles)), key=lambda index: bundles[index][0].ids.tobytes())
    everything = _Filling()
    costs = np.array([sum(map(everything.add, bundles[index])) + 1 for index in order])
    owners = (np.cumsum(costs) - costs / 2) * ranks // max(1, costs.sum())
    shares = [[index for index, owner in zip(order, owners, strict=True) if owner == rank] for rank in range(ranks)]
    if max_tokens is None:
        return [[[(index, part)] for index in share for part in range(len(bundles[index]))] for share in shares]
    return [_fill_trees(bundles, share, max_tokens, efficient_tokens) for share in shares]


def _fill_trees(
    bundles: Sequence[Sequence[Segment]], share: list[int], max_tokens: int, efficient_tokens: int
) -> list[list[Place]]:
    trees: list[list[Place]] = []
    filling, size = _Filling(), 0
    for index in share:
        bundle = bundles[index]
        added, alone = sum(map(filling.copy().add, bundle)), sum(map(_Filling().add, bundle))
        limit = max_tokens if added < (1 - WORTH_SHARING) * alone else min(max_tokens, efficient_tokens)
        if not trees or size + added > limit:
            trees.append([])
            filling, size = _Filling(), 0
        for part, segment in enumerate(bundle):
            added = filling.add(segment)
            if trees[-1] and added and size + added > max_tokens:
                trees.append([])
                filling, size = _Filling(), 0
                added = filling.add(segment)
            trees[-1].append((index, part))
            size += added
    return trees
