"""Cold-start data from an environment: scripted demonstrations for SFT, and the policy's own pairs for DPO."""

from dataclasses import replace
from pathlib import Path
from random import Random

from accelerate.utils import gather_object

from ..data.errors import UserError
from ..data.pairs import make_pairs, pair_to_row
from ..rollout.episode import StopReason
from ..rollout.policy import ScriptedPolicy
from ..rollout.seeds import derive_seed
from .arena import Arena
from .ranks import together
from .run_folder import RunFolder
from .settings import ColdStartRecipe, DpoRecipe


def collect_dataset(recipe: ColdStartRecipe, arena: Arena, folder: RunFolder) -> Path:
    """Write `dataset.jsonl` in the run folder, unless a run that is now resumed has done so."""
    file = folder.path / "dataset.jsonl"
    if gather_object([file.exists()])[0]:
        return file
    pairing = isinstance(recipe, DpoRecipe)
    seed = derive_seed(recipe.seed, "pairs" if pairing else "demonstrations")
    tasks = arena.environment.tasks("train")
    tasks = [tasks[index] for index in Random(seed).sample(range(len(tasks)), min(len(tasks), recipe.num_tasks))]
    if pairing:
        arena.publish(0)
    player = arena.player(arena.policy(recipe.temperature) if pairing else ScriptedPolicy(arena.environment))
    episodes = arena.play(player, tasks, recipe.num_generations, seed, "Collecting episodes")
    folder.write_episodes("collected", 0, [episode.to_row() for episode in episodes])
    arena.check_outages(episodes)
    passed = [episode for episode in episodes if episode.score and episode.score.success]
    if pairing:
        # A cut-off turn would be rendered with an end of turn that the model never wrote.
        scored = [
            replace(
                episode.trajectory, task_id=episode.task_id, reward=score.reward, metadata={"success": score.success}
            )
            for episode in episodes
            if (score := episode.score) and episode.stop_reason != StopReason.TRUNCATED
        ]
        rows = [pair_to_row(pair) for pair in make_pairs(scored, seed=recipe.seed)]
    else:
        rows = [episode.to_row() for episode in passed]
    if not rows:
        lack = "No task had both a right and a wrong episode" if pairing else "No scripted solution passed"
        raise UserError(f"{lack} ({len(passed)} of {len(episodes)} passed), so there is nothing to train on.")
    with together():
        folder.write_rows(file, rows)
    return file
