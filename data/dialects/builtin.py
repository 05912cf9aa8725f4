"""The mirau and MiroThinker dialects: our templates, written in the model's own turn tokens."""

import json
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from ..errors import UserError
from ..tokens import control_tokens
from ..trajectory import Message, ParsedTurn, Tool, match_results
from . import mirau, mirothinker
from .base import Dialect

# By the token that gives each away: ChatML, and Llama 3.
FRAMES = {
    "<|im_start|>": {"begin": "", "turn_open": "<|im_start|>", "role_close": "\n", "turn_close": "<|im_end|>\n"},
    "<|start_header_id|>": {
        "begin": "<|begin_of_text|>",
        "turn_open": "<|start_header_id|>",
        "role_close": "<|end_header_id|>\n\n",
        "turn_close": "<|eot_id|>",
    },
}
SIGNATURE = "{{#- The {} dialect of tooltune. #}}\n"


class BuiltinDialect(Dialect):
    builtin = True
    tags: ClassVar[Sequence[str]]
    constants: ClassVar[dict[str, Any]]

    def for_tokenizer(self, tokenizer: Any) -> Dialect:
        controls = [token for token in control_tokens(tokenizer) if token.startswith("<")]
        frame = next((frame for token, frame in FRAMES.items() if token in controls), None)
        if frame is None:
            raise UserError(
                f"The {self.name} dialect needs ChatML or Llama 3 turn tokens, and this tokenizer has neither. "
                "Use the native dialect."
            )
        controls = [token for token in controls if token not in self.tags]
        values = {**frame, **self.constants, "control_tokens": controls}
        lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n" for name, value in values.items()]
        lines.append(f"{{%- set delimiters = control_tokens + {json.dumps(self.tags)} %}}\n")
        for part in ("macros", self.name):
            lines.append(Path(__file__).with_name(f"{part}.jinja").read_text(encoding="utf-8"))
        fitted = copy(self)
        fitted.template = SIGNATURE.format(self.name) + "".join(lines)
        return fitted


class Mirau(BuiltinDialect):
    name = "mirau"
    tags = mirau.TAGS
    default_system = "You are a capable agent. Use tools when they help."
    constants: ClassVar = {
        "default_system": default_system,
        "mid_thinking": mirau.MID_THINKING,
        "complex_thinking": mirau.COMPLEX_THINKING,
    }

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedTurn:
        return mirau.parse(text)


class MiroThinker(BuiltinDialect):
    name = "mirothinker"
    tags = mirothinker.TAGS
    constants: ClassVar = {"default_server": mirothinker.DEFAULT_SERVER}

    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedTurn:
        return mirothinker.parse(text)

    def arrange(self, messages: list[Message]) -> list[Message]:
        """Parallel calls become one turn each, followed by its own result."""
        if all(len(message.tool_calls) < 2 for message in messages):
            return messages
        matches = match_results(messages)
        moved = {call: index for index, call in matches.items() if len(messages[call[0]].tool_calls) > 1}
        arranged = []
        for index, message in enumerate(messages):
            if len(message.tool_calls) > 1:
                for position, call in enumerate(message.tool_calls):
                    turn = Message("assistant", train=message.train) if position else message
                    arranged.append(replace(turn, tool_calls=(call,)))
                    if (index, position) in moved:
                        arranged.append(messages[moved[index, position]])
            elif matches.get(index) not in moved:
                arranged.append(message)
        return arranged
