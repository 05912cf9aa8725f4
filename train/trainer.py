"""The one trainer. Schedules, the optimiser, checkpoints, DDP and DeepSpeed are transformers'."""

import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from peft import load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PrinterCallback, Trainer, TrainingArguments

from ..data.errors import UserError
from ..model.head import Scoring
from ..model.loading import save_adapter
from ..model.tree import model_inputs
from ..model.tree_model import TreeModel
from .passes import Passes, Term
from .run_folder import RunFolder
from .settings import TrainRecipe
from .stage import Stage

DATA_FINGERPRINT = "data.json"


def training_arguments(recipe: TrainRecipe, device: torch.device) -> TrainingArguments:
    """Building them also joins the other ranks."""
    passed_on = {
        *("output_dir", "learning_rate", "lr_scheduler_type", "warmup_steps", "weight_decay", "adam_beta1"),
        *("adam_beta2", "max_grad_norm", "report_to", "seed"),
    }
    return TrainingArguments(
        **recipe.model_dump(include=passed_on),
        run_name=recipe.run_name or recipe.output_dir,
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
    )


class TreeTrainer(Trainer):
    """One item of its loader is one optimiser step, however many trees that takes."""

    def __init__(
        self, model: TreeModel, arguments: TrainingArguments, stage: Stage, folder: RunFolder, max_tree_tokens: int
    ) -> None:
        arguments.max_steps = stage.total_steps
        # Left alone, one process that sees several GPUs would use DataParallel, which cannot split a tree.
        arguments._n_gpu = min(arguments.n_gpu, 1)
        super().__init__(model=model, args=arguments, train_dataset=range(stage.total_steps))  # type: ignore[arg-type]
        self.remove_callback(PrinterCallback)
        self.tree_model, self.stage, self._folder, self._max_tree_tokens = model, stage, folder, max_tree_tokens
        self._step_metrics: dict[str, float] = {}
        self._step_started = 0.0
        self._step_tokens = 0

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
                    raise UserError(
                        f"Stopped at step {self.state.global_step}: {name} is {logs[name]}. "
                        "Lower learning_rate, or check the model's weights and the rewards."
                    )
        elif "train_runtime" in logs:
            return
        self.state.epoch = self.state.global_step / self.stage.steps_per_batch / self.stage.batches_per_epoch
        self._folder.log({"step": self.state.global_step} | logs | {"epoch": self.state.epoch})
        super().log(logs, start_time)

    def evaluate_held_out(self) -> dict[str, float]:
        self.tree_model.eval()
        metrics = self.stage.evaluate(self.state.global_step, self._make_passes)
        metrics.pop("computed_tokens", None)
        if metrics:
            self.log({f"eval_{name}": metric for name, metric in metrics.items()})
        return metrics

    def save_adapter_as(self, name: str) -> None:
        # Every rank takes part, because ZeRO-3 has to gather the weights.
        self.save_model(str(self._folder.staging / name), _internal_call=True)
        if self._folder.writes:
            self._folder.publish(self._folder.staging / name, self._folder.path / name)

    def _make_passes(self, terms: list[Term], scoring: Scoring) -> Passes:
        self._step_tokens = sum(len(model_inputs(segment)) for term in terms for segment in term.segments)
        return Passes(self.accelerator, self.model_wrapped, self.tree_model, terms, self._max_tree_tokens, scoring)

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._folder.staging)

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        gather_object([None])
        folder, name = self._folder, f"checkpoint-{self.state.global_step}"
        if folder.writes:
            (folder.staging / name / DATA_FINGERPRINT).write_text(json.dumps({"fingerprint": self.stage.fingerprint}))
            folder.publish(folder.staging / name, folder.path / name)
            for old in folder.checkpoints()[: -self.stage.recipe.save_total_limit]:
                folder.remove(old)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        assert output_dir is not None
        save_adapter(self.tree_model, Path(output_dir), state_dict)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        set_peft_model_state_dict(self.tree_model, load_peft_weights(resume_from_checkpoint, device="cpu"))
