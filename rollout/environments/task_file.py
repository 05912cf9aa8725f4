"""Tasks from JSON Lines, CSV, Parquet or the Hub."""

from dataclasses import replace
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator

from ...data.errors import UserError
from ...data.files import RowError, read_rows
from ...data.openai_format import message_from_openai
from ...data.settings import validate
from ...data.trajectory import Message
from ...data.values import decoded
from ..environment import Task


def _inside_folder(path: str) -> str:
    plain = PurePosixPath(path)
    if not plain.parts or plain.is_absolute() or ".." in plain.parts:
        raise ValueError("must be a relative path inside the working folder")
    return str(plain)


RelativePath = Annotated[str, AfterValidator(_inside_folder)]
PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
STRUCTURED_COLUMNS: dict[str, Any] = {
    "files": dict[RelativePath, str],
    "expected_files": dict[RelativePath, str],
    "removed_files": list[RelativePath],
    "initial_state": dict[str, Any],
    "expected_state": dict[str, Any],
    "user_turns": list[str],
    "messages": list[Any],
}
"""In CSV, these cells hold JSON."""
KNOWN_COLUMNS = {*PROMPT_COLUMNS, *STRUCTURED_COLUMNS, "id", "answer", "tests", "tools", "expected_calls", "solution"}


def read_tasks(source: str, id_prefix: str) -> list[Task]:
    """Rows without an `id` are numbered after `id_prefix`."""
    tasks: dict[str, Task] = {}
    for row in read_rows(source):
        try:
            task = _task_of(row.data, f"{id_prefix}-{len(tasks) + 1}")
            if tasks.setdefault(task.id, task) is not task:
                raise UserError(f"The id '{task.id}' is used twice.")
        except UserError as error:
            raise RowError(row.file, row.number, str(error)) from None
    if not tasks:
        raise UserError(f"{source} holds no tasks.")
    return list(tasks.values())


def _task_of(row: dict[str, Any], default_id: str) -> Task:
    data = {}
    for name, value in row.items():
        if (known := name.strip().lower().replace(" ", "_")) not in KNOWN_COLUMNS:
            data[name] = value
        elif value is not None and not (isinstance(value, str) and not value.strip()):
            data[known] = value
    for name in STRUCTURED_COLUMNS.keys() & data.keys():
        data[name] = validate(STRUCTURED_COLUMNS[name], decoded(data[name], f"`{name}`"), f"`{name}`")
    if (column := next((name for name in PROMPT_COLUMNS if name in data), None)) is None:
        raise UserError(f"Its `prompt` (or `question`, `problem`, `messages`) is missing or empty: {row!r:.200}")
    prompt = _prompt_of(data.pop(column))
    files = {path: text.encode() for path, text in data.pop("files", {}).items()}
    return Task(str(data.pop("id", default_id)).strip(), prompt, data.pop("answer", None), data, files)


def _prompt_of(given: Any) -> str | list[Message]:
    if isinstance(given, str):
        return given
    if not isinstance(given, list) or not given:
        raise UserError(f"The prompt must be a text or a list of messages, not {given!r:.60}.")
    messages = [message_from_openai(message) for message in given]
    if messages[-1].role not in ("user", "tool"):
        raise UserError("The messages must end with the user or a tool, where the model is to go on.")
    return [replace(message, train=False) if message.role == "assistant" else message for message in messages]
