"""Segments with their common prefixes merged, laid out depth first."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..data.segment import Segment, prefix_order


@dataclass(frozen=True, eq=False)
class Tree:
    """One micro-batch. A node is a token, and it sees node `k` exactly when `k <= node < subtree_ends[k]`."""

    ids: NDArray[np.int64]
    depths: NDArray[np.int64]
    subtree_ends: NDArray[np.int64]
    predictors: NDArray[np.int64]
    """With `targets`, each distinct prediction: the node that makes it. A node before a fork makes several."""
    targets: NDArray[np.int64]
    predictions: list[NDArray[np.int64]]
    """For each segment, the prediction behind each of its trained tokens."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def branches(self) -> list[tuple[int, int, int]]:
        """Each unforked run of nodes as (start, end, end of all that descends from it)."""
        starts = [0, *(np.flatnonzero(np.diff(self.subtree_ends)) + 1).tolist()]
        ends = [*starts[1:], len(self)]
        return [(start, end, int(self.subtree_ends[start])) for start, end in zip(starts, ends, strict=True)]

    def trunk(self, length: int) -> "Tree":
        """The first nodes, which must come before any fork or prediction."""
        if length > self.predictors.min() or self.subtree_ends[length - 1] < len(self):
            raise ValueError(f"This tree forks or is trained within its first {length} tokens.")
        nothing = self.targets[:0]
        return Tree(self.ids[:length], self.depths[:length], np.full(length, length), nothing, nothing, [])


def model_inputs(segment: Segment) -> NDArray[np.int32]:
    """The tokens that the model has to read: those before the last trained one."""
    return segment.ids[: segment.trained_positions[-1]]


def build_tree(segments: Sequence[Segment]) -> Tree:
    inputs = [model_inputs(segment) for segment in segments]
    order = prefix_order(inputs)
    size = sum(len(inputs[index]) - shared for index, shared in order)
    ids, depths, subtree_ends = np.empty((3, size), np.int64)
    predictors = [np.empty(0, np.int64)] * len(segments)
    path = np.empty(0, np.int64)
    used = 0
    for index, shared in order:
        subtree_ends[path[shared:]] = used
        nodes = np.arange(used, used + len(inputs[index]) - shared)
        ids[nodes] = inputs[index][shared:]
        depths[nodes] = np.arange(shared, len(inputs[index]))
        path = np.concatenate([path[:shared], nodes])
        predictors[index] = path[segments[index].trained_positions - 1]
        used += len(nodes)
    subtree_ends[path] = used

    targets = np.concatenate([segment.ids[segment.trained_positions] for segment in segments])
    distinct, chosen = np.unique(np.concatenate(predictors) << 32 | targets, return_inverse=True)
    predictions = np.split(chosen, np.cumsum([len(nodes) for nodes in predictors[:-1]], dtype=np.int64))
    return Tree(ids, depths, subtree_ends, distinct >> 32, distinct & 0xFFFFFFFF, predictions)
