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


class _Layout(NamedTuple):
    places: Tensor
    """Of a part's queries, among the batch's (token, head) pairs."""
    mask: Tensor | None


@dataclass
class _Part:
    """Groups of queries, each with its own keys. All are (groups, tokens)."""

    rows: Tensor
    slots: Tensor
    key_depths: Tensor
    shared: bool
    """Its keys come before all its queries, which also have keys in an earlier part."""
    layouts: dict[tuple[int, int, int | None], _Layout] = field(default_factory=dict)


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
        self._parts = [*map(self._padded_part, alike.values()), *self._shared]

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        store = self._cache.write(layer, self.new_slots, torch.stack([key[0], value[0]]).permute(2, 0, 1, 3))
        _, heads, tokens, head_size = query.shape
        queries = query[0].transpose(0, 1).reshape(-1, head_size)
        output = queries.new_empty(queries.shape, dtype=torch.float32)
        logsumexp = output.new_empty(len(queries))
        for part in self._parts:
            if (heads, key.shape[1], window) not in part.layouts:
                part.layouts[heads, key.shape[1], window] = self._layout(part, heads, key.shape[1], window, query.dtype)
            places, mask = part.layouts[heads, key.shape[1], window]
            gathered = store.index_select(0, part.slots.flatten()).unflatten(0, part.slots.shape)
            keys, values = gathered.permute(2, 0, 3, 1, 4)
            asking = queries.index_select(0, places).view(*keys.shape[:2], -1, head_size)
            attended, weights = attend(asking, keys, values, scale, mask)
            found = attended.reshape(-1, head_size).float(), weights.flatten()
            if part.shared:
                merge_into(*found, output.index_select(0, places), logsumexp.index_select(0, places))
            output.index_copy_(0, places, found[0])
            logsumexp.index_copy_(0, places, found[1])
        return output.to(query.dtype).view(1, tokens, heads, head_size).transpose(1, 2)

    def _layout(self, part: _Part, heads: int, key_heads: int, window: int | None, dtype: torch.dtype) -> _Layout:
        """The heads that share a key head become its queries, so that its keys are read once."""
        by_key_head = torch.arange(heads, device=self._device).view(key_heads, 1, -1)
        places = (part.rows[:, None, :, None] * heads + by_key_head).flatten()
        if part.shared and window is None:
            return _Layout(places, None)
        depths = self.depths[part.rows].repeat_interleave(heads // key_heads, 1)
        return _Layout(places, visibility_mask(depths, part.key_depths, window, dtype))

    def _share_prefixes(self, chunks: list[Chunk]) -> list[tuple[Chunk, int]]:
        """Make the shared parts, and return each chunk with the depth from which it reads its own keys."""
        tails = []
        pending = [(chunks, 0)]
        while pending:
            group, start = pending.pop()
            first = group[0].cached
            end = start + min(common_prefix_length(first[start:], chunk.cached[start:]) for chunk in group)
            # A long chunk counts as several, because a shared part needs no mask.
            if (end - start) * (sum(1 + chunk.count // 64 for chunk in group) - 1) >= WORTH_SHARING:
                arrays = np.concatenate([chunk.rows for chunk in group]), first[start:end], np.arange(start, end)
                rows, slots, key_depths = (self._tensor(array[None]) for array in arrays)
                self._shared.append(_Part(rows, slots, key_depths, shared=True))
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
        return _Part(self._tensor(rows), self._tensor(slots), self._tensor(key_depths), shared=False)

    def _tensor(self, array: NDArray[np.int64]) -> Tensor:
        return torch.as_tensor(array, device=self._device)
