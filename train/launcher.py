"""What `accelerate launch` has asked for, and whether a recipe can run that way."""

import os
from dataclasses import dataclass
from typing import Any

from accelerate.utils import DeepSpeedPlugin, parse_flag_from_env

from ..data.errors import UserError
from ..model.loading import trains_embeddings
from .settings import DpoRecipe, GrpoRecipe, TrainRecipe

_ONE_STEP_A_BATCH = "batch_size is the whole optimiser step, and it is split to fit memory"
_FLOAT32_ADAPTERS = "it would round the adapter, which stays in float32. `dtype` sets the base model's precision"
_UNSUPPORTED = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}


@dataclass(frozen=True)
class Launcher:
    ranks: int
    zero_stage: int
    """Zero without DeepSpeed."""

    @property
    def optimiser_layout(self) -> str:
        """A checkpoint resumes only under the same layout."""
        return f"ZeRO-{self.zero_stage} on {self.ranks} ranks" if self.zero_stage else "one process or DDP"

    def can_sample(self, recipe: TrainRecipe) -> bool:
        """Under ZeRO-3 every forward pass needs all the ranks, and episodes do not keep step."""
        engines = [recipe.engine, *(recipe.agent.model_settings(name).engine for name in recipe.agent.models)]
        return self.zero_stage < 3 or all(engine.name != "local" for engine in engines)


def find_launcher(recipe: TrainRecipe) -> Launcher:
    """Refuses whatever would hang, or would give another result than one process does."""
    for variable, name in _UNSUPPORTED.items():
        if parse_flag_from_env(variable):
            raise UserError(f"{name} is not supported. Launch with DDP, or with DeepSpeed ZeRO-2 or ZeRO-3.")
    if os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no":
        raise UserError("The launcher's dynamo_backend would recompile for every tree. Pass --dynamo_backend no.")
    if os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") not in ("1", "auto"):
        raise UserError(f"Set the launcher's gradient_accumulation_steps to 1: {_ONE_STEP_A_BATCH}.")
    # Most saved launcher configs say bf16, and bfloat16 base weights are what that asks for.
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision != "no" and (precision != "bf16" or recipe.dtype == "float32"):
        raise UserError(
            f"The launcher asks for {precision} mixed precision, but the recipe's dtype ({recipe.dtype}) decides that. "
            "Pass --mixed_precision no."
        )
    zero_stage = _check_deepspeed(recipe) if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") else 0
    launcher = Launcher(int(os.environ.get("WORLD_SIZE", "1")), zero_stage)
    if zero_stage == 3:
        _check_sharded(recipe, launcher)
    return launcher


def _check_deepspeed(recipe: TrainRecipe) -> int:
    if parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise UserError("With ACCELERATE_USE_CPU set, accelerate leaves DeepSpeed out. Unset it, and set device: cpu.")
    try:
        plugin: Any = DeepSpeedPlugin()
    except (ValueError, OSError) as error:
        raise UserError(f"The DeepSpeed config: {error}") from None
    allowed = {
        "zero_optimization.stage": ((2, 3), "without sharding, DDP does the same"),
        "gradient_accumulation_steps": ((1, "auto"), _ONE_STEP_A_BATCH),
        "train_micro_batch_size_per_gpu": ((1, "auto"), _ONE_STEP_A_BATCH),
        "train_batch_size": (("auto",), _ONE_STEP_A_BATCH),
        "gradient_clipping": ((recipe.max_grad_norm, "auto"), "the recipe's max_grad_norm decides that"),
        "bf16.enabled": ((False, "auto"), _FLOAT32_ADAPTERS),
        "fp16.enabled": ((False, "auto"), _FLOAT32_ADAPTERS),
        "torch_autocast.enabled": ((False,), _FLOAT32_ADAPTERS),
        "tensor_parallel.autotp_size": ((0, 1), "ranks work on different trees"),
        "sequence_parallel_size": ((1,), "ranks work on different trees"),
    }
    for key, (values, reason) in allowed.items():
        if (given := plugin.get_value(key)) is not None and given not in values:
            choices = " or ".join(str(value).lower() for value in values)
            raise UserError(f"The DeepSpeed config has {key}: {given}. Make it {choices}: {reason}.")
    for key in ("optimizer", "scheduler"):
        if plugin.get_value(key) is not None:
            raise UserError(f"Remove `{key}` from the DeepSpeed config: the recipe sets it.")
    return plugin.zero_stage


def _check_sharded(recipe: TrainRecipe, launcher: Launcher) -> None:
    if recipe.load_in_4bit:
        raise UserError("ZeRO-3 cannot shard 4-bit weights. Use DDP or ZeRO-2, or turn load_in_4bit off.")
    if trains_embeddings(recipe.adapter, recipe.lora):
        raise UserError("ZeRO-3 cannot train the LM head or the embeddings. Use DDP or ZeRO-2.")
    if launcher.can_sample(recipe):
        return
    remedy = "The local engine cannot sample under ZeRO-3. Use DDP or ZeRO-2, or the vllm engine"
    if isinstance(recipe, GrpoRecipe) or (isinstance(recipe, DpoRecipe) and recipe.dataset is None):
        raise UserError(f"{remedy}.")
    if recipe.plays_held_out_tasks:
        raise UserError(f"{remedy}, or set eval_tasks to 0.")
