"""Preference pairs: made from scored attempts at the same task, and reduced to the turns that they compare."""

import json
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import takewhile

from .openai_format import pair_to_row
from .trajectory import Message, PreferencePair, Trajectory

__all__ = ["compared_sides", "is_held_out", "make_pairs", "message_key", "pair_to_row", "passed"]


def message_key(message: Message) -> Hashable:
    """Equal for messages that say the same, whatever their call ids."""
    calls = tuple((call.name, json.dumps(call.arguments, sort_keys=True, default=str)) for call in message.tool_calls)
    return message.role, message.content, message.reasoning or "", calls


def passed(trajectory: Trajectory) -> bool | None:
    """The verifier's verdict, where the row has one."""
    success = trajectory.metadata.get("success")
    return bool(success) if isinstance(success, bool | int | float) else None


def is_held_out(trajectory: Trajectory) -> bool:
    """Whether it is an episode of an evaluation. A training run keeps those beside the episodes it learnt from."""
    return trajectory.metadata.get("split") == "test" and "stop_reason" in trajectory.metadata


def make_pairs(
    trajectories: Iterable[Trajectory],
    *,
    max_per_task: int | None = None,
    min_margin: float = 0.0,
    seed: int = 0,
    counts: Counter[str] | None = None,
) -> Iterator[PreferencePair]:
    """Match each task's passed attempts with its failed ones, using every distinct attempt at least once.

    Attempts pass by their `success`, or without one by having the task's best reward. A task is a `task_id`, or
    without one the messages before the first assistant turn. `counts` receives what was left out, and why.
    """
    counts = Counter() if counts is None else counts
    tasks: dict[Hashable, dict[Hashable, Trajectory]] = defaultdict(dict)
    for trajectory in trajectories:
        counts["trajectories"] += 1
        if is_held_out(trajectory) or trajectory.reward is None:
            counts["held_out" if is_held_out(trajectory) else "unscored"] += 1
            continue
        opening = takewhile(lambda message: message.role != "assistant", trajectory.messages)
        attempts = tasks[trajectory.task_id or tuple(map(message_key, opening))]
        counts["duplicates"] += (key := tuple(map(message_key, trajectory.messages))) in attempts
        attempts.setdefault(key, trajectory)
    shuffler = random.Random(seed)
    for attempts in tasks.values():
        good, bad = _split(list(attempts.values()), min_margin)
        counts["tasks"] += 1
        if not good or not bad:
            counts["tasks_without_both_outcomes"] += 1
            continue
        shuffler.shuffle(good)
        shuffler.shuffle(bad)
        for place in range(max(len(good), len(bad)))[:max_per_task]:
            counts["pairs"] += 1
            yield PreferencePair(good[place % len(good)], bad[place % len(bad)])


def _split(attempts: list[Trajectory], min_margin: float) -> tuple[list[Trajectory], list[Trajectory]]:
    rewards = [attempt.reward or 0.0 for attempt in attempts]
    verdicts = [passed(attempt) for attempt in attempts]
    if None in verdicts:
        verdicts = [reward == max(rewards) for reward in rewards]
    good = [attempt for attempt, verdict in zip(attempts, verdicts, strict=True) if verdict]
    least = min((attempt.reward or 0.0 for attempt in good), default=0.0)
    failed = (attempt for attempt, verdict in zip(attempts, verdicts, strict=True) if not verdict)
    return good, [attempt for attempt in failed if not min_margin or least - (attempt.reward or 0.0) >= min_margin]


def compared_sides(pair: PreferencePair) -> tuple[Trajectory, Trajectory]:
    """Chosen and rejected, with the history that they share left untrained."""
    both = zip(pair.chosen.messages, pair.rejected.messages, strict=False)
    shared = sum(1 for _ in takewhile(lambda two: message_key(two[0]) == message_key(two[1]), both))

    def after_shared(side: Trajectory) -> Trajectory:
        history = [replace(message, train=False) for message in side.messages[:shared]]
        return replace(side, messages=history + side.messages[shared:])

    return after_shared(pair.chosen), after_shared(pair.rejected)
