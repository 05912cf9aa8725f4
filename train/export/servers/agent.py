"""An export's dialect and defaults, as a server's plugin reads them."""

import json
from pathlib import Path
from typing import Any

from ....data.chat_format import ChatFormat
from ....data.trajectory import Message, Trajectory

AGENT_FILE = "tooltune.json"
"""In an export: the dialect, and the system prompt and template variables that training used."""
PLUGIN_NAME = "tooltune"


def open_export(folder: Path) -> tuple[ChatFormat, dict[str, Any]]:
    agent = json.loads((folder / AGENT_FILE).read_bytes())
    return ChatFormat.load(str(folder), agent["dialect"]), agent


def with_defaults(history: Trajectory, agent: dict[str, Any]) -> Trajectory:
    messages = history.messages
    if agent["system_prompt"] is not None and not (messages and messages[0].role == "system"):
        messages = [Message("system", agent["system_prompt"]), *messages]
    return Trajectory(messages, history.tools, agent["variables"] | history.variables)
