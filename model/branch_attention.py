"""Tree attention off CUDA: one kernel call a branch, with all its descendants' queries stacked against its keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .partial_attention import HIDDEN, attend, attend_backward, merge_into, visibility_mask
from .tree import Tree


class _Part(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None
    causal: bool


class BranchAttention:
    """Every node has a key. Those before `first_query` are a trunk, and have no query."""

    def __init__(self, tree: Tree, first_query: int) -> None:
        self._tree, self._first_query = tree, first_query
        self._branches = [(0, first_query, len(tree))] if first_query else []
        self._branches += [
            (max(start, first_query), end, last) for start, end, last in tree.branches if end > first_query
        ]
        self._parts: dict[int | None, list[_Part]] = {}

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._parts:
            self._parts[window] = [self._part(*branch, window, query) for branch in self._branches]
        output: Any = _AttendByParts.apply(query, key, value, scale, self._parts[window])
        return output

    def _part(self, start: int, end: int, subtree_end: int, window: int | None, like: Tensor) -> _Part:
        # Depth first, a branch is followed by exactly the nodes that see all of it: that is a causal mask.
        first = max(start, self._first_query)
        depths = self._tree.depths[first:subtree_end], self._tree.depths[start:end]
        mask = None
        if window is not None and depths[0].max() - depths[1][0] >= window:
            of_queries, of_keys = (torch.as_tensor(each, device=like.device)[None] for each in depths)
            mask = visibility_mask(of_queries, of_keys, window, like.dtype)
        queries = slice(first - self._first_query, subtree_end - self._first_query)
        return _Part(queries, slice(start, end), mask, causal=first == start)


class _AttendByParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, parts: list[_Part]) -> Tensor:
        _, heads, tokens, head_size = query.shape
        output = query.new_zeros((1, tokens, heads, head_size), dtype=torch.float32).transpose(1, 2)
        logsumexp = output.new_full((1, heads, tokens), HIDDEN)
        for queries, keys, mask, causal in parts:
            part = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], scale, mask, causal)
            merge_into(output[:, :, queries], logsumexp[:, :, queries], *part)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, logsumexp)
        ctx.scale, ctx.parts = scale, parts
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        by_query = torch.zeros_like(query, dtype=torch.float32)
        by_key, by_value = torch.empty_like(key), torch.empty_like(value)
        for queries, keys, mask, causal in ctx.parts:
            share, by_key[:, :, keys], by_value[:, :, keys] = attend_backward(
                gradients[0][:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                logsumexp[:, :, queries],
                ctx.scale,
                mask,
                causal,
            )
            by_query[:, :, queries] += share
        return by_query.to(query.dtype), by_key, by_value, None, None
