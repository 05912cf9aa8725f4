"""Check all that a run needs, and estimate its memory, without loading weights or writing to its folder."""

import os
from pathlib import Path
from typing import Any

from ..model.hardware import choose_device
from ..model.loading import outline_for_training
from .arena import open_arena
from .footprint import footprint, plan_for
from .grpo import ASSUMED_LONGEST_EPISODE
from .held_out import HeldOut
from .launcher import Launcher, find_launcher
from .memory import activation_bytes_per_token, device_bytes, trunk_bytes_per_token
from .preparation import model_config, prepare_stage
from .progress import Progress
from .recipe import Pipeline, stages_of
from .reporting import check_reporters
from .run_folder import RunFolder
from .settings import Recipe, StageRecipe


def dry_run(recipe: Recipe | Pipeline, *, resume: bool = False) -> None:
    progress = Progress(shown=os.environ.get("RANK", "0") == "0")
    stages = stages_of(recipe)
    RunFolder(Path(recipe.output_dir or ""), writes=False).check_free(recipe, resume)
    # A later stage's adapter does not exist yet, and will have the first one's shape.
    shape = {"adapter": stages[0].adapter, "lora": stages[0].lora}
    for stage in stages:
        _check_stage(stage.model_copy(update=shape), progress)
    progress.say("Ready. No weights were loaded, and nothing was written to the run folder.")


def _check_stage(recipe: StageRecipe, progress: Progress) -> None:
    check_reporters(recipe)
    launcher = find_launcher(recipe)
    model = outline_for_training(model_config(recipe), recipe, recipe.lora, reference=recipe.needs_reference)
    folder = RunFolder(Path(recipe.output_dir or ""), writes=False)
    with open_arena(recipe, progress) as arena:
        held_out = HeldOut(recipe, arena, folder)
        stage = prepare_stage(recipe, arena, held_out, folder, launcher)
    steps = f"{stage.total_steps} steps. {stage.described_counts}" if stage else "data comes from the environment."
    progress.say(f"{recipe.stage.upper()}: {steps}")
    for name, count in held_out.counts.items():
        progress.say(f"  Held out: {count} tasks for {name}")
    longest = stage.longest_segment if stage else recipe.max_length or ASSUMED_LONGEST_EPISODE
    for line in _estimate(model, recipe, launcher, longest):
        progress.say(f"  {line}")


def _estimate(model: Any, recipe: StageRecipe, launcher: Launcher, longest: int) -> list[str]:
    device, base, held = choose_device(recipe.device), model.get_base_model(), footprint(model, recipe, launcher)
    total = device_bytes(device) // (1 if device.type == "cuda" else launcher.ranks)
    plan = plan_for(model, recipe, launcher, device.type, total - sum(held), longest)
    recomputing, tokens = plan.activation_checkpointing, max(longest, recipe.max_tree_tokens or 0)
    parts = {
        f"weights ({'4-bit' if recipe.load_in_4bit else str(base.dtype).removeprefix('torch.')})": held.weights,
        "gradients and optimiser": held.training_state,
        f"activations of {tokens} tokens{', with checkpointing' * recomputing}": (
            tokens * activation_bytes_per_token(base.config, base.dtype, recomputing)
        ),
    }
    if trunk := plan.max_trunk_tokens:
        parts[f"keys and values of a shared prefix of {trunk} tokens"] = trunk * trunk_bytes_per_token(
            base.config, base.dtype
        )
    needed = sum(parts.values())
    verdict = "" if needed <= total else " It will not fit here."
    return [
        f"Estimated memory for each rank ({launcher.optimiser_layout}):",
        *(f"{size / 2**30:8.1f} GiB  {name}" for name, size in parts.items()),
        f"{needed / 2**30:8.1f} GiB  in all, of this {device.type}'s {total / 2**30:.1f} GiB.{verdict}",
    ]
