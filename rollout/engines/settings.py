"""The recipe's `engine` block."""

from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ..endpoint import BaseUrl, Connection, EndpointSettings
from ..options import Options


class EngineSettings(Connection):
    """Where the assistant's turns come from. A bare string is the name."""

    name: str = "local"
    """`local`, `vllm`, `openai` (any chat endpoint), `scripted` (the environment's own solutions) or your own."""
    cache_tokens: int | None = Field(None, ge=256)
    """`local`: the most tokens of KV cache. By default, what fits in half of the free memory."""
    url: list[BaseUrl] = Field(default_factory=list)
    """`vllm`, `openai`: the base URL, usually ending in `/v1`, or a list of replicas."""
    model: str | None = None
    """`vllm`, `openai`: the model's name on the server. By default, the recipe's `model`."""
    adapter_dir: str | None = None
    """`vllm`: where training hands adapters over, at a path that the servers see too. By default, in the run folder."""
    extra_body: Options = Field(default_factory=dict)
    """`openai`: added to each request, such as `reasoning_effort`. A null takes one of our own fields out."""
    think_types: bool = False
    """`openai`: label each turn's mirau think type from the length of its reasoning."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @field_validator("url", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_url(self) -> Self:
        if self.name in ("vllm", "openai") and not self.url:
            raise ValueError(f"the {self.name} engine needs a url, such as http://127.0.0.1:8000/v1")
        if self.url and self.name == "local" and "name" not in self.model_fields_set:
            raise ValueError("a url needs a name beside it: vllm or openai")
        return self

    def endpoints(self, model: str) -> list[EndpointSettings]:
        """One for each replica. `model` is the recipe's."""
        connection = self.model_dump(include=set(Connection.model_fields))
        return [EndpointSettings(url=url, model=self.model or model, **connection) for url in self.url]
