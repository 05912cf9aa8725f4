import pytest
import torch
from transformers import Qwen2Config

from support.segments import adapted_model
from tooltune.train.footprint import plan_for
from tooltune.train.launcher import Launcher
from tooltune.train.memory import activation_bytes_per_token, plan_memory, trunk_bytes_per_token
from tooltune.train.recipe import build_recipe


@pytest.mark.parametrize(("spare_gib", "whole_trunk"), [(22, False), (50, True)])
def test_a_trunk_and_a_tree_fit_in_memory_together(spare_gib, whole_trunk):
    sizes = {"hidden_size": 5120, "intermediate_size": 13824, "num_attention_heads": 40, "num_key_value_heads": 8}
    config, dtype = Qwen2Config(num_hidden_layers=48, **sizes), torch.bfloat16
    plan = plan_memory(config, dtype, "cuda", spare_gib << 30, 16384, None, None)
    tree = plan.max_tree_tokens * activation_bytes_per_token(config, dtype, plan.activation_checkpointing)
    assert tree + plan.max_trunk_tokens * trunk_bytes_per_token(config, dtype) < 0.76 * (spare_gib << 30)
    assert plan.max_tree_tokens >= 16384 and (plan.max_trunk_tokens == 16384) == whole_trunk


def test_under_deepspeed_larger_trees_take_the_trunks_memory():
    recipe = build_recipe({"stage": "sft", "model": "any", "dataset": "any", "output_dir": "any"})
    ddp, zero = (plan_for(adapted_model("llama"), recipe, Launcher(2, stage), "cpu", 2**25, 1000) for stage in (0, 2))
    assert (ddp.max_trunk_tokens, zero.max_trunk_tokens) == (1000, 0)
    assert zero.max_tree_tokens > ddp.max_tree_tokens
