"""What a set of episodes says about a model."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

from ..rollout.episode import Episode
from .failures import Failure, classify
from .statistics import Interval, pass_all_k, pass_at_k, success_interval

COSTS = ("turns", "prompt_tokens", "completion_tokens", "seconds")


@dataclass(frozen=True, slots=True)
class Outcome:
    """An episode without its conversation."""

    task_id: str
    success: bool | None
    """None if it was not graded."""
    reward: float
    components: dict[str, float]
    failure: Failure | None
    outage: str | None
    group: str | None
    costs: dict[str, float]

    @classmethod
    def of(cls, episode: "Episode | Mapping[str, Any]") -> Self:
        row = episode.to_row() if isinstance(episode, Episode) else episode
        success = None if row.get("success") is None else bool(row["success"])
        return cls(
            str(row["task_id"]),
            success,
            row.get("reward") or 0.0,
            row.get("rewards") or {},
            Failure(row.get("failure") or classify(row)) if success is False else None,
            row.get("outage"),
            row.get("group"),
            {name: row[name] for name in COSTS if name in row},
        )


@dataclass(frozen=True)
class Summary:
    tasks: int
    total: int
    """Episodes, graded or not."""
    correct: int
    not_graded: int
    """Outages, and attempts at tasks whose answer is not published. No rate counts them, except `bounds`."""
    outages: int
    accuracy: float | None
    """The mean over tasks of each task's share of successes. None if nothing was graded."""
    interval: Interval | None
    """Of 95% confidence."""
    bounds: Interval | None
    """Where there are outages: the accuracy if all of them had failed, and if all had succeeded."""
    pass_at_k: dict[int, float]
    pass_all_k: dict[int, float]
    failures: dict[str, int]
    means: dict[str, float]
    """Of the reward, turns, tokens and seconds of an episode."""
    groups: "dict[str, Summary]"
    """By the benchmark's categories or levels, if it has several."""


def summarize(episodes: Iterable[Episode | Mapping[str, Any] | Outcome]) -> Summary:
    """Takes episodes, or the rows of an episode file."""
    outcomes = [episode if isinstance(episode, Outcome) else Outcome.of(episode) for episode in episodes]
    graded = [outcome for outcome in outcomes if outcome.success is not None]
    completed = [outcome for outcome in outcomes if outcome.outage is None]
    verdicts = list(verdicts_by_task(graded).values())
    rates = [fmean(attempts) for attempts in verdicts]
    means = {"reward": fmean(outcome.reward for outcome in graded)} if graded else {}
    for name in COSTS:
        if costs := [outcome.costs[name] for outcome in completed if name in outcome.costs]:
            means[name] = fmean(costs)
    failures = Counter(outcome.failure.value for outcome in graded if outcome.failure)
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.group or "other"].append(outcome)
    return Summary(
        tasks=len({outcome.task_id for outcome in outcomes}),
        total=len(outcomes),
        correct=sum(map(sum, verdicts)),
        not_graded=len(outcomes) - len(graded),
        outages=len(outcomes) - len(completed),
        accuracy=fmean(rates) if rates else None,
        interval=success_interval(rates, len(graded)) if rates else None,
        bounds=(_rate_if(False, outcomes), _rate_if(True, outcomes)) if len(completed) < len(outcomes) else None,
        pass_at_k=_by_k(pass_at_k, verdicts),
        pass_all_k=_by_k(pass_all_k, verdicts),
        failures=dict(failures.most_common()),
        means=means,
        groups={name: summarize(groups[name]) for name in sorted(groups)} if len(groups) > 1 else {},
    )


def verdicts_by_task(outcomes: Iterable[Outcome], outages_as: bool | None = None) -> dict[str, list[bool]]:
    verdicts = defaultdict(list)
    for outcome in outcomes:
        if (verdict := outcome.success if outcome.outage is None else outages_as) is not None:
            verdicts[outcome.task_id].append(verdict)
    return dict(verdicts)


def _rate_if(outages_succeed: bool, outcomes: Sequence[Outcome]) -> float:
    return fmean(map(fmean, verdicts_by_task(outcomes, outages_succeed).values()))


def _by_k(estimate: Callable[[int, int, int], float], verdicts: Sequence[Sequence[bool]]) -> dict[int, float]:
    """For k = 1, 2, 4... and the most attempts that a task has, each over the tasks that have k."""
    most = max(map(len, verdicts), default=0)
    return {
        k: fmean(estimate(len(attempts), sum(attempts), k) for attempts in verdicts if len(attempts) >= k)
        for k in sorted({min(2**power, most) for power in range(most.bit_length() + 1)} - {0})
    }
