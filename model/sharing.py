"""Which models can compute a shared prefix once and still give the same result."""

import re
from typing import Any

from torch import nn
from transformers import PreTrainedModel


def sharing_obstacle(model: PreTrainedModel) -> str | None:
    """Why each sequence must go through this model alone, if it must."""
    config: Any = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if layer_types or getattr(model, "_is_stateful", False):
        return f"it has layers other than plain attention ({', '.join(sorted(layer_types)) or 'recurrent'})"
    if getattr(config, "attn_logit_softcapping", None) or any(hasattr(layer, "sinks") for layer in model.modules()):
        return "its attention has soft-capping or sinks"
    if not (model.is_backend_compatible() and model._supports_sdpa):
        return "its attention cannot be replaced"
    if hasattr(config, "kv_lora_rank") or hasattr(config, "mrope_section") or config is not model.config:
        return "it has latent attention, or is multimodal"
    if re.search("dynamic|longrope", str(getattr(config, "rope_parameters", ""))):
        return "its position encoding depends on the longest sequence in the batch"
    if transforms_logits(model):
        return "it rescales its logits"
    return None


def dropout_obstacle(model: PreTrainedModel) -> str | None:
    """In training, a shared prefix would also share its dropout mask."""
    dropouts = [layer.p for layer in model.modules() if isinstance(layer, nn.Dropout)]
    if any(dropouts) or getattr(model.config.get_text_config(), "attention_dropout", 0):
        return "it or its adapter uses dropout"
    return None


def transforms_logits(model: PreTrainedModel) -> bool:
    """Whether the logits may be more than the LM head's product. Each family has its own name for the setting."""
    return any(
        re.search("logit|multiplier", key) and type(setting) in (int, float) and setting not in (0, 1)
        for key, setting in vars(model.config.get_text_config()).items()
    )
