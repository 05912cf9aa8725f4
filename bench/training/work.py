"""How much arithmetic a step needs, and how much this machine can do."""

import time
from typing import Any

import torch

from tooltune.model.tree import build_tree

from .workloads import Workload


def matrix_rate(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of a large square product, at its best of five."""
    size = 8192 if device == "cuda" else 2048
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def needed_flops(workload: Workload, config: Any) -> float:
    """Of the base model's products and attention, over distinct tokens. LoRA and recomputation are left out."""
    tree = build_tree(workload.segments)
    hidden, layers = config.hidden_size, config.num_hidden_layers
    key_width = hidden * config.num_key_value_heads // config.num_attention_heads
    linear = 2 * len(tree) * layers * hidden * (2 * hidden + 2 * key_width + 3 * config.intermediate_size)
    head = 2 * len(tree.targets) * hidden * config.vocab_size
    attention = 4 * layers * hidden * int((tree.depths + 1).sum())
    forward = linear + head + attention
    # Frozen weights need no gradient, so their backward pass costs one forward pass. Attention's costs two.
    step = 2 * forward + attention
    return step if workload.stage == "sft" else step + forward
