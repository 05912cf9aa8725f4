"""Attention for one engine step. A prefix that several sequences share is read once, for all their queries."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ...data.segment import common_prefix_length
from ...model.partial_attention import attend, merge_into, visibility_mask
from .prefix_cache import PrefixCache

# A shared part is one more kernel call, so it has to save at least this many reads of a key.
WORTH_SHARING = 512


class Chunk(NamedTuple):
    """A sequence's slots. The last `count` are new, and take the batch's rows from `row` on."""

    slots: NDArray[np.int64]
    count: int  # type: ignore[assignment]
    row: int

    @property
    def cached(self) -> NDArray[np.int64]:
        return self.slots[: -self.count]

    @property
    def rows(self) -> NDArray[np.int64]:
        return np.arange(self.row, self.row + self.count)


@dataclass
class _Part:
    """Groups of queries, each with its own keys. All are (groups, tokens)."""

    rows: Tensor
    slots: Tensor
    key_depths: Tensor
    masks: dict[int | None, Tensor | None] = field(default_factory=dict)


class CacheAttention:
    def __init__(self, cache: PrefixCache, chunks: list[Chunk], device: torch.device) -> None:
        self._cache = cache
        self._device = device
        self.new_slots = self._tensor(np.concatenate([chunk.slots[-chunk.count :] for chunk in chunks]))
        self.depths = self._tensor(np.concatenate([np.arange(len(chunk.cached), len(chunk.slots)) for chunk in chunks]))
        self._shared: list[_Part] = []
        alike: dict[tuple[int, int], list[tuple[Chunk, int]]] = defaultdict(list)
        for chunk, start in self._share_prefixes(chunks):
            alike[chunk.count.bit_length(), max(63, len(chunk.slots) - start).bit_length()].append((chunk, start))
        self._own = [self._padded_part(tails) for tails in alike.values()]

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        store = self._cache.write(layer, self.new_slots, torch.stack([key[0], value[0]]).permute(2, 0, 1, 3))
        queries = query[0].transpose(0, 1)
        output = queries.new_empty(queries.shape, dtype=torch.float32)
        logsumexp = output.new_empty(queries.shape[:2])
        for part in self._own:
            attended, logsumexp[part.rows] = self._attend(part, queries, store, scale, window)
            output[part.rows] = attended.float()
        for part in self._shared:
            merged = output[part.rows], logsumexp[part.rows]
            merge_into(*merged, *self._attend(part, queries, store, scale, window))
            output[part.rows], logsumexp[part.rows] = merged
        return output.to(query.dtype).transpose(0, 1)[None]

    def _attend(
        self, part: _Part, queries: Tensor, store: Tensor, scale: float, window: int | None
    ) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp of a part, by (group, query, head)."""
        if window not in part.masks:
            mask = visibility_mask(self.depths[part.rows], part.key_depths, window, queries.dtype)
            part.masks[window] = mask if mask.any() else None
        gathered = store.index_select(0, part.slots.flatten()).unflatten(0, part.slots.shape)
        key, value = gathered.permute(2, 0, 3, 1, 4)
        query = queries[part.rows]
        if query.shape[1] == 1:
            # The heads that share a key head become its queries, so that its keys are read once.
            by_key_head = query.view(*key.shape[:2], -1, query.shape[-1])
            output, logsumexp = attend(by_key_head, key, value, scale, part.masks[window])
            return output.reshape(query.shape), logsumexp.reshape(query.shape[:-1])
        output, logsumexp = attend(query.transpose(1, 2), key, value, scale, part.masks[window])
        return output.transpose(1, 2), logsumexp.transpose(1, 2)

    def _share_prefixes(self, chunks: list[Chunk]) -> list[tuple[Chunk, int]]:
        """Make the shared parts, and return each chunk with the depth from which it reads its own keys."""
        tails = []
        pending = [(chunks, 0)]
        while pending:
            group, start = pending.pop()
            first = group[0].cached
            end = start + min(common_prefix_length(first[start:], chunk.cached[start:]) for chunk in group)
            if (end - start) * (len(group) - 1) >= WORTH_SHARING:
                rows = np.concatenate([chunk.rows for chunk in group])
                self._shared.append(self._part(rows[None], first[None, start:end], np.arange(start, end)[None]))
                start = end
            forks: dict[int, list[Chunk]] = defaultdict(list)
            for chunk in group:
                if len(group) > 1 and len(chunk.cached) > end:
                    forks[chunk.slots[end]].append(chunk)
                else:
                    tails.append((chunk, start))
            pending += [(fork, start) for fork in forks.values()]
        return tails

    def _padded_part(self, tails: list[tuple[Chunk, int]]) -> _Part:
        """Short groups repeat their last query and their last key, the key at a depth that no query reaches."""
        query_steps = np.arange(max(chunk.count for chunk, _ in tails))
        key_steps = np.arange(max(len(chunk.slots) - start for chunk, start in tails))
        rows = np.stack([chunk.rows.take(query_steps, mode="clip") for chunk, _ in tails])
        slots = np.stack([chunk.slots.take(start + key_steps, mode="clip") for chunk, start in tails])
        key_depths = np.stack([start + key_steps for _, start in tails])
        return self._part(rows, slots, key_depths)

    def _part(self, rows: NDArray[np.int64], slots: NDArray[np.int64], key_depths: NDArray[np.int64]) -> _Part:
        return _Part(self._tensor(rows), self._tensor(slots), self._tensor(key_depths))

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.as_tensor(array, device=self._device)
