"""Add an adapter to its base model's weights, one shard at a time."""

import logging
import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import load_peft_weights
from peft.utils.other import get_pattern_key
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.utils import cached_file

from ...data.errors import UserError
from ...model.loading import attach_adapter
from .check import load_stored
from .source import Source, read_json, write_json

logger = logging.getLogger(__name__)

_INDEX = "model.safetensors.index.json"
Change = Callable[[Tensor], Tensor]


def merge(source: Source, folder: Path, dtype: torch.dtype | None = None) -> None:
    """The base model must be on disk already. Without a `dtype`, each tensor keeps its own."""
    base = Path(str(cached_file(source.model, "config.json"))).parent
    config = read_json(base / "config.json")
    if config.get("quantization_config"):
        raise UserError(f"{source.model} is quantised. Merge into its unquantised version with --model.")
    listed = read_json(base / _INDEX).get("weight_map", {"": "model.safetensors"})
    shards = [base / name for name in sorted(set(listed.values())) if (base / name).is_file()]
    changes = _changes(source)
    if obstacle := _streaming_obstacle(changes, shards, config):
        logger.warning(f"Merging with the whole model in memory, because {obstacle}.")
        _merge_whole(source, folder, dtype)
        return
    weight_map, total_size = {}, 0
    for shard in shards:
        sizes = _merge_shard(shard, changes, dtype, folder / shard.name)
        weight_map |= dict.fromkeys(sizes, shard.name)
        total_size += sum(sizes.values())
    if (base / _INDEX).is_file():
        write_json(folder / _INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})
    config.pop("_name_or_path", None)
    if dtype:
        config |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    write_json(folder / "config.json", config)
    for code in base.glob("*.py") if source.trust_remote_code else ():
        shutil.copyfile(code, folder / code.name)


def _changes(source: Source) -> dict[str, Change]:
    """By the name of the weight that each applies to."""
    weights = load_peft_weights(str(source.adapter), device="cpu")
    weights = {name.removeprefix("base_model.model."): weight for name, weight in weights.items()}
    changes: dict[str, Change] = {}
    for name, weight in weights.items():
        if name.endswith(".lora_A.weight"):
            layer = name.removesuffix(".lora_A.weight")
            scale = _scale(source.adapter_config, layer, rank=len(weight))
            factors = (weights[f"{layer}.lora_B.weight"], weight)
            left, right = (factors[1].T, factors[0].T) if source.adapter_config.get("fan_in_fan_out") else factors
            changes[f"{layer}.weight"] = partial(_add_product, left, right, scale)
        elif not name.endswith(".lora_B.weight"):
            changes[name.replace(".base_layer.bias", ".bias")] = lambda _, trained=weight: trained
    return changes


def _scale(config: dict[str, Any], layer: str, rank: int) -> float:
    alphas = config.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(list(alphas), layer), config["lora_alpha"])
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _add_product(left: Tensor, right: Tensor, scale: float, weight: Tensor) -> Tensor:
    """Summed in float32, so that the result is rounded once."""
    return weight.float().addmm_(left.float(), right.float(), alpha=scale)


def _streaming_obstacle(changes: dict[str, Change], shards: list[Path], config: dict[str, Any]) -> str | None:
    stored = set()
    for shard in shards:
        with safe_open(shard, "pt") as file:
            stored.update(file.keys())
    if unmatched := sorted(changes.keys() - stored):
        return f"no safetensors file of the base model holds {unmatched[0]}"
    if config.get("tie_word_embeddings", True) and any(_is_vocabulary_layer(name) for name in changes):
        return "the adapter separates the tied embeddings and head"
    return None


def _is_vocabulary_layer(name: str) -> bool:
    return any(part in name for part in ("embed", "lm_head", "wte"))


def _merge_shard(shard: Path, changes: dict[str, Change], dtype: torch.dtype | None, target: Path) -> dict[str, int]:
    """Returns each tensor's size in bytes."""
    # A private mapping: writing to these tensors takes no further memory, and never reaches the file.
    tensors = load_file(shard)
    for name, weight in tensors.items():
        if dtype and weight.is_floating_point():
            tensors[name] = weight = weight.to(dtype)
        if name in changes:
            weight.copy_(changes[name](weight))
    save_file(tensors, target, metadata={"format": "pt"})
    return {name: weight.nbytes for name, weight in tensors.items()}


def _merge_whole(source: Source, folder: Path, dtype: torch.dtype | None) -> None:
    base = load_stored(source.model, source.trust_remote_code, dtype or "auto")
    head = base.get_output_embeddings()
    model: Any = attach_adapter(base, str(source.adapter), trainable=False)
    embeddings = base.get_input_embeddings()
    if base.get_output_embeddings() is not head or type(embeddings).__module__.startswith("peft."):
        head.weight = nn.Parameter(head.weight.clone())
        base.config.tie_word_embeddings = False
    model.merge_and_unload().save_pretrained(folder, max_shard_size="4GB")
