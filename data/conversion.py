"""Writes trajectories and pairs as JSON Lines, in the layouts that other trainers read."""

import json
from collections.abc import Callable, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any, Literal
from uuid import uuid4

from .errors import UserError
from .openai_format import pair_to_row, to_row
from .trajectory import Message, PreferencePair, Trajectory, match_results

Format = Literal["openai", "ms-swift", "sharegpt"]
Fields = dict[str, Any]


def convert(item: Trajectory | PreferencePair, to: Format) -> Fields:
    is_pair = isinstance(item, PreferencePair)
    row = pair_to_row(item) if is_pair else to_row(item)
    if to == "openai":
        return row
    # As text, because Arrow would pad every schema with the keys of the others.
    row |= {key: _json(row[key]) for key in ("tools", "rejected_tools") if row.get(key)}
    rest = {key: value for key, value in row.items() if key not in ("messages", "chosen", "rejected")}
    write: Callable[[Trajectory], list[Fields]] = _swift_turns if to == "ms-swift" else _sharegpt_turns
    if not is_pair:
        return {"messages" if to == "ms-swift" else "conversations": write(item), **rest}
    chosen, rejected = write(item.chosen), write(item.rejected)
    if to == "ms-swift":
        return {"messages": chosen, "rejected_messages": rejected, **rest}
    if chosen[:-1] != rejected[:-1]:
        raise UserError("A ShareGPT pair may differ in its last turn only. Convert this one to openai or ms-swift.")
    return {"conversations": chosen[:-1], "chosen": chosen[-1], "rejected": rejected[-1], **rest}


def write_rows(output: Path, rows: Iterable[Fields]) -> int:
    """JSON Lines, or one list for a `.json` file. The file appears whole or not at all. Returns the row count."""
    if output.exists() and not output.is_file():
        raise UserError(f"{output} is not a regular file.")
    if output.suffix.lower() in (".parquet", ".csv", ".tsv", ".gz"):
        raise UserError(f"The output is JSON: name it .jsonl or .json, not {output.suffix}.")
    output.parent.mkdir(parents=True, exist_ok=True)
    partial = output.with_name(f".{output.name}.{uuid4().hex}")
    opening, between, closing = ("[\n", ",\n", "\n]\n") if output.suffix.lower() == ".json" else ("", "\n", "\n")
    written = 0
    try:
        # Half a surrogate pair can only stand inside a string, where its backslash form is JSON too.
        with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as stream:
            for row in rows:
                stream.write((between if written else opening) + _json(row))
                written += 1
            stream.write(closing)
        if written:
            partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return written


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _in_call_order(messages: list[Message]) -> list[Message]:
    """These layouts have no call ids, so a result is known by its place."""
    matches = match_results(messages)
    ordered = []
    for is_result, group in groupby(range(len(messages)), key=lambda index: index in matches):
        ordered += sorted(group, key=matches.__getitem__ if is_result else None)
    return [messages[index] for index in ordered]


def _text(message: Message) -> str:
    thinking = f"<think>\n{message.reasoning}\n</think>\n\n" if message.reasoning else ""
    return thinking + message.content


def _calls(message: Message) -> list[Fields]:
    return [
        {"name": call.name, "arguments": call.arguments} | ({"server": call.server} if call.server else {})
        for call in message.tool_calls
    ]


def _flags(message: Message) -> Fields:
    """Keys that other trainers ignore, apart from ms-swift's `loss`, and that tooltune reads back."""
    flags = {"think_type": message.think_type, "is_error": message.is_error}
    return {key: value for key, value in flags.items() if value} | ({} if message.train else {"loss": False})


def _swift_turns(trajectory: Trajectory) -> list[Fields]:
    turns = []
    for message in _in_call_order(trajectory.messages):
        if _text(message) or not message.tool_calls:
            role = "tool_response" if message.role == "tool" else message.role
            turns.append({"role": role, "content": _text(message), **_flags(message)})
        turns += [{"role": "tool_call", "content": _json(call), **_flags(message)} for call in _calls(message)]
    return turns


def _sharegpt_turns(trajectory: Trajectory) -> list[Fields]:
    """LLaMA-Factory wants the sides to alternate, so parallel calls share one turn and their results another."""
    speakers = {"system": "system", "user": "human", "assistant": "gpt"}
    turns = []
    for is_result, group in groupby(_in_call_order(trajectory.messages), key=lambda message: message.role == "tool"):
        messages = list(group)
        if is_result:
            results = [message.content for message in messages]
            value = results[0] if len(results) == 1 else _json(results)
            turns.append({"from": "observation", "value": value, **(_flags(messages[0]) if len(results) == 1 else {})})
            continue
        for message in messages:
            speaker, value = speakers[message.role], _text(message)
            if calls := _calls(message):
                written = _json(calls[0] if len(calls) == 1 else calls)
                speaker = "function_call"
                value += f"\n<tool_call>\n{written}\n</tool_call>" if message.content else written
            turns.append({"from": speaker, "value": value, **_flags(message)})
    return turns
