"""Preference pairs from the rollbacks in episode rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ...data.openai_format import from_row, message_from_openai
from ...data.pairs import message_key
from ...data.trajectory import PreferencePair
from ..episode import StopReason


def rollback_pairs(row: dict[str, Any]) -> Iterator[PreferencePair]:
    """Each withdrawn turn of a successful episode, against the turn that took its place after the same history.

    A truncated turn is left out: as data it would be given an end of turn that the model never wrote.
    """
    if not row.get("success"):
        return
    for conversation in [row, *(side for side in row.get("side_conversations") or () if side["kind"] != "attempt")]:
        if conversation.get("stop_reason") != StopReason.FINISHED or not conversation.get("rollbacks"):
            continue
        whole, seen = replace(from_row(conversation), task_id=row.get("task_id"), reward=None, metadata={}), set()
        for rollback in conversation["rollbacks"]:
            position, withdrawn = rollback["position"], message_from_openai(rollback["message"])
            history, kept = whole.messages[:position], whole.messages[position : position + 1]
            key = position, message_key(withdrawn)
            if rollback["reason"] != "truncated" and key not in seen and kept and kept[0].role == "assistant":
                seen.add(key)
                yield PreferencePair(
                    replace(whole, messages=history + kept), replace(whole, messages=[*history, withdrawn])
                )
