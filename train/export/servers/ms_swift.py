"""Has ms-swift build prompts and read calls with the code that training used, on any of its backends."""
# pyright: reportMissingImports=false

from dataclasses import asdict, replace
from pathlib import Path
from threading import Lock
from typing import Any

from swift.agent_template import agent_template_map
from swift.infer_engine.protocol import ChatCompletionRequest, Function, InferRequest
from swift.model import ModelMeta, register_model
from swift.template import StdTemplateInputs, Template, TemplateMeta, register_template

from ....data.chat_format import ChatFormat
from ....data.openai_format import from_row, tools_from_openai
from ....data.trajectory import Message, Tool
from .agent import PLUGIN_NAME, open_export, with_defaults


def register(folder: Path) -> None:
    chat, agent = open_export(folder)
    # ms-swift encodes in threads, and ChatFormat's cache wants one at a time.
    encoding = Lock()

    class Prompts(Template):
        def encode(self, inputs: Any, return_template_inputs: bool = False, **options: Any) -> dict[str, Any]:
            if self.is_training:
                raise ValueError("The tooltune template is for serving only.")
            if not self.use_chat_template:
                return super().encode(inputs, return_template_inputs, **options)
            row = asdict(inputs) if isinstance(inputs, InferRequest) else inputs
            history = with_defaults(from_row(row), agent)
            history.messages = [_without_markup(chat, message, history.tools) for message in history.messages]
            with encoding:
                encoded: dict[str, Any] = {"input_ids": chat.prompt(history)}
            if return_template_inputs:
                encoded["template_inputs"] = StdTemplateInputs(row["messages"], tools=row.get("tools"))
            return encoded

    class Calls:
        supports_tool_schema = True

        def get_toolcall(self, response: str, tools: Any = None) -> list[Function]:
            calls = chat.dialect.parse(response, tools_from_openai(tools)).message.tool_calls if tools else ()
            return [Function(call.name, call.arguments) for call in calls]

    agent_template_map[PLUGIN_NAME] = Calls
    register_template(
        TemplateMeta(
            PLUGIN_NAME,
            prefix=[],
            prompt=["{{QUERY}}"],
            chat_sep=[],
            suffix=[[chat.end_of_turn_id]],
            stop_words=[[token] for token in sorted(chat.stop_ids)],
            template_cls=Prompts,
            agent_template=PLUGIN_NAME,
        )
    )
    # ms-swift cannot tell the type of a model that it does not know by name. This one loads any causal model.
    register_model(ModelMeta(PLUGIN_NAME, [], template=PLUGIN_NAME))
    # The search for images fails on `"content": null`, which is how OpenAI clients send a call back.
    ChatCompletionRequest.convert_to_base64 = lambda _: None


def _without_markup(chat: ChatFormat, message: Message, tools: list[Tool]) -> Message:
    """ms-swift returns calls both parsed and inside `content`, and clients send both back."""
    written = chat.dialect.parse(message.content, tools).message if message.tool_calls else message
    return replace(written, tool_calls=message.tool_calls) if written.tool_calls else message
