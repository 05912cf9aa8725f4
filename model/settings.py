"""Which model to load, and the shape of its adapter."""

from typing import Literal

from pydantic import Field

from ..data.settings import Settings


class ModelSettings(Settings):
    model: str
    """A Hub id or a folder."""
    adapter: str | None = None
    """A PEFT adapter, or a run folder, to continue from."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` takes CUDA, then Apple's GPU, then the CPU."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of the base weights; adapters stay in float32. `auto` takes bfloat16 only where the hardware has it."""
    load_in_4bit: bool = False
    """QLoRA: hold the base weights in NF4."""
    trust_remote_code: bool = False
    """Run the Python that comes with the model."""


class LoraSettings(Settings):
    r: int = Field(16, ge=1, le=1024)
    """The rank."""
    lora_alpha: int = Field(32, ge=1)
    """The update is scaled by `lora_alpha / r`."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Above zero, prefixes cannot be shared."""
    target_modules: Literal["all-linear"] | list[str] = "all-linear"
    """The layers that get an adapter."""
    modules_to_save: list[str] = []
    """Layers trained in full, such as `embed_tokens` and `lm_head`."""
