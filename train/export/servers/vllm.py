"""vLLM's tool and reasoning parsers for an export's dialect. Written against vLLM 0.36."""
# pyright: reportMissingImports=false

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)
from vllm.reasoning import ReasoningParser, ReasoningParserManager
from vllm.tool_parsers import ToolParser, ToolParserManager

from ....data.chat_format import ChatFormat
from ....data.trajectory import Message, Tool
from ....data.turn_text import TurnStream, markup_of, present_turn
from .agent import PLUGIN_NAME, open_export


def register(folder: Path) -> None:
    chat, _ = open_export(folder)
    for manager, parser in ((ToolParserManager, _Calls), (ReasoningParserManager, _Reasoning)):
        bound = type(parser.__name__, (parser,), {"chat": chat, "markup": markup_of(chat)})
        manager.register_module(name=PLUGIN_NAME, module=bound)


class _Calls(ToolParser):
    """vLLM makes one for each reply."""

    chat: ChatFormat
    markup: Any
    # Otherwise a forced `tool_choice` would make the model write vLLM's JSON, which it was never trained on.
    supports_required_and_named = False

    def __init__(self, tokenizer: Any, tools: Any = None) -> None:
        super().__init__(tokenizer, tools)
        self._unsent: dict[str, str] = {}
        self._stream = TurnStream(self.markup, self._collect, thinking=False)

    def extract_tool_calls(self, model_output: str, request: Any) -> ExtractedToolCallInformation:
        message = self._read(model_output)
        calls = [ToolCall(function=FunctionCall(**function)) for function in _functions(message)]
        content = message.content or None if calls else model_output
        return ExtractedToolCallInformation(tools_called=bool(calls), tool_calls=calls, content=content)

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: Any,
    ) -> DeltaMessage | None:
        self._stream.add(delta_text)
        calls = []
        # vLLM does not say which piece is the last.
        limit = getattr(request, "max_completion_tokens", None) or getattr(request, "max_tokens", None)
        if self.chat.stop_ids.intersection(delta_token_ids) or len(current_token_ids) == limit:
            message = self._read(current_text)
            self._stream.finish(message)
            calls = [
                DeltaToolCall(
                    index=index, id=f"call_{uuid4().hex}", type="function", function=DeltaFunctionCall(**given)
                )
                for index, given in enumerate(_functions(message))
            ]
        texts, self._unsent = self._unsent, {}
        if not texts and not calls:
            return None
        return DeltaMessage(content=texts.get("content"), reasoning=texts.get("reasoning_content"), tool_calls=calls)

    def _collect(self, field: str, text: str) -> None:
        self._unsent[field] = self._unsent.get(field, "") + text

    def _read(self, text: str) -> Message:
        # vLLM asks only when tools were offered, and these dialects need no schema to read a call.
        return present_turn(self.chat, text, [Tool("")], thinking=False).message


class _Reasoning(ReasoningParser):
    """Splits whole replies. Thinking is optional, so streams go straight to `_Calls`, which splits those."""

    chat: ChatFormat

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        if request.tool_choice == "none":
            return None, model_output
        message = present_turn(self.chat, model_output, [], thinking=False).message
        return message.reasoning, message.content

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        return True

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return input_ids

    def extract_reasoning_streaming(self, previous_text: str, current_text: str, delta_text: str, *_: Any) -> Any:
        return DeltaMessage(content=delta_text)


def _functions(message: Message) -> list[dict[str, str]]:
    return [
        {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)} for call in message.tool_calls
    ]
