"""TRL's side, on the same token ids, with truncation and rounding of lengths off."""

from typing import Any

import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

from .job import GROUPS, LEARNING_RATE, TOOL_TURNS, TURN_TOKENS, Job, StepTimer, run


class TokenisedDpoTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
        return dataset


def train_with_trl(job: Job, timer: StepTimer) -> None:
    options = {"per_device_train_batch_size": 1, "activation_checkpointing": False} | job.options
    if "activation_checkpointing" not in trl.SFTConfig.__dataclass_fields__:
        options["gradient_checkpointing"] = options.pop("activation_checkpointing")
    options |= {
        "gradient_accumulation_steps": max(1, len(job.rows) // options["per_device_train_batch_size"]),
        "output_dir": job.folder,
        "use_cpu": job.device == "cpu",
        "bf16": job.dtype == "bfloat16",
        "max_steps": job.steps,
        "learning_rate": LEARNING_RATE,
        "pad_to_multiple_of": None,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
    }
    common = {
        "model": AutoModelForCausalLM.from_pretrained(job.model, dtype=job.dtype),
        "processing_class": AutoTokenizer.from_pretrained(job.model),
        "peft_config": LoraConfig(task_type="CAUSAL_LM", **job.lora),
        "callbacks": [timer],
    }
    if job.stage == "sft":
        config = trl.SFTConfig(max_length=None, **options)
        trl.SFTTrainer(args=config, train_dataset=Dataset.from_list(job.rows), **common).train()
    elif job.stage == "dpo":
        config = trl.DPOConfig(max_length=None, **options)
        TokenisedDpoTrainer(
            args=config, train_dataset=Dataset.from_list(list(map(_split_pair, job.rows))), **common
        ).train()
    else:
        _grpo(job, options, common).train()


def _split_pair(row: dict[str, list[int]]) -> dict[str, list[int]]:
    start = min(
        next(at for at, label in enumerate(row[f"{side}_labels"]) if label >= 0) for side in ("chosen", "rejected")
    )
    sides = {f"{side}_ids": row[f"{side}_input_ids"][start:] for side in ("chosen", "rejected")}
    return {"prompt_ids": row["chosen_input_ids"][:start]} | sides


def _grpo(job: Job, options: dict[str, Any], common: dict[str, Any]) -> trl.GRPOTrainer:
    def roll_out(prompts: list[str], trainer: trl.GRPOTrainer) -> dict[str, Any]:
        """What TRL's tool loop does: generate from the whole history at each turn, then append the result's ids."""
        rows = [job.rows[int(prompt)] for prompt in prompts]
        completions: list[list[int]] = [[] for _ in rows]
        masks: list[list[int]] = [[] for _ in rows]
        for turn in range(TOOL_TURNS + 1):
            histories = [row["prompt_ids"] + completion for row, completion in zip(rows, completions, strict=True)]
            sampled = trainer._generate_single_turn(histories, None, 1)[0]
            for row, ids, completion, mask in zip(rows, sampled, completions, masks, strict=True):
                result = row["result_ids"] if turn < TOOL_TURNS else []
                completion += ids + result
                mask += [1] * len(ids) + [0] * len(result)
        prompt_ids = [row["prompt_ids"] for row in rows]
        return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [sum(ids) % 1000 / 1000 for ids in completion_ids]

    group = len(job.rows) // GROUPS
    config = trl.GRPOConfig(
        num_generations=group,
        max_completion_length=TURN_TOKENS,
        generation_kwargs={"min_new_tokens": TURN_TOKENS},
        beta=0.0,
        **options,
    )
    prompts = Dataset.from_list([{"prompt": str(task * group)} for task in range(GROUPS)])
    return trl.GRPOTrainer(args=config, train_dataset=prompts, reward_funcs=reward, rollout_func=roll_out, **common)


if __name__ == "__main__":
    run(train_with_trl)
