"""Keys and values stored once for each distinct prefix, in a trie with one slot a token."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_FREE = np.iinfo(np.int64).max


@dataclass
class CachedPath:
    """The slots of a sequence's first tokens. They hold until the cache next evicts."""

    slots: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    evictions: int = 0


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._evictions = 0
        self.clear()

    def clear(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._edges: list[tuple[int, int]] = []
        """For each slot, its (parent slot, token)."""
        self._free: list[int] = []
        self._last_used = np.full(self.capacity, _FREE)
        self._stores: dict[object, Tensor] = {}
        self._step = 0
        self._evictions += 1

    def begin_step(self) -> None:
        self._step += 1

    def extend(self, path: CachedPath, tokens: list[int], limit: int) -> int:
        """Lengthen the path over `tokens`, and return how many of its last slots are new and must now be filled.

        Up to `limit` are. Paths extended earlier in the step keep their slots, so a full cache leaves this one short.
        """
        if path.evictions != self._evictions:
            path.slots = path.slots[:0]
        slot = int(path.slots[-1]) if len(path.slots) else -1
        found = []
        for token in tokens[len(path.slots) :]:
            if (child := self._children.get((slot, token))) is None:
                break
            found.append(slot := child)
        slots = np.concatenate([path.slots, np.array(found, np.int64)])
        self._last_used[slots] = self._step

        new = []
        for token in tokens[len(slots) : len(slots) + limit]:
            if (child := self._allocate((slot, token))) is None:
                break
            new.append(slot := child)
        path.slots, path.evictions = np.concatenate([slots, np.array(new, np.int64)]), self._evictions
        return len(new)

    def write(self, name: object, slots: Tensor, rows: Tensor) -> Tensor:
        """Put one row in each slot of the named store, and return the store. Stores grow as slots come into use."""
        store = self._stores.get(name, rows[:0])
        if len(store) < len(self._edges):
            grown = rows.new_empty((min(self.capacity, max(1024, 2 * len(self._edges))), *rows.shape[1:]))
            grown[: len(store)] = store
            store = self._stores[name] = grown
        return store.index_copy_(0, slots, rows)

    def read(self, name: object, slots: list[int]) -> Tensor:
        store = self._stores[name]
        return store[torch.tensor(slots, device=store.device)]

    def _allocate(self, edge: tuple[int, int]) -> int | None:
        if len(self._edges) < self.capacity:
            slot = len(self._edges)
            self._edges.append(edge)
        elif self._free or self._evict():
            slot = self._free.pop()
            self._edges[slot] = edge
        else:
            return None
        self._children[edge] = slot
        self._last_used[slot] = self._step
        return slot

    def _evict(self) -> bool:
        """Free the least recently used eighth. A slot is used whenever a descendant is, so none loses its parent."""
        cutoff = min(np.partition(self._last_used, self.capacity // 8)[self.capacity // 8], self._step - 1)
        self._free = np.flatnonzero(self._last_used <= cutoff).tolist()
        for slot in self._free:
            del self._children[self._edges[slot]]
        self._last_used[self._free] = _FREE
        self._evictions += bool(self._free)
        return bool(self._free)
