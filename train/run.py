"""Run a recipe: one stage, or a pipeline of them."""

import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import AutoConfig, TrainingArguments, set_seed

from ..data.chat_format import ChatFormat
from ..data.dataset import DatasetSettings
from ..data.errors import UserError
from ..model.checkpointing import enable_activation_checkpointing
from ..model.end_of_turn import check_end_of_turn
from ..model.hardware import choose_device
from ..model.loading import load_for_training
from ..model.tree_model import TreeModel
from .arena import Arena, open_arena
from .cold_start import Dpo, Sft, prepare_dataset
from .collection import collect_dataset
from .grpo import Grpo
from .held_out import HeldOut
from .memory import MemoryPlan, device_bytes, plan_memory
from .progress import Progress
from .recipe import Pipeline
from .run_folder import RunFolder, checkpoint_step
from .schedule import Schedule, best_evaluation, evaluations
from .settings import DpoRecipe, GrpoRecipe, Recipe, StageRecipe
from .stage import Stage
from .trainer import DATA_FINGERPRINT, TreeTrainer, training_arguments


class Interrupted(SystemExit):
    """A signal stopped the run, after a checkpoint was saved."""


def train(recipe: Recipe | Pipeline, *, resume: bool = False) -> dict[str, Any]:
    """Train, and return the run's summary."""
    first = recipe.stages[0] if isinstance(recipe, Pipeline) else recipe
    if not isinstance(first, StageRecipe):
        raise UserError("The recipe needs a `stage` (sft, dpo or grpo), or `stages`.")
    if recipe.output_dir is None:
        raise UserError("The recipe needs an `output_dir`.")
    arguments = training_arguments(first, choose_device(first.device))
    folder = RunFolder(Path(recipe.output_dir), writes=arguments.process_index == 0)
    with folder.claim(recipe, resume):
        PartialState().wait_for_everyone()
        if isinstance(recipe, Pipeline):
            summary = _train_pipeline(recipe, folder, resume)
        else:
            summary = folder.summary or _train_stage(first, arguments, folder)
        PartialState().wait_for_everyone()
    return summary


def _train_pipeline(pipeline: Pipeline, folder: RunFolder, resume: bool) -> dict[str, Any]:
    stages = {Path(stage.output_dir or "").name: train(stage, resume=resume) for stage in pipeline.stages}
    evaluated = {"base": next(iter(stages.values()))["before"]} | {
        name: stage["after"] for name, stage in stages.items()
    }
    scores = {name: row["eval_success"] for name, row in evaluated.items() if row and "eval_success" in row}
    if folder.writes:
        with folder.replacing(folder.path / "adapter") as partial:
            shutil.copytree(folder.path / list(stages)[-1] / "adapter", partial)
    last = pipeline.stages[-1]
    return folder.write_summary({"model": last.model, "dialect": last.dialect, "scores": scores, "stages": stages})


def _train_stage(recipe: StageRecipe, arguments: TrainingArguments, folder: RunFolder) -> dict[str, Any]:
    started = time.perf_counter()
    progress = Progress(shown=folder.writes)
    chat = ChatFormat.load(recipe.model, recipe.dialect)
    with open_arena(recipe, chat, progress) as arena:
        stage = _prepare_stage(recipe, chat, arena, folder)
        model = arena.model
        memory = _plan_memory(stage, model, arguments.device)
        if memory.activation_checkpointing:
            enable_activation_checkpointing(model)
        progress.say(
            f"{recipe.stage.upper()}: {stage.total_steps} steps on {arguments.world_size} x {arguments.device.type}, "
            f"{str(model.get_base_model().dtype).removeprefix('torch.')}. "
            + ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in stage.counts.items() if count)
        )
        trainer = TreeTrainer(model, arguments, stage, folder, memory.max_tree_tokens)
        _run_steps(trainer, folder, progress)
        trainer.save_adapter_as("adapter")
    held_out = evaluations(folder)
    return folder.write_summary(
        {
            **recipe.model_dump(include={"stage", "model", "dialect"}),
            "continued_from": recipe.adapter,
            "steps": stage.total_steps,
            "seconds": round(time.perf_counter() - started, 1),
            "data": stage.counts,
            "before": next((row for row in held_out if row["step"] == 0), None),
            "after": next((row for row in held_out if row["step"] == stage.total_steps), None),
            "best": best_evaluation(held_out),
        }
    )


def _prepare_stage(recipe: StageRecipe, chat: ChatFormat, arena: Arena, folder: RunFolder) -> Stage:
    """Whatever can be checked without the weights is checked before they load."""
    held_out = HeldOut(recipe, arena, folder)

    def load_model() -> None:
        set_seed(recipe.seed)
        reference = isinstance(recipe, DpoRecipe) or (isinstance(recipe, GrpoRecipe) and recipe.beta > 0)
        arena.model = load_for_training(recipe, recipe.lora, reference=reference, share_prefixes=recipe.share_prefixes)
        check_end_of_turn(arena.model, chat)

    if isinstance(recipe, GrpoRecipe):
        stage = Grpo(recipe, arena, held_out, folder)
        load_model()
        return stage
    plays_first = isinstance(recipe, DpoRecipe) and recipe.dataset is None
    if plays_first:
        load_model()
    dataset = recipe.dataset or DatasetSettings.model_validate(str(collect_dataset(recipe, arena, folder)))
    config = AutoConfig.from_pretrained(recipe.model, trust_remote_code=recipe.trust_remote_code).get_text_config()
    data = prepare_dataset(recipe, dataset, chat, getattr(config, "max_position_embeddings", None))
    if not plays_first:
        load_model()
    return Dpo(recipe, data, arena, held_out) if isinstance(recipe, DpoRecipe) else Sft(recipe, data, arena, held_out)


def _plan_memory(stage: Stage, model: TreeModel, device: torch.device) -> MemoryPlan:
    # A trained weight also has a gradient and two moments.
    held = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())
    sharers = 1 if device.type == "cuda" else PartialState().num_processes
    spare = min(gather_object([device_bytes(device) // sharers - held]))
    base, recipe = model.get_base_model(), stage.recipe
    settings = (recipe.max_tree_tokens, recipe.activation_checkpointing)
    return plan_memory(base.config, base.dtype, device.type, spare, stage.longest_segment, *settings)


def _run_steps(trainer: TreeTrainer, folder: RunFolder, progress: Progress) -> None:
    stage = trainer.stage
    checkpoint = next(reversed(folder.checkpoints()), None)
    done = checkpoint_step(checkpoint) if checkpoint else 0
    if checkpoint and json.loads((checkpoint / DATA_FINGERPRINT).read_bytes())["fingerprint"] != stage.fingerprint:
        raise UserError(f"Cannot resume {folder.path}: the data or the tasks have changed since it started.")
    folder.rewind(done if checkpoint else 0)
    with progress.bar(type(stage).__name__.upper(), stage.total_steps, done) as advance:
        schedule = Schedule(trainer, folder, progress, advance)
        trainer.add_callback(schedule)
        try:
            with schedule.saving_on_signals():
                trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        except torch.OutOfMemoryError:
            raise UserError(
                "Out of memory. Lower max_tree_tokens, max_length or engine.cache_tokens, or set "
                "activation_checkpointing or load_in_4bit to true. batch_size does not affect memory."
            ) from None
    if schedule.stopped_by:
        progress.say(f"Saved {folder.checkpoints()[-1] if folder.writes else ''}. Add --resume to go on.")
        raise Interrupted(128 + schedule.stopped_by)
