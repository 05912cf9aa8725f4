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


class BranchAttention:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._parts: dict[int | None, list[_Part]] = {}

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._parts:
            self._parts[window] = [self._part(*branch, window, query) for branch in self._tree.branches]
        output: Any = _AttendByParts.apply(query, key, value, scale, self._parts[window])
        return output

    def _part(self, start: int, end: int, subtree_end: int, window: int | None, like: Tensor) -> _Part:
        # Depth first, a branch is followed by exactly the nodes that see all of it: that is a causal mask.
        depths = self._tree.depths[start:subtree_end]
        mask = None
        if window is not None and depths.max() - depths[0] >= window:
            on_device = torch.as_tensor(depths, device=like.device)[None]
            mask = visibility_mask(on_device, on_device[:, : end - start], window, like.dtype)
        return _Part(slice(start, subtree_end), slice(start, end), mask)


class _AttendByParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, parts: list[_Part]) -> Tensor:
        _, heads, tokens, head_size = query.shape
        output = query.new_zeros((1, tokens, heads, head_size), dtype=torch.float32).transpose(1, 2)
        logsumexp = output.new_full((1, heads, tokens), HIDDEN)
        for queries, keys, mask in parts:
            part = attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], scale, mask, causal=True)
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
        for queries, keys, mask in ctx.parts:
            share, by_key[:, :, keys], by_value[:, :, keys] = attend_backward(
                gradients[0][:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                logsumexp[:, :, queries],
                ctx.scale,
                mask,
                causal=True,
            )
            by_query[:, :, queries] += share
        return by_query.to(query.dtype), by_key, by_value, None, None
