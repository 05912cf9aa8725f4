"""Tokenizers with real chat templates, and small conversations, for the data tests."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from support.models import CHATML, tiny_tokenizer
from tooltune.data.chat_format import ChatFormat
from tooltune.data.dialects import load_dialect
from tooltune.data.openai_format import message_to_openai, to_row, tool_to_openai
from tooltune.data.segment import turn_spans
from tooltune.data.trajectory import Message, Tool, ToolCall, Trajectory

LLAMA_TOKENS = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<|eom_id|>"]
QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
# A dialect, and the stock template of the tokenizer that it runs on.
FORMATS = [
    ("mirau", "qwen2_5"),
    ("mirau", "llama3_1"),
    ("mirothinker", "qwen3"),
    ("native", "qwen2_5"),
    ("native", "qwen3"),
    ("native", "llama3_1"),
]
WEATHER = Tool(
    "weather", "Today's weather.", {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
)


def stock_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    description = json.loads(tiny_tokenizer().backend_tokenizer.to_str())
    is_llama = template.startswith("llama")
    if is_llama:
        description["added_tokens"] = []
    backend = Tokenizer.from_str(json.dumps(description))
    if is_llama:
        backend.add_special_tokens(LLAMA_TOKENS)
    else:
        backend.add_tokens(QWEN_TAGS)
    named = {"bos_token": "<|begin_of_text|>", "eos_token": "<|eot_id|>"} if is_llama else {"eos_token": "<|im_end|>"}
    text = CHATML if template == "chatml" else stock_template(template)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=text, **named)


@cache
def chat_format(dialect="mirau", template="qwen2_5"):
    return ChatFormat(tokenizer_for(template), load_dialect(dialect))


def served_ids(chat, trajectory, messages, *, prompt=False):
    """What transformers makes of the conversation with the exported template."""
    return chat.tokenizer.apply_chat_template(
        [message_to_openai(message, object_arguments=True) for message in messages],
        tools=[tool_to_openai(tool) for tool in trajectory.tools] or None,
        chat_template=chat.chat_template,
        add_generation_prompt=prompt,
        return_dict=False,
        **trajectory.variables,
    )


def trained_texts(chat, segments):
    return [chat.tokenizer.decode(s.ids[start:end]) for s in segments for start, end in turn_spans(s)]


def call(city="Oslo", id=None, content="", reasoning=None):
    return Message("assistant", content, reasoning, tool_calls=(ToolCall("weather", {"city": city}, id),))


def episode(city="Oslo", result="rain", answer="It rains.", **fields):
    messages = [
        Message("user", f"Weather in {city}?"),
        call(city),
        Message("tool", result),
        Message("assistant", answer),
    ]
    return Trajectory(messages, [WEATHER], **fields)


def write_jsonl(path, rows):
    lines = [json.dumps(to_row(row) if isinstance(row, Trajectory) else row) + "\n" for row in rows]
    path.write_text("".join(lines), encoding="utf-8")
    return str(path)
