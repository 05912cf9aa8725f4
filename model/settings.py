"""Which model to load, and the shape of its adapter."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from ..data.errors import UserError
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
    modules_to_save: list[str] = Field(default_factory=list)
    """Layers trained in full, such as `embed_tokens` and `lm_head`."""


def find_adapter(name: str) -> str:
    """The adapter that `name` stands for: a PEFT folder, a run folder that holds one, or a Hub id."""
    folder = Path(name).expanduser()
    for candidate in (folder, folder / "adapter"):
        if (candidate / "adapter_config.json").is_file():
            return str(candidate)
    could_be_hub_id = len(folder.parts) == 2 and not folder.parent.exists() and folder.parts[0] != "runs"
    if not could_be_hub_id:
        raise UserError(f"adapter: there is no adapter in '{name}'. Has the stage that writes it finished?")
    return name
