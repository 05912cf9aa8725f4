import json
import re
from pathlib import Path

import yaml

from support.conversations import WEATHER, chat_format, trained_texts
from tooltune.data.dataset import DatasetSettings
from tooltune.data.openai_format import from_row


def examples(page, language=""):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    return [body for kind, body in re.findall(r"```(\w*)\n(.*?)\n```", text, re.DOTALL) if kind == language]


def test_the_documented_row_renders_as_the_dialects_page_shows():
    trajectory = from_row(json.loads(examples("data.md", "json")[0]))
    trajectory.tools = [WEATHER]
    whole_in_mirau, turn_in_mirothinker = examples("dialects.md")
    chat = chat_format("mirau")
    assert chat.tokenizer.decode(chat.segments(trajectory)[0].ids) == whole_in_mirau
    chat = chat_format("mirothinker")
    assert trained_texts(chat, chat.segments(trajectory))[0] == turn_in_mirothinker + "<|im_end|>"


def test_the_documented_blocks_are_valid():
    blocks = [DatasetSettings.model_validate(yaml.safe_load(text)["dataset"]) for text in examples("data.md", "yaml")]
    assert [len(block.sources) for block in blocks] == [1, 2]
