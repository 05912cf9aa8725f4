"""Log-probs of chosen tokens, without ever holding all the logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

LOGITS_PER_CHUNK = {"cuda": 2**28}
DEFAULT_LOGITS_PER_CHUNK = 2**24


class TokenScores(NamedTuple):
    logprobs: Tensor
    entropies: Tensor
    """Without gradients, and zero unless asked for."""


class Scoring(NamedTuple):
    temperature: float = 1.0
    entropy: bool = False


class FrozenHead(nn.Linear):
    """An LM head that is not trained. Scoring is a call of the module, so that ZeRO-3 gathers its weight."""

    def forward(self, input: Tensor, targets: Tensor | None = None, scoring: Scoring | None = None) -> Any:
        if targets is None:
            return super().forward(input)
        slopes_needed = torch.is_grad_enabled() and input.requires_grad
        return _FrozenHeadScores.apply(input, self.weight, self.bias, targets, scoring, slopes_needed)


def score_hidden(head: nn.Module, hidden: Tensor, targets: Tensor, scoring: Scoring, vocabulary: int) -> TokenScores:
    if isinstance(head, FrozenHead):
        return TokenScores(*head(hidden, targets, scoring))

    def score(rows: slice) -> TokenScores:
        return score_logits(head(hidden[rows]), targets[rows], scoring)

    chunks: list[Any] = [checkpoint(score, rows, use_reentrant=False) for rows in _chunks(hidden, vocabulary)]
    return TokenScores(*(torch.cat(column) for column in zip(*chunks, strict=True)))


def score_logits(logits: Tensor, targets: Tensor, scoring: Scoring) -> TokenScores:
    return _pick(_log_softmax(logits, scoring), targets, scoring)


def _log_softmax(logits: Tensor, scoring: Scoring) -> Tensor:
    scaled = logits if scoring.temperature == 1 else logits.float() / scoring.temperature
    return scaled.log_softmax(-1, dtype=torch.float32)


def _pick(logprobs: Tensor, targets: Tensor, scoring: Scoring) -> TokenScores:
    chosen = logprobs.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        entropies = -logprobs.exp().mul_(logprobs).sum(-1) if scoring.entropy else torch.zeros_like(chosen)
    return TokenScores(chosen, entropies)


def _chunks(hidden: Tensor, vocabulary: int) -> list[slice]:
    rows = max(1, LOGITS_PER_CHUNK.get(hidden.device.type, DEFAULT_LOGITS_PER_CHUNK) // vocabulary)
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


class _FrozenHeadScores(torch.autograd.Function):
    """A log-prob's slope in its hidden state is one vector, found while the logits are at hand.

    That takes two products with the head where recomputing the logits in the backward pass takes three.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scoring: Scoring,
        slopes_needed: bool,
    ) -> tuple[Tensor, Tensor]:
        chosen, entropies = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        slopes = torch.empty_like(hidden) if slopes_needed else None
        for rows in _chunks(hidden, len(weight)):
            logprobs = _log_softmax(nn.functional.linear(hidden[rows], weight, bias), scoring)
            chosen[rows], entropies[rows] = _pick(logprobs, targets[rows], scoring)
            if slopes is not None:
                # The floor keeps denormal numbers, which a CPU multiplies very slowly, out of the product.
                excess = logprobs.clamp_(min=-60).exp_().scatter_(1, targets[rows, None], chosen[rows, None].expm1())
                torch.mm(excess.to(weight.dtype), weight, out=slopes[rows])
        ctx.save_for_backward(slopes)
        ctx.temperature = scoring.temperature
        ctx.mark_non_differentiable(entropies)
        return chosen, entropies

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        return (slopes * (gradients[0] / -ctx.temperature)[:, None]).to(slopes.dtype), None, None, None, None, None
