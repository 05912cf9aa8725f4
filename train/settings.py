"""The schema of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from ..data.dataset_settings import DatasetSettings
from ..model.settings import LoraSettings
from ..rollout.settings import PlaySettings


def _reporters(given: object) -> object:
    return [] if given in (None, "none") else [given] if isinstance(given, str) else given


class Recipe(PlaySettings):
    """Without a `stage`, a recipe describes an agent to play, evaluate or chat with."""

    output_dir: str | None = None
    """The run folder."""


class TrainRecipe(Recipe):
    """What the three stages share."""

    lora: LoraSettings | None = None
    """The shape of a new adapter. Leave it out to continue `adapter`."""
    batch_size: int = Field(16, ge=1)
    """Trajectories, pairs or tasks in an optimiser step, over all ranks."""
    learning_rate: float = Field(1e-5, ge=0, le=1)
    """AdamW's peak rate."""
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup"] = "linear"
    """How the rate changes over the run."""
    warmup_steps: float = Field(0, ge=0)
    """Steps, or below one a share of all the steps."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decoupled decay."""
    adam_beta1: float = Field(0.9, ge=0, lt=1)
    """AdamW's momentum."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """The memory of AdamW's scale."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this norm. Zero turns that off."""
    num_train_epochs: float = Field(1.0, gt=0)
    """Passes over the data or the tasks."""
    max_steps: int | None = Field(None, ge=1)
    """Optimiser steps. It overrides `num_train_epochs`."""
    max_tree_tokens: int | None = Field(None, ge=1)
    """Distinct tokens in one forward pass. It bounds memory and never changes the result. By default, what fits."""
    share_prefixes: bool = True
    """False sends each sequence through the model alone."""
    activation_checkpointing: bool | None = None
    """Recompute activations in the backward pass. By default, only when they would not fit."""
    save_steps: int = Field(100, ge=1)
    """Steps between checkpoints."""
    save_total_limit: int = Field(2, ge=1)
    """Checkpoints kept."""
    eval_steps: int | None = Field(None, ge=1)
    """Steps between held-out evaluations, each with a checkpoint. There is always one at the end."""
    eval_on_start: bool = True
    """Evaluate before the first step too."""
    eval_tasks: int = Field(128, ge=0)
    """The most held-out tasks, or next calls of the validation split, that an evaluation plays."""
    eval_temperature: float = Field(0.0, ge=0)
    """The temperature of held-out episodes."""
    report_to: Annotated[list[Literal["wandb", "tensorboard"]], BeforeValidator(_reporters)] = Field(
        default_factory=list
    )
    """Where metrics go besides `metrics.jsonl`."""
    run_name: str | None = None
    """The run's name there. By default, `output_dir`."""

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_a_switch_for_a_number(cls, given: object, info: ValidationInfo) -> object:
        """A flag without its value is `true`, which would pass for 1."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(given, bool) and annotation in (int, float, int | None, float | None):
            raise ValueError("needs a number")
        return given

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def plays_held_out_tasks(self) -> bool:
        environment = self.environment
        if environment is None or not self.eval_tasks:
            return False
        return not environment.tasks or bool(environment.test_tasks or environment.test_fraction)

    @model_validator(mode="after")
    def _check_engine_and_warmup(self) -> Self:
        if self.engine.name not in ("local", "vllm"):
            raise ValueError(f"engine: training samples on `local` or `vllm`, not on `{self.engine.name}`")
        if self.warmup_steps and self.lr_scheduler_type == "constant":
            raise ValueError("warmup_steps: `constant` has no warm-up. Use lr_scheduler_type: constant_with_warmup")
        return self


class ColdStartRecipe(TrainRecipe):
    dataset: DatasetSettings | None = None
    """The training data. Without it, the data is collected from the `environment`."""
    tools: str | None = None
    """A file of tool schemas, for rows that carry none."""
    num_tasks: int = Field(256, ge=1)
    """Without a `dataset`: how many of the environment's tasks to collect data on."""

    @model_validator(mode="after")
    def _check_data(self) -> Self:
        if self.dataset is None and self.environment is None:
            raise ValueError("give a `dataset`, or an `environment` to collect one from")
        return self


class SftRecipe(ColdStartRecipe):
    """Learn the assistant's turns. Without a `dataset`, those of the environment's scripted solutions."""

    stage: Literal["sft"] = "sft"
    learning_rate: float = Field(2e-4, ge=0, le=1)
    """AdamW's peak rate."""


class DpoRecipe(ColdStartRecipe):
    """Prefer one trajectory to another. Without a `dataset`, the policy's own right episodes to its wrong ones."""

    stage: Literal["dpo"] = "dpo"
    beta: float = Field(0.1, gt=0)
    """How strongly the policy is held to the reference."""
    sft_weight: float = Field(0.0, ge=0)
    """Adds this much SFT loss on the chosen side."""
    num_generations: int = Field(4, ge=1)
    """Without a `dataset`: episodes for each task."""

    @property
    def needs_reference(self) -> bool:
        return True


class GrpoRecipe(TrainRecipe):
    """Learn from the rewards of the policy's own episodes."""

    stage: Literal["grpo"] = "grpo"
    batch_size: int = Field(8, ge=1)
    """Tasks in an optimiser step, over all ranks."""
    num_generations: int = Field(8, ge=2)
    """Episodes for each task."""
    temperature: float = Field(1.0, gt=0)
    """Of both the sampler and the loss."""
    loss_type: Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"] = "dapo"
    """`dapo` is the mean over tokens, `grpo` over episodes, `dr_grpo` over a constant. `gspo` clips whole episodes."""
    epsilon: float = Field(0.2, gt=0, lt=1)
    """The ratio to the old policy is clipped at `1 - epsilon`."""
    epsilon_high: float | None = Field(None, gt=0)
    """And at `1 + epsilon_high`: 0.28 by default. For `cispo` it is the ratio's cap itself: 5 by default."""
    num_iterations: int = Field(1, ge=1)
    """Optimiser steps on each batch of episodes."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL to the adapter that the stage started from."""
    scale_rewards: Literal["none", "group"] = "none"
    """`group` divides advantages by their group's standard deviation."""
    importance_cap: float = Field(2.0, ge=1)
    """Each token is weighted by the trainer's probability over the sampler's, up to this."""
    max_refills: int = Field(0, ge=0)
    """Rounds of fresh tasks that replace groups whose rewards are all equal."""
    overlong_tokens: int | None = Field(None, ge=1)
    """An episode that samples this many tokens loses 1 from its reward."""
    overlong_ramp: int = Field(1024, ge=1)
    """That penalty grows from zero over this many tokens."""
    filter_episodes: bool = False
    """MiroThinker's filters: drop lucky successes and trivial failures."""
    overlap: bool = True
    """With a server engine, play the next step's episodes during this step's update, one version stale."""
    max_steps_without_signal: int = Field(20, ge=1)
    """Stop after this many steps in a row in which no group's rewards differed."""
    max_sampler_kl: float = Field(0.1, gt=0)
    """Stop when the sampler's KL from the trainer, a token, is above this."""
    shuffle_rewards: bool = False
    """A control experiment: deal each group's rewards out at random. Real gains should vanish."""

    @property
    def needs_reference(self) -> bool:
        return self.beta > 0

    @property
    def upper_clip(self) -> float:
        return self.epsilon_high or 5.0 if self.loss_type == "cispo" else 1 + (self.epsilon_high or 0.28)

    @model_validator(mode="after")
    def _check_sampling(self) -> Self:
        if self.environment is None:
            raise ValueError("GRPO needs an `environment`")
        if self.top_p != 1 or self.repetition_penalty != 1:
            raise ValueError("GRPO needs top_p and repetition_penalty at 1: anything else biases its gradient")
        return self


StageRecipe = SftRecipe | DpoRecipe | GrpoRecipe
STAGES: dict[str, type[StageRecipe]] = {"sft": SftRecipe, "dpo": DpoRecipe, "grpo": GrpoRecipe}
