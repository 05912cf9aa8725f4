"""Tree attention off CUDA: a branch's keys are read once, for all its descendants' queries together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .partial_attention import HIDDEN, attend, attend_backward, merge_into, visibility_mask
from .tree import Tree

# The kernel computes the hidden half of a causal square too, in blocks of 512 keys. Halving one saves a quarter.
LONGEST_CAUSAL_PART = 400


class _Part(NamedTuple):
    queries: slice
    keys: slice
    mask: Tensor | None
    causal: bool


class BranchAttention:
    """Every node has a key. Those before `first_query` are a trunk, and have no query."""

    def __init__(self, tree: Tree, first_query: int) -> None:
        self._tree, self._first_query = tree, first_query
        self._spans = [(slice(first_query, len(tree)), slice(0, first_query))] if first_query else []
        for start, end, last in tree.branches:
            self._spans += _spans(max(start, first_query), end, last) if end > first_query else ()
        self._parts: dict[int | None, list[_Part]] = {}

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._parts:
            self._parts[window] = [self._part(*span, window, query) for span in self._spans]
        output: Any = _AttendByParts.apply(query, key, value, scale, self._parts[window])
        return output

    def _part(self, queries: slice, keys: slice, window: int | None, like: Tensor) -> _Part:
        depths = self._tree.depths[queries], self._tree.depths[keys]
        mask = None
        if window is not None and depths[0].max() - depths[1][0] >= window:
            of_queries, of_keys = (torch.as_tensor(each, device=like.device)[None] for each in depths)
            mask = visibility_mask(of_queries, of_keys, window, like.dtype)
        rows = slice(queries.start - self._first_query, queries.stop - self._first_query)
        return _Part(rows, keys, mask, causal=queries.start == keys.start)


def _spans(start: int, end: int, subtree_end: int) -> Iterator[tuple[slice, slice]]:
    """A branch's attention, as (queries, keys). Depth first, it is followed by exactly the nodes that see all of it."""
    if end - start <= LONGEST_CAUSAL_PART:
        yield slice(start, subtree_end), slice(start, end)
        return
    middle = start + (end - start) // 32 * 16
    yield from _spans(start, middle, middle)
    yield from _spans(middle, end, end)
    yield slice(middle, end), slice(start, middle)
    if subtree_end > end:
        yield slice(end, subtree_end), slice(start, end)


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
        by_key, by_value = (torch.zeros_like(each, dtype=torch.float32) for each in (key, value))
        for queries, keys, mask, causal in ctx.parts:
            shares = attend_backward(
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
            for total, rows, share in zip((by_query, by_key, by_value), (queries, keys, keys), shares, strict=True):
                total[:, :, rows].add_(share)
        return by_query.to(query.dtype), by_key.to(key.dtype), by_value.to(value.dtype), None, None
