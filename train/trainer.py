"""The one trainer. Schedules, the optimiser, checkpoints, DDP and DeepSpeed are transformers'."""

import json
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate.utils.other
import torch
from peft import load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainingArguments

from ..data.errors import UserError
from ..model.head import Scoring
from ..model.loading import save_adapter, trained_weights
from ..model.tree import model_inputs
from ..model.tree_model import TreeModel
from .memory import MemoryPlan
from .passes import Passes, Term
from .ranks import together
from .run_folder import ORIGIN_FILE, RunFolder, checkpoint_step
from .settings import TrainRecipe
from .stage import Stage

# To unwrap any model, accelerate imports DeepSpeed if it is installed, which takes seconds and prints to stdout.
accelerate.utils.other.is_deepspeed_available = lambda: "deepspeed" in sys.modules


def training_arguments(recipe: TrainRecipe, device: torch.device) -> TrainingArguments:
    """Building them also joins the other ranks."""
    passed_on = {
        *("output_dir", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "adam_beta1"),
        *("adam_beta2", "max_grad_norm", "seed"),
    }
    # The recipe's dtype decides precision. With the launcher's bf16, DeepSpeed would round the adapter too.
    os.environ["ACCELERATE_MIXED_PRECISION"] = "no"
    arguments = TrainingArguments(
        **recipe.model_dump(include=passed_on),
        report_to=[name for name in recipe.report_to if name != "wandb"],
        use_cpu=device.type == "cpu",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=1,
        logging_steps=1,
        # The default would log a NaN loss as the average of the earlier ones.
        logging_nan_inf_filter=False,
        save_strategy="no",
        disable_tqdm=True,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        # Ranks wait for one another's episodes.
        ddp_timeout=4 * 3600,
        dataloader_pin_memory=False,
    )
    if arguments.deepspeed_plugin:
        fixed = {"gradient_clipping": recipe.max_grad_norm, "train_micro_batch_size_per_gpu": 1}
        arguments.deepspeed_plugin.deepspeed_config.update(fixed)
    return arguments


class TreeTrainer(Trainer):
    """One item of its loader is one optimiser step, however many trees that takes."""

    model_wrapped: Any

    def __init__(
        self,
        model: TreeModel,
        arguments: TrainingArguments,
        stage: Stage,
        folder: RunFolder,
        memory: MemoryPlan,
        origin: dict[str, Any],
    ) -> None:
        arguments.max_steps = stage.total_steps
        # Left alone, one process that sees several GPUs would use DataParallel, which cannot split a tree.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        super().__init__(model=model, args=arguments, train_dataset=range(stage.total_steps))  # type: ignore[arg-type]
        self.remove_callback(PrinterCallback)
        self.tree_model, self.stage, self._folder, self._memory = model, stage, folder, memory
        self.origin = origin
        """What must be the same for a checkpoint to be resumed."""
        self._step_metrics: dict[str, float] = {}
        self._step_started = 0.0
        self._step_tokens = 0
        self._saved_step = max(map(checkpoint_step, folder.checkpoints()), default=0)

    def get_train_dataloader(self) -> DataLoader:
        steps: Any = range(self.stage.total_steps)
        return DataLoader(steps, batch_sampler=[[step] for step in steps], collate_fn=lambda step: {"step": step[0]})

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        self._step_started = time.perf_counter()
        if not self.tree_model.training:
            model.train()
        self._step_metrics = self.stage.train_step(inputs["step"], self._make_passes)
        self._step_metrics["tokens"] = self._step_tokens
        self._step_metrics["tokens_saved"] = self._step_tokens - self._step_metrics["computed_tokens"]
        return torch.tensor(self._step_metrics["loss"], device=self.args.device)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            seconds = time.perf_counter() - self._step_started
            logs |= self._step_metrics | {"time/step": seconds}
            logs["time/train"] = seconds - logs.get("time/rollout", 0)
            # This comes before any checkpoint of the step, so that the last one stays usable.
            for name in ("loss", "grad_norm"):
                if not math.isfinite(logs.get(name, 0)):
                    raise self._diverged(f"{name} is {logs[name]}")
        elif "train_runtime" in logs:
            return
        self.state.epoch = self.state.global_step / self.stage.steps_per_batch / self.stage.batches_per_epoch
        self._folder.log({"step": self.state.global_step} | logs | {"epoch": self.state.epoch})
        super().log(logs, start_time)

    def evaluate_held_out(self) -> dict[str, float]:
        self.tree_model.eval()
        metrics = self.stage.evaluate(self.state.global_step, self._make_passes)
        return {f"eval_{name}": metric for name, metric in metrics.items() if name != "computed_tokens"}

    def save_adapter_as(self, name: str) -> None:
        with self._saving(name) as partial:
            self.save_model(str(partial))

    def save_checkpoint(self) -> None:
        """Of the last step, unless that has one."""
        folder, name = self._folder, f"checkpoint-{self.state.global_step}"
        if self.state.global_step == self._saved_step:
            return
        with self._saving(name) as partial:
            self._save_checkpoint(self.model_wrapped, None)
            if folder.writes:
                (partial / ORIGIN_FILE).write_text(json.dumps(self.origin), encoding="utf-8")
        self._saved_step = self.state.global_step
        for old in folder.checkpoints()[: -self.stage.recipe.save_total_limit] if folder.writes else ():
            folder.remove(old)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The adapter alone. Under DeepSpeed, transformers would first copy or gather the whole model."""
        assert output_dir is not None
        weights = trained_weights(self.tree_model)
        # DeepSpeed reports a finite norm for a gradient that is not.
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise self._diverged("the adapter's weights are not finite")
        with together():
            if self._folder.writes:
                save_adapter(self.tree_model, Path(output_dir), weights)

    def release(self) -> None:
        """DeepSpeed's hooks would keep the model alive."""
        if engine := getattr(self, "deepspeed", None):
            engine.destroy()

    @contextmanager
    def _saving(self, name: str) -> Iterator[Path]:
        """Every rank takes part, because each may hold a share of the weights."""
        folder = self._folder
        try:
            yield folder.staging / name
            # Every rank's files are written before any is published.
            self.accelerator.wait_for_everyone()
            with together():
                if folder.writes:
                    folder.publish(folder.staging / name, folder.path / name)
        except (OSError, SafetensorError, RuntimeError) as error:
            raise UserError(
                f"Could not write {folder.path / name}: {error}\nIf the disk is full, make room and add --resume. "
                "The earlier checkpoints are whole."
            ) from None

    def _diverged(self, symptom: str) -> UserError:
        return UserError(
            f"Stopped at step {self.state.global_step}: {symptom}. "
            "Lower learning_rate, or check the model's weights and the rewards."
        )

    def _make_passes(self, terms: list[Term], scoring: Scoring) -> Passes:
        self._step_tokens = sum(len(model_inputs(segment)) for term in terms for segment in term.segments)
        return Passes(self.accelerator, self.model_wrapped, self.tree_model, terms, self._memory, scoring)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._folder.staging)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        set_peft_model_state_dict(self.tree_model, load_peft_weights(resume_from_checkpoint, device="cpu"))
