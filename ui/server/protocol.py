"""The requests that the server takes. What it cannot honour is refused, since ignoring it would change the answer."""

from random import getrandbits
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from ...rollout.engines.base import Sampling


class SamplingRequest(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    # Each with the values that mean "off".
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "top_k": (0, -1),
        "min_p": (0,),
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "logit_bias": ({},),
        "min_tokens": (0,),
        "structured_outputs": (),
        "response_format": ({"type": "text"},),
    }

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key, off in cls.unsupported.items():
            if key in given and given[key] not in off:
                raise ValueError(f"This server does not support {key}={given[key]!r:.60} here. Leave it out.")
        return given

    def sampling(self, defaults: dict[str, float], max_tokens: int, stop_ids: frozenset[int]) -> Sampling:
        values = defaults | self.model_dump(include={"temperature", "top_p", "repetition_penalty"}, exclude_none=True)
        # Smaller values would give NaN, which fails the whole batch, and the choice is greedy long before.
        if values.get("temperature", 1) < 1e-5 or values.get("top_p", 1) < 1e-9:
            values["temperature"] = 0
        return Sampling(max_tokens, stop_ids, seed=getrandbits(63) if self.seed is None else self.seed, **values)


class ChatRequest(SamplingRequest):
    unsupported: ClassVar = SamplingRequest.unsupported | {
        "tool_choice": ("auto", "none"),
        "logprobs": (False,),
        "functions": ([],),
        "stop_token_ids": ([],),
        "ignore_eos": (False,),
        "continue_final_message": (False,),
        "add_generation_prompt": (True,),
    }

    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    max_completion_tokens: int | None = Field(None, ge=1)
    n: int = Field(1, ge=1, le=64)
    stop: list[Annotated[str, Field(min_length=1, max_length=1000)]] = Field([], max_length=16)
    stream: bool = False
    stream_options: dict[str, Any] = {}

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class TokenRequest(SamplingRequest):
    """vLLM's completion request, as far as rollouts use it."""

    unsupported: ClassVar = SamplingRequest.unsupported | {
        "stream": (False,),
        "echo": (False,),
        "n": (1,),
        "stop": ([],),
        "logprobs": (0,),
        "prompt_logprobs": (),
    }

    prompt: list[NonNegativeInt] = Field(min_length=1, fail_fast=True)
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    @field_validator("prompt", mode="before")
    @classmethod
    def _refuse_text(cls, given: Any) -> Any:
        if isinstance(given, str):
            raise ValueError("must be a list of token ids. Send text to /v1/chat/completions.")
        return given


class UnloadRequest(BaseModel):
    lora_name: str = Field(min_length=1, max_length=256)


class LoadRequest(UnloadRequest):
    lora_path: str = Field(min_length=1, max_length=4096)
    load_inplace: bool = False
