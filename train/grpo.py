"""GRPO: play each task several times, and move towards the episodes that beat their group."""

import hashlib
import time
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from random import Random

import numpy as np
import torch
from torch import Tensor

from ..data.errors import UserError
from ..data.segment import Segment
from ..model.head import Scoring
from ..rollout.environment import Task
from ..rollout.episode import Episode
from ..rollout.loop import Player
from ..rollout.seeds import derive_seed
from .arena import Arena, Playing
from .groups import Group, episode_metrics, make_groups
from .held_out import HeldOut
from .objectives import Loss, grpo_loss
from .passes import Term
from .run_folder import RunFolder
from .settings import GrpoRecipe
from .stage import MakePasses, Stage

ASSUMED_LONGEST_EPISODE = 8192


class Grpo(Stage):
    recipe: GrpoRecipe  # type: ignore[assignment]

    def __init__(self, recipe: GrpoRecipe, arena: Arena, held_out: HeldOut, folder: RunFolder) -> None:
        self.recipe = recipe  # type: ignore[assignment]
        self._arena, self._held_out, self._folder = arena, held_out, folder
        self._tasks = arena.environment.tasks("train")
        ids = Counter(task.id for task in self._tasks)
        if not ids:
            raise UserError("The environment has no training tasks.")
        if len(ids) < len(self._tasks):
            raise UserError(f"Two training tasks have the id '{ids.most_common(1)[0][0]}'.")
        self.size, self.counts = len(ids), {"tasks": len(ids)}
        described = ascii([(task.id, task.prompt) for task in self._tasks])
        self.fingerprint = hashlib.sha256(described.encode()).hexdigest()
        self.longest_segment = recipe.max_length or ASSUMED_LONGEST_EPISODE
        self.steps_per_batch = recipe.num_iterations
        self._terms: list[Term] = []
        self._ahead: Playing | None = None
        self._steps_without_signal = 0

    @cached_property
    def _player(self) -> Player:
        return self._arena.player(self._arena.policy(self.recipe.temperature))

    def evaluate(self, step: int, make_passes: MakePasses) -> dict[str, float]:
        return self._held_out.evaluate(step)

    def train_step(self, step: int, make_passes: MakePasses) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if step % self.steps_per_batch == 0:
            started = time.perf_counter()
            groups, metrics = self._roll_out(step)
            self._terms = make_terms(groups, self.recipe)
            metrics["time/rollout"] = time.perf_counter() - started
        passes = make_passes(self._terms, Scoring(self.recipe.temperature, entropy=True))
        if self.recipe.beta:
            passes.score_reference()
        metrics |= passes.backward()
        if (drift := metrics.get("sampler_kl", 0)) > self.recipe.max_sampler_kl:
            raise UserError(
                f"Stopped at step {step + 1}: the sampler has drifted from the trainer (KL {drift:.3g} a token, above "
                "max_sampler_kl). Check that the server runs this model and returns processed log-probs, and that the "
                "adapter has no dropout. With `overlap`, a lower learning_rate helps too."
            )
        return metrics

    def _roll_out(self, step: int) -> tuple[list[Group], dict[str, float]]:
        recipe, arena = self.recipe, self._arena
        arena.publish(step)
        episodes = arena.collect(self._ahead or self._start(step))
        groups = make_groups(episodes, recipe, self._seed(step))
        wanted = len(self.batch(step))
        for refill in range(1, recipe.max_refills + 1):
            missing = wanted - sum(group.has_signal for group in groups)
            if not (tasks := self._fresh_tasks(missing, episodes, self._seed(step, refill))):
                break
            more = arena.collect(arena.start(self._player, tasks, recipe.num_generations, self._seed(step, refill)))
            groups += make_groups(more, recipe, self._seed(step))
            episodes += more
        if recipe.max_refills:
            # Replaced groups do not count in the loss's denominator either.
            groups = [group for group in groups if group.has_signal] or groups
        following = step + self.steps_per_batch
        overlaps = recipe.overlap and recipe.engine.name != "local" and following < self.total_steps
        self._ahead = self._start(following) if overlaps else None

        self._save(step, episodes, groups)
        arena.check_outages(episodes)
        with_signal = sum(group.has_signal for group in groups)
        self._check_signal(with_signal, episodes)
        versions = [segment.policy_version or 0 for episode in episodes for segment in episode.segments]
        return groups, episode_metrics(episodes) | {
            "groups_with_signal": with_signal / wanted,
            "staleness": step - min(versions, default=step),
        }

    def _start(self, step: int) -> Playing:
        tasks = [self._tasks[index] for index in self.batch(step)]
        return self._arena.start(self._player, tasks, self.recipe.num_generations, self._seed(step))

    def _seed(self, step: int, refill: int = 0) -> int:
        return derive_seed(self.recipe.seed, step, refill)

    def _fresh_tasks(self, count: int, played: list[Episode], seed: int) -> list[Task]:
        used = {episode.task_id for episode in played}
        drawn = Random(seed).sample(range(self.size), min(self.size, count + len(used)))
        return [self._tasks[index] for index in drawn if self._tasks[index].id not in used][:count]

    def _save(self, step: int, episodes: list[Episode], groups: list[Group]) -> None:
        advantages = {id(e): a for group in groups for e, a in zip(group.episodes, group.advantages, strict=True)}
        rows = [episode.to_row() | {"advantage": advantages.get(id(episode))} for episode in episodes]
        self._folder.write_episodes("train", step + 1, rows)

    def _check_signal(self, groups_with_signal: int, episodes: list[Episode]) -> None:
        self._steps_without_signal = 0 if groups_with_signal else self._steps_without_signal + self.steps_per_batch
        if self._steps_without_signal >= self.recipe.max_steps_without_signal:
            raise UserError(
                f"Stopped: for {self._steps_without_signal} steps every episode of a task has had the same reward "
                f"(mean {episode_metrics(episodes).get('reward', 0):.3g}), so there is nothing to learn from. If it is "
                "low, run a cold start or check the verifier; if high, use harder tasks."
            )


def make_terms(groups: Sequence[Group], recipe: GrpoRecipe) -> list[Term]:
    step_episodes = sum(len(group.episodes) for group in groups)
    step_tokens = sum(_sampled_tokens(episode) for group in groups for episode in group.episodes)
    # A group without advantages has no gradient but the KL's. One is kept regardless, to check the sampler with.
    needed = groups if recipe.beta else [group for group in groups if group.has_signal] or groups[:1]
    terms = []
    for group in needed:
        for episode, advantage in zip(group.episodes, group.advantages, strict=True):
            normaliser = {
                "grpo": step_episodes * _sampled_tokens(episode),
                "gspo": step_episodes * _sampled_tokens(episode),
                "dr_grpo": step_episodes * recipe.max_completion_length,
            }.get(recipe.loss_type, step_tokens)
            loss = partial(_term_loss, advantage, normaliser, recipe)
            coupled = recipe.loss_type == "gspo"
            terms += [Term(episode.segments, loss)] if coupled else [Term([part], loss) for part in episode.segments]
    return terms


def _term_loss(advantage: float, normaliser: float, recipe: GrpoRecipe, term: Term, logprobs: Tensor) -> Loss:
    if term.old_logprobs is None:
        # In a batch's first step, the old policy is this one.
        term.old_logprobs = logprobs.detach().clone()
    columns = np.concatenate([_sampled_columns(segment, advantage) for segment in term.segments], axis=1)
    sampler_logprobs, advantages = torch.as_tensor(columns, dtype=torch.float32, device=logprobs.device)
    return grpo_loss(
        logprobs, term.old_logprobs, sampler_logprobs, term.reference_logprobs, advantages, normaliser, recipe
    )


def _sampled_columns(segment: Segment, advantage: float) -> np.ndarray:
    assert segment.sampler_logprobs is not None
    sampled = segment.sampler_logprobs[segment.trained_positions]
    # A turn that was withdrawn earns nothing from what the episode did afterwards.
    return np.stack([sampled, np.full_like(sampled, min(advantage, 0) if segment.rolled_back else advantage)])


def _sampled_tokens(episode: Episode) -> int:
    return sum(len(segment.trained_positions) for segment in episode.segments)
