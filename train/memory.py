"""How many tokens one forward pass can hold."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch


@dataclass(frozen=True)
class MemoryPlan:
    max_tree_tokens: int
    max_trunk_tokens: int
    activation_checkpointing: bool


def efficient_tree_tokens(device_type: str) -> int:
    """Enough tokens to keep the device busy."""
    return 8192 if device_type == "cuda" else 1024


def activation_bytes_per_token(config: Any, dtype: torch.dtype, checkpointing: bool) -> int:
    """What the backward pass keeps of a stock decoder with LoRA on every linear layer. A fused one keeps less."""
    config = config.get_text_config()
    hidden, layers = config.hidden_size, config.num_hidden_layers
    if experts := getattr(config, "num_experts_per_tok", None):
        inner = (
            experts * (getattr(config, "moe_intermediate_size", None) or config.intermediate_size) + experts * hidden
        )
    else:
        inner = getattr(config, "intermediate_size", None) or 4 * hidden
    # The two norms keep their inputs in float32.
    layer = (6 * hidden + 4 * inner) * dtype.itemsize + 2 * hidden * 4
    return layers * hidden * dtype.itemsize + 2 * layer if checkpointing else (layers + 1) * layer


def trunk_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    """A trunk's keys and values, their float32 copy and its gradient."""
    config = config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * head_size
    return config.num_hidden_layers * 2 * width * (dtype.itemsize + 8)


def device_bytes(device: torch.device) -> int:
    """The whole memory, not the free memory, so that a resumed run splits its steps as the first one did."""
    return (
        torch.cuda.get_device_properties(device).total_memory
        if device.type == "cuda"
        else psutil.virtual_memory().total
    )


def plan_memory(
    config: Any,
    dtype: torch.dtype,
    device_type: str,
    spare_bytes: int,
    longest_segment: int,
    max_tree_tokens: int | None,
    checkpointing: bool | None,
    *,
    trunks: bool = True,
) -> MemoryPlan:
    """Fill in `max_tree_tokens` and `checkpointing` where the recipe left them open."""
    budget = 0.75 * spare_bytes

    def tokens_that_fit(recomputing: bool) -> int:
        return int(budget / activation_bytes_per_token(config, dtype, recomputing))

    if checkpointing is None:
        checkpointing = tokens_that_fit(False) < max(longest_segment, max_tree_tokens or 0)
    # Beyond this, sharing saves little more, and a tree only takes memory.
    useful = 4 * max(efficient_tree_tokens(device_type), longest_segment)
    tree_bytes, trunk_bytes = (
        activation_bytes_per_token(config, dtype, checkpointing),
        trunk_bytes_per_token(config, dtype),
    )
    # The longest segment must fit. A trunk comes next, and larger trees get what remains.
    left = budget - max(longest_segment, max_tree_tokens or 0) * tree_bytes
    trunk_tokens = max(0, min(longest_segment, int(left / trunk_bytes))) if trunks else 0
    tree_tokens = max(1, min(useful, int((budget - trunk_tokens * trunk_bytes) / tree_bytes)))
    return MemoryPlan(max_tree_tokens or tree_tokens, trunk_tokens, checkpointing)
