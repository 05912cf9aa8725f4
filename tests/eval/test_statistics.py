from itertools import combinations, product
from statistics import fmean

import numpy as np
import pytest

from tooltune.eval.statistics import difference_interval, paired_p_value, pass_all_k, pass_at_k, success_interval


@pytest.mark.parametrize(
    ("successes", "tasks", "published"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_one_attempt_a_task_gives_the_wilson_intervals_of_newcombe_1998(successes, tasks, published):
    rates = [1.0] * successes + [0.0] * (tasks - successes)
    assert success_interval(rates, tasks) == pytest.approx(published, abs=1e-4)


def test_repeating_the_same_verdicts_does_not_narrow_the_interval():
    rates = [1.0] * 10 + [0.0] * 10
    assert success_interval(rates, 8 * 20) == pytest.approx(success_interval(rates, 20))


def test_intervals_cover_the_truth_when_attempts_at_a_task_are_alike():
    random, covered, covered_difference = np.random.default_rng(0), [], []
    for _ in range(400):
        ease = random.beta(0.6, 0.9, 50)
        before, after = random.binomial(8, ease) / 8, random.binomial(8, ease * 0.75) / 8
        low, high = success_interval(before.tolist(), 8 * 50)
        covered.append(low <= 0.4 <= high)
        low, high = difference_interval((after - before).tolist())
        covered_difference.append(low <= -0.1 <= high)
    assert 0.92 <= fmean(covered) <= 0.98
    assert fmean(covered_difference) >= 0.92


@pytest.mark.parametrize(("successes", "k"), list(product(range(6), (1, 2, 5))))
def test_pass_rates_equal_a_count_over_every_choice_of_k_attempts(successes, k):
    choices = list(combinations([True] * successes + [False] * (5 - successes), k))
    assert pass_at_k(5, successes, k) == pytest.approx(fmean(map(any, choices)))
    assert pass_all_k(5, successes, k) == pytest.approx(fmean(map(all, choices)))


@pytest.mark.parametrize(
    "differences", [[1] * 9 + [-1] + [0] * 2, [0, 0], [1, -1], [0.25, 0.5, 1, 0.75, -0.25, 0.5, 0, 1 / 3, -0.5]]
)
def test_p_value_equals_a_count_over_every_flip_of_the_signs(differences):
    totals = np.array(list(product((1, -1), repeat=len(differences)))) @ differences
    assert paired_p_value(differences) == pytest.approx(np.mean(abs(totals) >= abs(sum(differences)) - 1e-9), abs=0.004)
