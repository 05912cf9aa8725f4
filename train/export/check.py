"""Reopen an export with the stock libraries, and compare it with what was trained."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from ...data.chat_format import ChatFormat
from ...data.errors import UserError
from ...data.openai_format import tool_to_openai
from ...data.trajectory import Message, Tool, ToolCall, Trajectory
from ...model.loading import attach_adapter
from .servers.agent import with_defaults
from .source import Source, read_json

_PROBE_TOKENS = 48
_TOOL = Tool("add", "Add two numbers.", {"type": "object", "properties": {"a": {"type": "integer"}}})
_TURNS = [
    Message("user", "What is 2 + 3?"),
    Message("assistant", tool_calls=(ToolCall("add", {"a": 2, "b": 3}, "000000000"),)),
    Message("tool", "5", tool_call_id="000000000"),
]


def load_tokenizer(source: Source) -> Any:
    return _load(AutoTokenizer, source.model, trust_remote_code=source.trust_remote_code)


def load_stored(model: str, trust_remote_code: bool, dtype: torch.dtype | str = "auto") -> Any:
    """In their stored dtype, weights stay mapped from disk and take no memory of their own."""
    return _load(AutoModelForCausalLM, model, dtype=dtype, trust_remote_code=trust_remote_code)


def _load(kind: Any, model: str, **options: Any) -> Any:
    transformers_logging.disable_progress_bar()
    try:
        return kind.from_pretrained(model, **options)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(f"Cannot load the model '{model}': {error}\nIf it has moved, name it with --model.") from None


class Reference:
    """The logits of the trained adapter, loaded as training loads it, on a short tool conversation."""

    def __init__(self, source: Source, chat: ChatFormat) -> None:
        self._source, self._chat = source, chat
        self._prompt = chat.prompt(with_defaults(Trajectory(_TURNS, [_TOOL]), source.agent))
        base = load_stored(source.model, source.trust_remote_code)
        untrained = self._logits(base)
        self._trained = self._logits(attach_adapter(base, str(source.adapter), trainable=False))
        self.effect = _distance(self._trained, untrained)
        """How far training moved the logits: the root mean square."""
        if not self._trained.isfinite().all():
            raise UserError(f"The adapter {source.adapter} gives NaN or infinite logits. Export an earlier checkpoint.")
        if self.effect < 1e-5:
            raise UserError(f"The adapter {source.adapter} changes nothing: its logits are the base model's.")

    def error_of(self, folder: Path) -> float:
        """How far the export's logits are from the trained ones, in the same measure as `effect`."""
        trust = self._source.trust_remote_code
        if config := read_json(folder / "adapter_config.json"):
            model = PeftModel.from_pretrained(
                load_stored(config["base_model_name_or_path"], trust), folder, torch_device="cpu"
            )
        else:
            model = load_stored(str(folder), trust)
        return _distance(self._logits(model), self._trained)

    def check_prompt(self, folder: Path) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=self._source.trust_remote_code)
        messages = [self._chat.dialect.template_message(message) for message in _TURNS]
        served = tokenizer.apply_chat_template(
            messages, tools=[tool_to_openai(_TOOL)], add_generation_prompt=True, return_dict=False
        )
        if served != self._prompt:
            raise UserError("The exported tokenizer and template give other tokens than training did.")

    @torch.no_grad()
    def _logits(self, model: nn.Module) -> Tensor:
        with _WeightsInFloat32():
            logits = model.eval()(input_ids=torch.tensor([self._prompt[-_PROBE_TOKENS:]]), use_cache=False).logits
        # A shift of all the logits changes no probability.
        return logits - logits.mean(-1, keepdim=True)


class _WeightsInFloat32(TorchFunctionMode):
    """Widens each weight only while it is used: float32's precision without a float32 copy of the model."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, _widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(weight: Tensor) -> Tensor:
    return weight.float() if weight.is_floating_point() else weight


def _distance(first: Tensor, second: Tensor) -> float:
    return (first - second).square().mean().sqrt().item()
