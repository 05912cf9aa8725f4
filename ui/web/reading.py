"""Reading files that another process may be writing, into values that a response can hold."""

import json
from pathlib import Path
from typing import Any

from ...data.errors import UserError

Signature = tuple[int, int, int]


class NotFound(UserError):
    pass


def signature(file: Path) -> Signature | None:
    """Changes whenever the file does. None if it is gone."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def parse_object(text: bytes) -> dict[str, Any] | None:
    """None for anything but a whole JSON object. NaN and Infinity become strings, so that they can be shown."""
    try:
        value = json.loads(text, parse_constant=str)
        if not isinstance(value, dict):
            return None
        return sendable(value) if b"\\ud" in text.lower() else value
    except (ValueError, RecursionError):
        return None


def sendable(value: Any) -> Any:
    """Half of a surrogate pair has no UTF-8, so it becomes a question mark."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace"), parse_constant=str)


def preview(text: str) -> str:
    return " ".join(text[:400].split())[:160]
