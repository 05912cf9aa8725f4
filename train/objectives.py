"""The three losses, as pure functions of per-token log-probs. Each returns its share of the step's loss."""

from typing import NamedTuple

import torch
from torch import Tensor

from .settings import GrpoRecipe


class Loss(NamedTuple):
    value: Tensor
    metrics: dict[str, Tensor]
    """Each is logged as the mean of its entries over the whole step."""


def sft_loss(logprobs: Tensor, weights: Tensor, step_weight: float) -> Loss:
    return Loss(-(weights * logprobs).sum() / step_weight, {})


def dpo_loss(
    logprobs: Tensor,
    reference_logprobs: Tensor,
    chosen_tokens: int,
    *,
    beta: float,
    step_pairs: int,
    sft_weight_per_token: float,
) -> Loss:
    """The log-probs are the chosen side's, then the rejected side's."""
    log_ratios = logprobs - reference_logprobs
    chosen_reward, rejected_reward = beta * log_ratios[:chosen_tokens].sum(), beta * log_ratios[chosen_tokens:].sum()
    margin = chosen_reward - rejected_reward
    value = -torch.nn.functional.logsigmoid(margin) / step_pairs - sft_weight_per_token * logprobs[:chosen_tokens].sum()
    metrics = {"chosen": chosen_reward, "rejected": rejected_reward, "margins": margin, "accuracies": margin > 0}
    return Loss(value, {f"rewards/{name}": metric for name, metric in metrics.items()})


def grpo_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantages: Tensor,
    normaliser: float,
    recipe: GrpoRecipe,
) -> Loss:
    log_ratio = logprobs - old_logprobs
    ratio = (log_ratio.mean().expand_as(log_ratio) if recipe.loss_type == "gspo" else log_ratio).exp()
    if recipe.loss_type == "cispo":
        clipped = ratio > recipe.upper_clip
        losses = -ratio.detach().clamp(max=recipe.upper_clip) * advantages * logprobs
    else:
        bounded = ratio.clamp(1 - recipe.epsilon, recipe.upper_clip)
        clipped = bounded * advantages < ratio * advantages
        losses = -torch.where(clipped, bounded, ratio) * advantages
    drift = old_logprobs - sampler_logprobs
    losses = losses * drift.exp().clamp(max=recipe.importance_cap)
    metrics = {"clip_ratio": clipped, "sampler_kl": _kl_estimate(drift), "sampler_logprob_gap": drift.abs()}
    if reference_logprobs is not None:
        metrics["kl"] = _kl_estimate(reference_logprobs - logprobs)
        # Weighted by the ratio, the estimate's gradient is that of the KL itself.
        losses = losses + recipe.beta * metrics["kl"] * log_ratio.exp()
    return Loss(losses.sum() / normaliser, metrics)


def _kl_estimate(log_ratio: Tensor) -> Tensor:
    """Unbiased for KL(p, q) on tokens drawn from p, where the ratio is q over p, and never negative."""
    return log_ratio.expm1() - log_ratio
