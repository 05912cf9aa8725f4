"""What a launcher may and may not ask for. The variables are those that `accelerate launch` sets."""

import json

import pytest

from tooltune.data.errors import UserError
from tooltune.train.launcher import Launcher, find_launcher
from tooltune.train.recipe import build_recipe

SFT = {"stage": "sft", "model": "m", "dataset": "d"}
GRPO = {"stage": "grpo", "model": "m", "environment": "shop"}
SERVER = {"engine": {"name": "vllm", "url": "http://127.0.0.1:8000/v1"}}
ZERO3 = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3"}


@pytest.fixture
def launcher(monkeypatch):
    def found(variables, keys):
        for name, value in variables.items():
            monkeypatch.setenv(f"ACCELERATE_{name}", value)
        monkeypatch.setenv("WORLD_SIZE", "4")
        return find_launcher(build_recipe(keys))

    return found


@pytest.mark.parametrize(
    ("variables", "keys", "message"),
    [
        ({"USE_FSDP": "true"}, SFT, "FSDP is not supported"),
        ({"DYNAMO_BACKEND": "INDUCTOR"}, SFT, "dynamo_backend"),
        ({"MIXED_PRECISION": "fp16"}, SFT, "--mixed_precision no"),
        ({"MIXED_PRECISION": "bf16"}, SFT | {"dtype": "float32"}, "--mixed_precision no"),
        ({"GRADIENT_ACCUMULATION_STEPS": "4"}, SFT, "batch_size is the whole"),
        (ZERO3 | {"GRADIENT_CLIPPING": "0.3"}, SFT, "max_grad_norm"),
        (ZERO3 | {"USE_CPU": "true"}, SFT, "leaves DeepSpeed out"),
        (ZERO3 | {"DEEPSPEED_ZERO_STAGE": "1"}, SFT, "2 or 3"),
        (ZERO3, SFT | {"load_in_4bit": True}, "4-bit"),
        (ZERO3, SFT | {"lora": {"modules_to_save": ["lm_head"]}}, "LM head"),
        (ZERO3, SFT | {"lora": {"target_modules": ["q_proj", "lm_head"]}}, "LM head"),
        (ZERO3, GRPO, "local engine"),
        (ZERO3, GRPO | {"stage": "dpo", "eval_tasks": 0}, "local engine"),
        (ZERO3, GRPO | SERVER | {"agent": {"models": {"helper": {"model": "other"}}}}, "local engine"),
        (ZERO3, SFT | {"environment": "shop"}, "eval_tasks to 0"),
    ],
)
def test_what_cannot_work_is_refused(launcher, variables, keys, message):
    with pytest.raises(UserError, match=message):
        launcher(variables, keys)


@pytest.mark.parametrize(
    "config", [{"bf16": {"enabled": True}}, {"gradient_accumulation_steps": 2}, {"scheduler": {"type": "WarmupLR"}}]
)
def test_a_deepspeed_file_cannot_overrule_the_recipe(launcher, tmp_path, config):
    (tmp_path / "zero.json").write_text(json.dumps(config | {"zero_optimization": {"stage": 2}}))
    with pytest.raises(UserError, match=next(iter(config))):
        launcher({"USE_DEEPSPEED": "true", "DEEPSPEED_CONFIG_FILE": str(tmp_path / "zero.json")}, SFT)


@pytest.mark.parametrize("keys", [SFT, SFT | {"environment": "shop", "eval_tasks": 0}, GRPO | SERVER])
def test_what_can_work_under_zero3(launcher, keys):
    assert launcher(ZERO3 | {"MIXED_PRECISION": "bf16"}, keys) == Launcher(ranks=4, zero_stage=3)
