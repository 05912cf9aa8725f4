"""The recipe's `engine` block."""

from typing import Any

from pydantic import Field, model_validator

from ...data.settings import Settings


class EngineSettings(Settings):
    """Where the assistant's turns come from. A bare string is the name."""

    name: str = "local"
    """`local`, `vllm`, `openai` (any chat endpoint), `scripted` (the environment's own solutions) or your own."""
    cache_tokens: int | None = Field(None, ge=256)
    """`local`: the most tokens of KV cache. By default, what fits in half of the free memory."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given
