"""From a group's rewards to its advantages."""

import json
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from random import Random
from statistics import fmean

import numpy as np

from ..rollout.episode import Episode, StopReason
from ..rollout.rewards.answers import final_answer
from .settings import GrpoRecipe

MAX_ERRORS_IN_A_ROW = 5
MAX_SAME_CALLS = 3


@dataclass(frozen=True)
class Group:
    """The episodes of one task that are trained, each with one advantage for all its segments."""

    episodes: list[Episode]
    advantages: list[float]

    @property
    def has_signal(self) -> bool:
        return any(self.advantages)


def make_groups(episodes: list[Episode], recipe: GrpoRecipe, seed: int) -> list[Group]:
    """`episodes` are sorted by task. An outage is no wrong answer, so it is left out of its group."""
    usable = [episode for episode in episodes if episode.score and episode.segments]
    if recipe.filter_episodes:
        usable = [episode for episode in usable if not is_uninformative(episode)]
    groups = []
    for task_id, members in groupby(usable, key=lambda episode: episode.task_id):
        group = list(members)
        rewards = [shaped_reward(episode, recipe) for episode in group]
        if recipe.shuffle_rewards:
            Random(f"{seed} {task_id}").shuffle(rewards)
        groups.append(Group(group, advantages(rewards, scaled=recipe.scale_rewards == "group")))
    return groups


def advantages(rewards: list[float], scaled: bool) -> list[float]:
    # Rounding in the mean must not look like a signal.
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    centred = np.array(rewards) - fmean(rewards)
    return (centred / (centred.std(ddof=1) + 1e-4) if scaled else centred).tolist()


def shaped_reward(episode: Episode, recipe: GrpoRecipe) -> float:
    assert episode.score is not None
    if recipe.overlong_tokens is None:
        return episode.score.reward
    ramp = min(recipe.overlong_ramp, recipe.overlong_tokens)
    return episode.score.reward - min(1.0, max(0.0, 1 + (episode.completion_tokens - recipe.overlong_tokens) / ramp))


def is_uninformative(episode: Episode) -> bool:
    """A success that came through loops or a storm of errors, or a failure by a loop, by giving up or by format."""
    assert episode.score is not None
    calls = [call for message in episode.played for call in message.tool_calls]
    repeats = Counter((call.name, json.dumps(call.arguments, sort_keys=True)) for call in calls)
    if max(repeats.values(), default=0) > MAX_SAME_CALLS:
        return True
    if episode.score.success:
        errors = (message.is_error for message in episode.played if message.role == "tool")
        return any(failed and len(list(run)) > MAX_ERRORS_IN_A_ROW for failed, run in groupby(errors))
    return episode.stop_reason == StopReason.FINISHED and (not calls or final_answer(episode.trajectory) is None)


def episode_metrics(episodes: list[Episode]) -> dict[str, float]:
    scores = [episode.score for episode in episodes if episode.score]
    metrics = {
        "turns": fmean(episode.turns for episode in episodes),
        "tool_errors": fmean(episode.tool_errors for episode in episodes),
        "malformed_calls": fmean(episode.malformed_calls for episode in episodes),
        "rollbacks": fmean(episode.rollback_count for episode in episodes),
        "completion_tokens": fmean(episode.completion_tokens for episode in episodes),
    }
    if scores:
        metrics |= {
            "reward": fmean(score.reward for score in scores),
            "success": fmean(score.success for score in scores),
        }
    for name in sorted({name for score in scores for name in score.components}):
        metrics[f"rewards/{name}"] = fmean(score.components[name] for score in scores if name in score.components)
    stops = Counter(episode.stop_reason for episode in episodes)
    return metrics | {f"stop/{reason.value}": stops[reason] / len(episodes) for reason in StopReason}
