"""Attention over some of the keys. Parts merge exactly, through the log of each one's softmax denominator.

Queries are (batch, heads, tokens, head size), and keys may have fewer heads. `causal` lets query i see keys up to i.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# Finite, so that a query which sees no key in one part gets no weight there rather than NaN.
HIDDEN = -1e30
FEWEST_KEYS_PER_TASK = 96


def visibility_mask(query_depths: Tensor, key_depths: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """The additive mask, for (batch, tokens) depths along one path."""
    distance = query_depths[:, None, :, None] - key_depths[:, None, None, :]
    hidden = distance < 0 if window is None else (distance < 0) | (distance >= window)
    return torch.zeros(hidden.shape, dtype=dtype, device=hidden.device).masked_fill_(hidden, HIDDEN)


def attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float, mask: Tensor | None = None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp."""
    if _has_fused_kernel(query):
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=mask, scale=scale
        )
    scores = _scores(query, key, scale, mask, causal)
    output = _by_key_head(scores.softmax(-1).to(value.dtype), key) @ value
    return output.view(query.shape), scores.logsumexp(-1)


def attend_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    scale: float,
    mask: Tensor | None,
    causal: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """One part's share of the gradients of query, key and value, given the merged output and log-sum-exp."""
    if _has_fused_kernel(query):
        return _fused_backward((gradient, query, output, logsumexp), (key, value), scale, mask, causal)
    weights = _by_key_head((_scores(query, key, scale, mask, causal) - logsumexp[..., None]).exp(), key)
    baseline = _by_key_head((gradient.float() * output).sum(-1, keepdim=True), key)
    gradient = _by_key_head(gradient, key)
    by_score = (weights * (gradient @ value.mT - baseline) * scale).to(query.dtype)
    return (
        (by_score @ key).view(query.shape),
        by_score.mT @ _by_key_head(query, key),
        weights.to(key.dtype).mT @ gradient,
    )


def merge_into(output: Tensor, logsumexp: Tensor, part: Tensor, part_logsumexp: Tensor) -> None:
    output.lerp_(part.to(output.dtype), torch.sigmoid(part_logsumexp - logsumexp)[..., None].to(output.dtype))
    logsumexp.copy_(torch.logaddexp(logsumexp, part_logsumexp))


def _has_fused_kernel(query: Tensor) -> bool:
    return query.is_cpu


def _fused_backward(
    of_queries: tuple[Tensor, ...], of_keys: tuple[Tensor, ...], scale: float, mask: Tensor | None, causal: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For a batch of one. The kernel gives a thread one key head at a time, and models have few, so make more tasks."""

    def kernel(of_queries: Iterable[Tensor], of_keys: Iterable[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        gradient, query, output, logsumexp = of_queries
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, query, *of_keys, output, logsumexp, 0.0, causal, attn_mask=mask, scale=scale
        )

    _, key_heads, keys, _ = of_keys[0].shape
    threads = torch.get_num_threads()
    pieces = threads // math.gcd(threads, key_heads)
    if pieces == 1:
        return kernel(of_queries, of_keys)
    if mask is None and not causal and keys % pieces == 0 and keys >= pieces * FEWEST_KEYS_PER_TASK:
        by_query, *by_keys = kernel(
            (each.expand(pieces, *each.shape[1:]) for each in of_queries),
            (each[0].unflatten(1, (pieces, -1)).transpose(0, 1) for each in of_keys),
        )
        by_key, by_value = (each.transpose(0, 1).flatten(1, 2)[None] for each in by_keys)
        return by_query.sum(0, keepdim=True), by_key, by_value
    # A task for each query head.
    group = of_queries[0].shape[1] // key_heads
    by_query, by_key, by_value = kernel(
        (each[0].unflatten(0, (key_heads, group)) for each in of_queries),
        (each.transpose(0, 1).expand(-1, group, -1, -1) for each in of_keys),
    )
    return by_query.flatten(0, 1)[None], by_key.sum(1)[None], by_value.sum(1)[None]


def _by_key_head(by_query_head: Tensor, key: Tensor) -> Tensor:
    return by_query_head.reshape(*key.shape[:2], -1, by_query_head.shape[-1])


def _scores(query: Tensor, key: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    scores = (_by_key_head(query, key).float() @ key.float().mT).view(*query.shape[:3], -1).mul_(scale)
    if causal:
        scores += scores.new_full(scores.shape[-2:], HIDDEN).triu_(1)
    return scores if mask is None else scores.add_(mask)
