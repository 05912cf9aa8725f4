"""Intervals and tests. The task is the unit throughout, since attempts at one task are not independent."""

from collections.abc import Sequence
from math import comb, sqrt
from statistics import NormalDist, fmean, pvariance

import numpy as np

Z_95 = NormalDist().inv_cdf(0.975)
PERMUTATIONS = 100_000

Interval = tuple[float, float]


def success_interval(task_rates: Sequence[float], episodes: int) -> Interval:
    """Wilson's 95% interval. Repeated attempts count for as much as the spread between tasks allows."""
    rate, spread = fmean(task_rates), pvariance(task_rates)
    if rate in (0, 1):
        size = len(task_rates)
    else:
        size = min(episodes, len(task_rates) * rate * (1 - rate) / spread) if spread else episodes
    centre = rate + Z_95**2 / (2 * size)
    margin = Z_95 * sqrt(rate * (1 - rate) / size + (Z_95 / (2 * size)) ** 2)
    scale = 1 + Z_95**2 / size
    return (0.0 if rate == 0 else (centre - margin) / scale, 1.0 if rate == 1 else (centre + margin) / scale)


def pass_at_k(attempts: int, successes: int, k: int) -> float:
    """The chance that at least one of k attempts succeeds, estimated without bias."""
    return 1 - comb(attempts - successes, k) / comb(attempts, k)


def pass_all_k(attempts: int, successes: int, k: int) -> float:
    """pass^k: the chance that all of k attempts succeed."""
    return comb(successes, k) / comb(attempts, k)


def difference_interval(differences: Sequence[float]) -> Interval:
    """Bonett and Price's 95% interval for a paired difference, which adds one task gained and one lost."""
    padded = [*differences, 1.0, -1.0]
    centre, margin = fmean(padded), Z_95 * sqrt(pvariance(padded) / len(padded))
    return max(-1.0, centre - margin), min(1.0, centre + margin)


def paired_p_value(differences: Sequence[float]) -> float:
    """The two-sided sign-flip test. With one attempt a task, this is McNemar's exact test."""
    changed = [difference for difference in differences if difference]
    sizes, counts = np.unique(np.abs(changed).round(12), return_counts=True)
    if len(sizes) <= 1:
        gains = sum(difference > 0 for difference in changed)
        tail = sum(comb(len(changed), count) for count in range(min(gains, len(changed) - gains) + 1))
        return min(1.0, 2 * tail / 2 ** len(changed))
    random = np.random.default_rng(0)
    totals = np.zeros(PERMUTATIONS)
    for size, count in zip(sizes, counts, strict=True):
        totals += size * (2 * random.binomial(count, 0.5, PERMUTATIONS) - count)
    return (1 + int(np.sum(np.abs(totals) >= abs(sum(changed)) - 1e-9))) / (1 + PERMUTATIONS)
