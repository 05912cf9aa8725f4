"""The memory that a model takes on each rank before any activations."""

from typing import Any, NamedTuple

from torch import nn

from .launcher import Launcher
from .memory import MemoryPlan, plan_memory
from .settings import TrainRecipe

# Four bits, and NF4's scales once they are quantised too.
NF4_BYTES = 4.127 / 8


class Footprint(NamedTuple):
    weights: int
    training_state: int
    """The gradients, and AdamW's two moments."""


def footprint(model: Any, recipe: TrainRecipe, launcher: Launcher) -> Footprint:
    """`model` may be loaded, sharded or on the meta device."""
    would_be_quantised = {
        layer.weight
        for name, layer in model.named_modules()
        if recipe.load_in_4bit and isinstance(layer, nn.Linear) and layer.weight.is_meta and "lora_" not in name
    } - set(model.get_output_embeddings().parameters())
    weights = trained = 0
    for weight in model.parameters():
        width = NF4_BYTES if weight in would_be_quantised else weight.element_size()
        size = int(getattr(weight, "ds_numel", weight.numel()) * width)
        weights += size
        trained += size * weight.requires_grad
    # DeepSpeed also keeps a master copy of what it trains.
    state = 4 * trained // launcher.ranks if launcher.zero_stage else 3 * trained
    return Footprint(weights // launcher.ranks if launcher.zero_stage == 3 else weights, state)


def plan_for(
    model: Any, recipe: TrainRecipe, launcher: Launcher, device_type: str, spare_bytes: int, longest_segment: int
) -> MemoryPlan:
    base, chosen = model.get_base_model(), (recipe.max_tree_tokens, recipe.activation_checkpointing)
    # DeepSpeed needs all ranks to run the layers equally often and to yield gradients in one order. A trunk
    # changes both, and ZeRO-2 would then add up gradients of different weights.
    trunks = recipe.share_prefixes and not launcher.zero_stage
    return plan_memory(base.config, base.dtype, device_type, spare_bytes, longest_segment, *chosen, trunks=trunks)
