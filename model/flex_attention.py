"""Tree attention on CUDA: one compiled FlexAttention call a layer, which skips the blocks that no node sees."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .tree import Tree

BLOCK = 128
SHORTEST_ROW = 2 * BLOCK


class FlexTreeAttention:
    """The row is padded to whole blocks, which keeps one compiled kernel for every tree. Padding sees only itself.

    Every node has a key. Those before `first_query` are a trunk of whole blocks, and have no query.
    """

    def __init__(self, tree: Tree, first_query: int, device: torch.device) -> None:
        self.padded_length = first_query + max(SHORTEST_ROW, -(-(len(tree) - first_query) // BLOCK) * BLOCK)
        self._query_nodes = torch.arange(first_query, self.padded_length, dtype=torch.int32, device=device)
        padding = np.arange(len(tree), self.padded_length)
        self._ends = torch.as_tensor(np.concatenate([tree.subtree_ends, padding + 1]), dtype=torch.int32, device=device)
        self._depths = torch.as_tensor(np.concatenate([tree.depths, padding * 0]), dtype=torch.int32, device=device)
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._masks:
            self._masks[window] = self._block_mask(window)
        for tensor in (query, key, value):
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        return _compiled()(query, key, value, block_mask=self._masks[window], scale=scale, enable_gqa=True)

    def _block_mask(self, window: int | None) -> BlockMask:
        ends, depths, nodes = self._ends, self._depths, self._query_nodes

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            node = nodes[query]
            descends = (key <= node) & (node < ends[key])
            return descends if window is None else descends & (depths[node] - depths[key] < window)

        starts = torch.arange(0, self.padded_length, BLOCK, device=ends.device)
        query_start, key_start = starts[:, None], starts[None, :]
        first_end, last_end = ends.view(-1, BLOCK).aminmax(dim=1)
        some = (key_start <= query_start) & (query_start < last_end)
        whole = (key_start < query_start) & (query_start + BLOCK <= first_end)
        if window is not None:
            shallowest, deepest = depths.view(-1, BLOCK).aminmax(dim=1)
            some &= shallowest[:, None] - deepest < window
            whole &= deepest[:, None] - shallowest < window
        partly, wholly = (_listed(blocks[-len(nodes) // BLOCK :]) for blocks in (some & ~whole, whole))
        return BlockMask.from_kv_blocks(*partly, *wholly, BLOCK_SIZE=BLOCK, mask_mod=sees)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries, how many blocks of keys are marked, and which."""
    marked = blocks[None, None].int()
    return marked.sum(-1, dtype=torch.int32), marked.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _compiled() -> Callable[..., Any]:
    # `fullgraph` makes running out of recompilations an error, not a fall back to dense attention.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(flex_attention, fullgraph=True))
