"""A stand-in for how vLLM 0.36 loads parser plugins and calls them, following `vllm/parser/abstract_parser.py`."""

import runpy
import sys
from abc import ABC, abstractmethod
from types import SimpleNamespace
from typing import Literal
from uuid import uuid4

from pydantic import BaseModel, Field


class Strict(BaseModel, extra="forbid"):
    pass


class FunctionCall(Strict):
    name: str
    arguments: str


class ToolCall(Strict):
    id: str = Field(default_factory=lambda: uuid4().hex)
    type: Literal["function"] = "function"
    function: FunctionCall


class DeltaFunctionCall(Strict):
    name: str | None = None
    arguments: str | None = None


class DeltaToolCall(Strict):
    id: str | None = None
    type: Literal["function"] | None = None
    index: int
    function: DeltaFunctionCall | None = None


class ExtractedToolCallInformation(Strict):
    tools_called: bool
    tool_calls: list[ToolCall]
    content: str | None = None


class DeltaMessage(Strict):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[DeltaToolCall] = []


class ToolParser:
    def __init__(self, tokenizer, tools=None):
        self.model_tokenizer = tokenizer


class ReasoningParser(ABC):
    def __init__(self, tokenizer, *args, **kwargs):
        self.model_tokenizer = tokenizer

    @abstractmethod
    def is_reasoning_end(self, input_ids): ...

    @abstractmethod
    def extract_content_ids(self, input_ids): ...

    @abstractmethod
    def extract_reasoning(self, model_output, request): ...

    @abstractmethod
    def extract_reasoning_streaming(self, *pieces): ...


class Manager:
    def __init__(self, kind):
        self.kind, self.parsers = kind, {}

    def register_module(self, name=None, force=True, module=None):
        assert issubclass(module, self.kind)
        self.parsers[name] = module


class Server:
    def __init__(self, plugin, name, monkeypatch):
        tools, reasoning = Manager(ToolParser), Manager(ReasoningParser)
        modules = {
            "vllm.entrypoints.generate.base.protocol": sys.modules[__name__],
            "vllm.tool_parsers": SimpleNamespace(ToolParser=ToolParser, ToolParserManager=tools),
            "vllm.reasoning": SimpleNamespace(ReasoningParser=ReasoningParser, ReasoningParserManager=reasoning),
        }
        for module_name, module in modules.items():
            monkeypatch.setitem(sys.modules, module_name, module)
        monkeypatch.setattr(sys, "path", [*sys.path])
        try:
            runpy.run_path(str(plugin))
        finally:
            for carried in [module for module in sys.modules if module.startswith("tooltune_runtime")]:
                del sys.modules[carried]
        self._tools, self._reasoning = tools.parsers[name], reasoning.parsers[name]

    def parse(self, text, request):
        """Reasoning, content and calls of a whole reply."""
        reasoning, content = self._reasoning(None, model_config=None).extract_reasoning(text, request)
        if request.tool_choice != "none":
            found = self._tools(None, []).extract_tool_calls(content or "", request=request)
            if found.tools_called:
                return reasoning, found.content, [call.function for call in found.tool_calls]
        return reasoning, content, []

    def stream(self, pieces, request):
        """The deltas for (text, token ids) pieces. A stop token has an id and no text."""
        assert self._reasoning(None, model_config=None).is_reasoning_end([1, 2, 3]), "only the tool phase is modelled"
        parser, text, ids = self._tools(None, []), "", []
        for new_text, new_ids in pieces:
            arguments = (text, text + new_text, new_text, ids, ids + new_ids, new_ids, request)
            if delta := parser.extract_tool_calls_streaming(*arguments):
                yield delta
            text, ids = text + new_text, ids + new_ids
