"""Recognises a row's layout and reads it."""

from collections.abc import Mapping
from typing import Any

from ..openai_format import from_row
from ..trajectory import PreferencePair, Trajectory


def read_layout(row: dict[str, Any], columns: Mapping[str, str]) -> Trajectory | PreferencePair:
    if "chosen" not in row:
        return from_row(row)
    shared = {key: value for key, value in row.items() if key != "chosen" and not key.startswith("rejected")}
    return PreferencePair(*(from_row(shared | {"messages": row[side]}) for side in ("chosen", "rejected")))
