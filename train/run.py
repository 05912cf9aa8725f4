"""Run a recipe: one stage, or a pipeline of them."""

import hashlib
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object, release_memory
from transformers import TrainingArguments, set_seed

from ..data.errors import UserError
from ..model.checkpointing import enable_activation_checkpointing
from ..model.end_of_turn import check_end_of_turn
from ..model.hardware import choose_device
from ..model.loading import load_for_training
from ..model.settings import find_adapter
from .arena import Arena, open_arena
from .collection import collect_dataset
from .footprint import footprint, plan_for
from .held_out import HeldOut
from .launcher import Launcher, find_launcher
from .memory import MemoryPlan, device_bytes
from .preparation import prepare_stage, stage_on_collected
from .progress import Progress
from .ranks import Interrupted, together
from .recipe import Pipeline, stages_of
from .reporting import check_reporters, reporting
from .run_folder import RunFolder, checkpoint_step
from .schedule import Schedule, best_evaluation, evaluations
from .settings import GrpoRecipe, Recipe, StageRecipe
from .stage import Stage
from .trainer import TreeTrainer, training_arguments

# Only CUDA has an exception class for it.
OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc", re.IGNORECASE)


def train(recipe: Recipe | Pipeline, *, resume: bool = False) -> dict[str, Any]:
    """Train, and return the run's summary."""
    stages = stages_of(recipe)
    for stage in stages:
        check_reporters(stage)
    launcher, *_ = [find_launcher(stage) for stage in stages]
    arguments = training_arguments(stages[0], choose_device(stages[0].device))
    folder = RunFolder(Path(recipe.output_dir or ""), writes=arguments.process_index == 0)
    progress = Progress(shown=folder.writes)
    with ExitStack() as held:
        with together():
            held.enter_context(folder.claim(recipe, resume))
        with together():
            folder.check_visible()
            summary = folder.finished(recipe)
        if summary:
            progress.say(f"{folder.path} is finished, so there is nothing to do.")
            return summary
        if isinstance(recipe, Pipeline):
            summary = _train_pipeline(recipe, folder, resume)
        else:
            with together():
                held.enter_context(reporting(stages[0], folder))
            with _explaining_out_of_memory():
                summary = _train_stage(stages[0], arguments, launcher, folder, progress)
            # The model is held by reference cycles, and the next stage needs its room.
            release_memory()
        with together():
            summary = folder.write_summary(summary)
    progress.say(f"The adapter is in {folder.path / 'adapter'}")
    return summary


def _train_pipeline(pipeline: Pipeline, folder: RunFolder, resume: bool) -> dict[str, Any]:
    stages = {name: train(stage, resume=resume) for name, stage in zip(pipeline.names, pipeline.stages, strict=True)}
    evaluated = {"base": stages[pipeline.names[0]]["before"]} | {name: stage["after"] for name, stage in stages.items()}
    scores = {name: row["eval_success"] for name, row in evaluated.items() if row and "eval_success" in row}
    with together():
        if folder.writes:
            with folder.replacing(folder.path / "adapter") as partial:
                shutil.copytree(folder.path / pipeline.names[-1] / "adapter", partial)
    last = pipeline.stages[-1]
    return {"model": last.model, "dialect": last.dialect, "scores": scores, "stages": stages}


def _train_stage(
    recipe: StageRecipe, arguments: TrainingArguments, launcher: Launcher, folder: RunFolder, progress: Progress
) -> dict[str, Any]:
    started = time.perf_counter()
    with open_arena(recipe, progress) as arena:
        with together():
            adapter_digest = _adapter_digest(recipe)
            held_out = HeldOut(recipe, arena, folder)
            stage = prepare_stage(recipe, arena, held_out, folder, launcher)
        set_seed(recipe.seed)
        arena.model = model = load_for_training(
            recipe, recipe.lora, reference=recipe.needs_reference, share_prefixes=recipe.share_prefixes
        )
        check_end_of_turn(model, arena.chat)
        if stage is None:
            assert not isinstance(recipe, GrpoRecipe)
            stage = stage_on_collected(recipe, str(collect_dataset(recipe, arena, folder)), arena, held_out)
        memory = _plan_memory(stage, arena, arguments, launcher)
        if memory.activation_checkpointing:
            enable_activation_checkpointing(model)
        progress.say(
            f"{recipe.stage.upper()}: {stage.total_steps} steps on {arguments.world_size} x {arguments.device.type}, "
            f"{str(model.get_base_model().dtype).removeprefix('torch.')}. {stage.described_counts}"
        )
        origin = {"data": stage.fingerprint, "adapter": adapter_digest, "layout": launcher.optimiser_layout}
        trainer = TreeTrainer(model, arguments, stage, folder, memory, origin)
        try:
            _run_steps(trainer, folder, arena)
        finally:
            trainer.release()
    held_out_rows = evaluations(folder)
    return {
        **recipe.model_dump(include={"stage", "model", "dialect"}),
        "continued_from": recipe.adapter,
        "steps": stage.total_steps,
        "seconds": round(time.perf_counter() - started, 1),
        "data": stage.counts,
        "before": next((row for row in held_out_rows if row["step"] == 0), None),
        "after": next((row for row in held_out_rows if row["step"] == stage.total_steps), None),
        "best": best_evaluation(held_out_rows),
    }


def _adapter_digest(recipe: StageRecipe) -> str | None:
    """Of the reference, which a resumed run reads again from where the first one did."""
    if not (recipe.adapter and recipe.needs_reference):
        return None
    digest = hashlib.sha256()
    for file in sorted(Path(find_adapter(recipe.adapter)).glob("adapter_model*")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _plan_memory(stage: Stage, arena: Arena, arguments: TrainingArguments, launcher: Launcher) -> MemoryPlan:
    device = arguments.device
    sharers = 1 if device.type == "cuda" else PartialState().num_processes
    spare = device_bytes(device) // sharers - sum(footprint(arena.model, stage.recipe, launcher))
    least = min(gather_object([spare]))
    return plan_for(arena.model, stage.recipe, launcher, device.type, least, stage.longest_segment)


def _run_steps(trainer: TreeTrainer, folder: RunFolder, arena: Arena) -> None:
    stage = trainer.stage
    with together():
        checkpoint = folder.rewind(trainer.origin)
    done = checkpoint_step(checkpoint) if checkpoint else 0
    if checkpoint:
        arena.progress.say(f"Resuming from {checkpoint}")
    with arena.signals.deferred(), arena.progress.bar(type(stage).__name__.upper(), stage.total_steps, done) as advance:
        trainer.add_callback(Schedule(trainer, folder, arena, advance))
        try:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
            trainer.save_adapter_as("adapter")
            arena.signals.check()
        except Interrupted:
            trainer.save_checkpoint()
            arena.progress.say(f"Stopped after step {trainer.state.global_step}. Add --resume to go on.")
            raise


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not OUT_OF_MEMORY.search(str(error)):
            raise
        raise UserError(
            "Out of memory. Lower max_tree_tokens or engine.cache_tokens, or set activation_checkpointing to true, and "
            "add --resume. Failing that, start a new run with a lower max_length or with load_in_4bit. "
            "batch_size does not affect memory, and --dry-run gives an estimate."
        ) from None
