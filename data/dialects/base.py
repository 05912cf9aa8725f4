"""What every dialect provides."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ..openai_format import message_to_openai, tool_to_openai
from ..trajectory import Message, ParsedTurn, Tool


class Dialect(ABC):
    name: str
    template: str
    """The Jinja chat template. It depends on the model's tokens, so it is there after `for_tokenizer`."""
    response_template: dict[str, Any] | None = None
    """For a dialect that transformers parses, its description of a reply."""
    builtin: bool = False
    """Our own templates are trusted, write a turn the same wherever it stands, and escape control tokens."""

    @abstractmethod
    def for_tokenizer(self, tokenizer: Any) -> "Dialect":
        """This dialect with its `template` fitted to a model's tokenizer."""

    @abstractmethod
    def parse(self, text: str, tools: Sequence[Tool] = ()) -> ParsedTurn:
        """Read one assistant turn, given without its end-of-turn token. Strict: nothing is repaired."""

    def arrange(self, messages: list[Message]) -> list[Message]:
        """The conversation in turns that this dialect can write."""
        return messages

    def template_message(self, message: Message) -> dict[str, Any]:
        return message_to_openai(message, object_arguments=True)

    def template_tool(self, tool: Tool) -> dict[str, Any]:
        return tool_to_openai(tool)

    def omits_text(self, message: Message) -> bool:
        """Whether the template leaves out some of what this turn says."""
        return False
