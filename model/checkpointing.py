"""Trade a second forward pass for the memory of the activations."""

from typing import Any

from peft import PeftModel


def enable_activation_checkpointing(model: PeftModel) -> None:
    base: Any = model.get_base_model()
    # transformers 5.17 knows only the second name.
    enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
    enable({"use_reentrant": False})
