"""The tokenizer's own chat template, with TRL's description of how to parse its replies."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ..errors import UserError
from ..openai_format import call_from_openai, message_to_openai, tool_to_openai
from ..templating import renderer
from ..tokens import any_of, control_tokens, mark_as_text
from ..trajectory import Message, ParsedTurn, Tool, ToolCall
from .base import Dialect
from .builtin import SIGNATURE, Mirau, MiroThinker
from .parsing import COMMON_TAGS, split_thinking

_OTHERS = "Use the mirau or mirothinker dialect, which bring their own template."
_QUESTION = Message("user", ".")
_TOOL = Tool("probe_tool", ".", {"type": "object", "properties": {"key": {"type": "string", "description": "."}}})
# Some templates insist on an id of nine characters.
_CALL = Message("assistant", tool_calls=(ToolCall("probe_tool", {"key": "probe_value"}, "000000000"),))


class Native(Dialect):
    name = "native"

    def for_tokenizer(self, tokenizer: Any) -> Dialect:
        if not tokenizer.chat_template:
            raise UserError(f"This tokenizer has no chat template. {_OTHERS}")
        template = tokenizer.get_chat_template(tools=[tool_to_openai(_TOOL)])
        for exported in (Mirau, MiroThinker):
            if template.startswith(SIGNATURE.format(exported.name)):
                return exported().for_tokenizer(tokenizer)
        return _Fitted(tokenizer, template)

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedTurn:
        raise UserError("The native dialect needs the model's tokenizer to read a reply.")


class _Fitted(Native):
    def __init__(self, tokenizer: Any, template: str) -> None:
        self.template, self._tokenizer = template, tokenizer
        self._render = renderer(template, tokenizer.special_tokens_map)
        controls = control_tokens(tokenizer)
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        tags = [tag for tag in added if tag in COMMON_TAGS or (tag.startswith(("<", "[")) and tag in template)]
        self._controls, self._markup = any_of(controls), any_of(controls + tags)
        if _TOOL.name not in self._probe() or "probe_value" not in self._probe(_CALL):
            raise UserError(f"This model's own chat template ignores tools, so it cannot teach calls. {_OTHERS}")
        self._shows_reasoning = "PROBE" in self._probe(Message("assistant", ".", reasoning="PROBE"))
        self._shows_text_with_calls = "PROBE" in self._probe(replace(_CALL, content="PROBE"))

    def _probe(self, *turns: Message, prompt: bool = False) -> str:
        messages = [self._plain_message(message) for message in (_QUESTION, *turns)]
        return self._render(messages, [tool_to_openai(_TOOL)], prompt=prompt)

    @staticmethod
    def _plain_message(message: Message) -> dict[str, Any]:
        plain = message_to_openai(message, object_arguments=True)
        return plain if message.reasoning is None else plain | {"thinking": message.reasoning}

    def template_message(self, message: Message) -> dict[str, Any]:
        if message.reasoning and not self._shows_reasoning:
            inline = f"<think>\n{message.reasoning}\n</think>\n\n" + message.content
            message = replace(message, content=inline.rstrip("\n") if message.tool_calls else inline, reasoning=None)
        plain = self._plain_message(message)
        if message.role in ("user", "tool"):
            return mark_as_text(plain, self._markup)
        if message.tool_calls:
            plain["tool_calls"] = mark_as_text(plain["tool_calls"], self._markup)
        return mark_as_text(plain, self._controls)

    def template_tool(self, tool: Tool) -> dict[str, Any]:
        return mark_as_text(tool_to_openai(replace(tool, server=None, return_type=None)), self._markup)

    def omits_text(self, message: Message) -> bool:
        unwritten = message.content or (message.reasoning and not self._shows_reasoning)
        return bool(message.tool_calls and unwritten and not self._shows_text_with_calls)

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedTurn:
        grammar = self.response_template
        try:
            return ParsedTurn(self._read(text, tools, grammar))
        except (ValueError, TypeError, KeyError, RecursionError, UserError) as error:
            cause = str(error.__cause__ or error).partition("\n")[0][:200].rstrip(".")
            return ParsedTurn(Message("assistant", text), f"The tool call is malformed: {cause}.")

    def _read(self, text: str, tools: Sequence[Tool], grammar: dict[str, Any]) -> Message:
        opening, closing = _call_marker(grammar, "open"), _call_marker(grammar, "close")
        reasoning, _, rest = split_thinking(text, opening or "<tool_call>")
        prefix = self._prompt if reasoning is None else ""
        rest = (rest if reasoning is None else rest.lstrip("\n")) + self._end_of_turn
        # transformers would close a call that is still open when the text ends.
        opened = [found.end() for found in opening.finditer(rest)] if opening else []
        if opened and closing and not closing.search(rest, opened[-1]):
            raise ValueError("it is not closed")
        schemas = [tool_to_openai(tool) for tool in tools] or None
        parsed = self._tokenizer.parse_response(rest, grammar, prefix=prefix, tools=schemas) or {}
        calls = [_strict_call(call, position) for position, call in enumerate(parsed.get("tool_calls") or [])]
        content = (parsed.get("content") or "").removesuffix(self._end_of_turn)
        if "</tool_call>" in content:
            raise ValueError("</tool_call> closes nothing")
        if reasoning is None:
            reasoning = parsed.get("reasoning_content") or parsed.get("thinking")
        return Message("assistant", content, reasoning or None, tool_calls=tuple(calls))

    @cached_property
    def _prompt(self) -> str:
        return self._probe(prompt=True)

    @cached_property
    def _end_of_turn(self) -> str:
        return "".join(self._controls.findall(self._probe(Message("assistant", "PROBE")).rpartition("PROBE")[2])[:1])

    @cached_property
    def response_template(self) -> dict[str, Any]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """The tokenizer's own response template, TRL's for this chat template, or a common one that fits it."""
        if own := getattr(self._tokenizer, "response_template", None):
            return own
        from trl.chat_template_utils import add_response_schema, llama3_template, qwen3_template

        holder: Any = SimpleNamespace(chat_template=self.template)
        try:
            return add_response_schema(holder).response_template
        except ValueError:
            written = self._probe(_CALL).removeprefix(self._prompt)
            for grammar, opening in ((qwen3_template, "<tool_call>\n{"), (llama3_template, '", "parameters": {')):
                if opening in written and grammar["start_anchor"] in self._prompt:
                    return grammar
        raise UserError(f"Neither this tokenizer nor TRL says how to parse the calls of its chat template. {_OTHERS}")


def _call_marker(grammar: dict[str, Any], edge: str) -> re.Pattern[str] | None:
    """What stands at the `open` or `close` edge of a call, if anything does."""
    field = grammar["fields"].get("tool_calls", {})
    if pattern := field.get(f"{edge}_pattern"):
        return re.compile(pattern)
    literal = field.get(edge)
    return any_of([literal] if isinstance(literal, str) else literal) if literal else None


def _strict_call(given: dict[str, Any], position: int) -> ToolCall:
    function = given.get("function", given)
    if not isinstance(function, dict) or function.keys() - {"name", "arguments"}:
        raise ValueError('it must be an object with the keys "name" and "arguments"')
    if not isinstance(function.get("arguments") or {}, dict):
        raise ValueError("its arguments must be a JSON object")
    return replace(call_from_openai(function), id=str(position))
