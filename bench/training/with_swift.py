"""ms-swift's side: its own pipeline and trainers, handed the same token ids."""

from typing import Any

from swift.pipelines.train.rlhf import SwiftRLHF
from swift.pipelines.train.sft import SwiftSft

from .job import LEARNING_RATE, Job, StepTimer, run


def train_with_swift(job: Job, timer: StepTimer) -> None:
    class Pipeline(SwiftRLHF if job.stage == "dpo" else SwiftSft):
        def _prepare_dataset(self) -> tuple[Any, None]:
            return job.rows, None

        def train(self, trainer: Any) -> Any:
            trainer.add_callback(timer)
            return trainer.train()

    options = {
        "model": job.model,
        "use_hf": True,
        "model_type": "llama",
        "template": "qwen2_5",
        "dataset": job.recipe["dataset"],
        "use_cpu": job.device == "cpu",
        "torch_dtype": job.dtype,
        "attn_impl": "sdpa",
        "tuner_type": "lora",
        "lora_rank": job.lora["r"],
        "lora_alpha": job.lora["lora_alpha"],
        "lora_dropout": job.lora["lora_dropout"],
        "target_modules": job.lora["target_modules"],
        "learning_rate": LEARNING_RATE,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": len(job.rows),
        "gradient_checkpointing": False,
        "dataloader_num_workers": 0,
        "max_steps": job.steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": job.folder,
    }
    options |= job.options | ({"rlhf_type": "dpo"} if job.stage == "dpo" else {})
    Pipeline([part for key, value in options.items() for part in (f"--{key}", str(value))]).main()


if __name__ == "__main__":
    run(train_with_swift)
