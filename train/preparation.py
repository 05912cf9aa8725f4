"""Everything about a stage that can be read and checked before the weights load."""

from typing import Any

from transformers import AutoConfig

from ..data.dataset import DatasetSettings, PreparedData, prepare
from ..data.errors import UserError
from .arena import Arena
from .cold_start import Dpo, Sft
from .grpo import Grpo
from .held_out import HeldOut
from .launcher import Launcher
from .run_folder import RunFolder
from .settings import DpoRecipe, GrpoRecipe, SftRecipe, StageRecipe
from .stage import Stage


def prepare_stage(
    recipe: StageRecipe, arena: Arena, held_out: HeldOut, folder: RunFolder, launcher: Launcher
) -> Stage | None:
    """None if its data has yet to be collected from the environment."""
    if isinstance(recipe, GrpoRecipe):
        arena.connect()
        return Grpo(recipe, arena, held_out, folder)
    if recipe.dataset is None:
        if not arena.environment.tasks("train"):
            raise UserError("The environment has no training tasks.")
        if isinstance(recipe, DpoRecipe):
            arena.connect()
        return None
    data = _prepare_data(recipe, recipe.dataset, arena)
    if isinstance(recipe, SftRecipe) and data.validation and recipe.eval_tasks:
        if launcher.can_sample(recipe):
            held_out.add_next_calls(data.validation_trajectories())
        else:
            arena.progress.say("Next-call accuracy is not measured. Under ZeRO-3 it needs the vllm engine.")
    return _cold_start(recipe, data, held_out)


def stage_on_collected(recipe: SftRecipe | DpoRecipe, file: str, arena: Arena, held_out: HeldOut) -> Stage:
    return _cold_start(recipe, _prepare_data(recipe, DatasetSettings.model_validate(file), arena), held_out)


def model_config(recipe: StageRecipe) -> Any:
    try:
        return AutoConfig.from_pretrained(recipe.model, trust_remote_code=recipe.trust_remote_code)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot load the model '{recipe.model}': {error}") from None


def _cold_start(recipe: SftRecipe | DpoRecipe, data: PreparedData, held_out: HeldOut) -> Stage:
    return Dpo(recipe, data, held_out) if isinstance(recipe, DpoRecipe) else Sft(recipe, data, held_out)


def _prepare_data(recipe: SftRecipe | DpoRecipe, dataset: DatasetSettings, arena: Arena) -> PreparedData:
    context, config = recipe.agent.context, model_config(recipe).get_text_config()
    rewrites = context != type(context)()
    return prepare(
        dataset,
        arena.chat,
        pairs=isinstance(recipe, DpoRecipe),
        max_length=recipe.max_length or getattr(config, "max_position_embeddings", None),
        tools=recipe.tools,
        seed=recipe.seed,
        transform=recipe.agent.training_views if rewrites else None,
        transform_key=context.model_dump_json() if rewrites else "",
    )
