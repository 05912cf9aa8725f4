"""Token sequences ready to train, and how much of them is shared."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Segment:
    """One context and the assistant turns written in it. The arrays have one entry a token."""

    ids: NDArray[np.int32]
    weights: NDArray[np.float32]
    """The loss weight of predicting each token: zero on context, and always on the first token."""
    sampler_logprobs: NDArray[np.float32] | None = None
    policy_version: int | None = None
    """The oldest version of the policy that sampled any of it."""
    rolled_back: bool = False
    """Its trained turn was withdrawn, so it had no part in the episode's outcome."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def trained_positions(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.weights)


def common_prefix_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def prefix_order(sequences: Sequence[NDArray[np.int32]]) -> list[tuple[int, int]]:
    """Indices in an order that keeps equal prefixes together, each with the length it shares with the one before."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    return [
        (index, common_prefix_length(sequences[order[place - 1]], sequences[index]) if place else 0)
        for place, index in enumerate(order)
    ]


def distinct_tokens(segments: Sequence[Segment]) -> int:
    """How many tokens are left once common prefixes are merged."""
    return sum(len(segments[index]) - shared for index, shared in prefix_order([segment.ids for segment in segments]))


def turn_spans(segment: Segment) -> NDArray[np.intp]:
    """The start and end of each trained turn, one a row."""
    return np.flatnonzero(np.diff(segment.weights > 0, prepend=False, append=False)).reshape(-1, 2)
