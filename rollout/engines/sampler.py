"""From logits to tokens. Each request brings its own random number, so its batch does not change its draw."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Sampling


class Draw(NamedTuple):
    row: int
    sampling: Sampling
    context: list[int]
    uniform: float


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[tuple[int, float]]:
    """A (token, log-prob) for each draw."""
    alike: dict[tuple[float, float], list[int]] = defaultdict(list)
    for index, draw in enumerate(draws):
        alike[draw.sampling.temperature, draw.sampling.top_p].append(index)
    drawn: dict[int, tuple[int, float]] = {}
    for (temperature, top_p), indices in alike.items():
        group = [draws[index] for index in indices]
        scores = logits.index_select(0, torch.tensor([draw.row for draw in group], device=logits.device)).float()
        for row, draw in zip(scores, group, strict=True):
            _penalise_repeats(row, draw)
        if temperature == 0:
            logprobs = scores.log_softmax(-1)
            tokens = logprobs.max(-1, keepdim=True).indices
        else:
            logprobs = _nucleus(scores.div_(temperature).log_softmax(-1), top_p)
            cumulative = logprobs.exp().cumsum_(-1)
            # In (0, 1], so that the first entry to reach it is a token that has some probability.
            levels = cumulative.new_tensor([[1 - draw.uniform] for draw in group])
            tokens = torch.searchsorted(cumulative, levels * cumulative[:, -1:]).clamp_(max=logits.shape[1] - 1)
        chosen = logprobs.gather(1, tokens)[:, 0]
        if chosen.isnan().any():
            raise FloatingPointError("The model's logits are NaN. Its weights have diverged or are damaged.")
        drawn.update(zip(indices, zip(tokens[:, 0].tolist(), chosen.tolist(), strict=True), strict=True))
    return [drawn[index] for index in range(len(draws))]


def _penalise_repeats(scores: Tensor, draw: Draw) -> None:
    penalty = draw.sampling.repetition_penalty
    if penalty != 1:
        seen = torch.tensor(list(set(draw.context)), device=scores.device)
        scores[seen] = torch.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)


def _nucleus(logprobs: Tensor, top_p: float) -> Tensor:
    if top_p == 1:
        return logprobs
    ordered, order = logprobs.sort(-1, descending=True)
    probabilities = ordered.exp()
    beyond = probabilities.cumsum(-1) - probabilities >= top_p
    return logprobs.masked_fill(beyond.scatter(1, order, beyond), -torch.inf).log_softmax(-1)
