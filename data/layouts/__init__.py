"""Recognises a row's layout from its columns, and reads it."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError, suggest
from ..openai_format import from_row, with_row_fields
from ..trajectory import PreferencePair, Tool, Trajectory
from ..values import decoded, text_of
from .glaive import lift_glaive, split_chat
from .markup import lift_markup
from .messages import read_messages, role_of
from .tool_lists import lift_tool_list
from .toolace import lift_toolace

Fields = dict[str, Any]

_CONVERSATIONS = ("messages", "conversations", "conversation", "traj", "history", "trajectory", "chat", "input")
_PROMPTS = ("prompt", "query", "instruction", "question")
_RESPONSES = ("response", "completion", "output")
_NULLABLE = ("rejected_reward", "rejected_task_id", "rejected_metadata", "rejected_chat_template_kwargs")
_OTHER_NAMES = {
    "functions": "tools",
    "system_prompt": "system",
    "preferred_output": "chosen",
    "non_preferred_output": "rejected",
}


def read_layout(row: Fields, columns: Mapping[str, str], tools: Sequence[Tool]) -> list[Trajectory | PreferencePair]:
    """The row's trajectory or pair, then the sessions of any sub-agents. `tools` serve where it has none."""
    fields = _renamed(row, columns)
    if "main_agent_message_history" in fields:
        return list(_mirothinker_log(fields, tools))
    if fields.keys() & {"rejected", "rejected_response", "rejected_messages"}:
        return [_pair(fields, tools)]
    if isinstance(fields.get("chosen"), str | list | dict):
        raise UserError("It has 'chosen' but no 'rejected'.")
    return [_trajectory(_conversation(fields), fields, tools)]


def _renamed(row: Fields, columns: Mapping[str, str]) -> Fields:
    for theirs in columns.values():
        if theirs not in row:
            raise UserError(f"It has no column '{theirs}'. {suggest(theirs, row)}")
    fields: Fields = {key: value for key, value in row.items() if key not in columns.values()}
    fields |= {ours: row[theirs] for ours, theirs in columns.items()}
    # Tables give every row every column, so an empty one says nothing about the layout.
    fields = {key: value for key, value in fields.items() if value is not None or key in _NULLABLE}
    if isinstance(fields.get("input"), dict) and "messages" in fields["input"]:  # OpenAI's preference files
        fields.update(fields.pop("input") or {})
    for other, ours in _OTHER_NAMES.items():
        if other in fields and not fields.get(ours):
            fields[ours] = fields.pop(other)
    if isinstance(verdict := fields.get("label", fields.get("kto_tag")), bool):
        fields = {"success": verdict, "reward": float(verdict)} | fields
    return fields


def _conversation(fields: Fields) -> list[Any]:
    """Takes a row's messages out of its fields, still as they were written."""
    messages = _take_messages(fields)
    if messages is None:
        if not (messages := _take_prompt(fields)):
            raise _unrecognised(fields)
        if "answers" in fields:
            return [*messages, {"role": "assistant", "tool_calls": fields.pop("answers")}]
        if not any(fields.get(key, "") != "" for key in _RESPONSES):
            raise UserError(
                "It has a prompt, but its response is empty or is in a column that dataset.columns must name."
            )
    if role_of(messages[-1]) != "assistant" and (key := next((key for key in _RESPONSES if key in fields), None)):
        messages = messages + _turns(fields.pop(key), "assistant")
    return messages


def _take_messages(fields: Fields) -> list[Any] | None:
    for key in _CONVERSATIONS:
        value = fields.get(key)
        if isinstance(value, str) and key != "input" and value.lstrip().startswith("["):
            value = decoded(value, f"'{key}'")
        elif isinstance(value, str) and key == "chat" and value.startswith("USER:"):
            value = split_chat(value)
        if key in ("history", "input") and fields.keys() & set(_PROMPTS):
            continue
        if isinstance(value, list) and value:
            del fields[key]
            return value
    return None


def _take_prompt(fields: Fields) -> list[Any]:
    """Alpaca's, TRL's and xLAM's prompt columns, behind any earlier `history` of question and answer."""
    if (key := next((key for key in _PROMPTS if fields.get(key)), None)) is None:
        return []
    prompt = fields.pop(key)
    if isinstance(prompt, str) and isinstance(fields.get("input"), str):
        prompt = f"{prompt}\n{fields.pop('input')}".removesuffix("\n")
    earlier = []
    for exchange in decoded(fields.pop("history", None) or [], "'history'") or []:
        if isinstance(exchange, list) and len(exchange) == 2:
            earlier += _turns(exchange[0], "user") + _turns(exchange[1], "assistant")
        else:
            earlier.append(exchange)
    return earlier + _turns(prompt, "user")


def _turns(value: Any, role: str) -> list[Any]:
    """A column that holds text, a message or several."""
    if isinstance(value, str) and value.startswith(('[{"role"', '[{"from"', '[{"content"')):
        value = decoded(value, "A list of messages")
    items = value if isinstance(value, list) else [value]
    return items if all(role_of(item) for item in items) else [{"role": role, "content": value}]


def _unrecognised(fields: Fields) -> UserError:
    if key := next((key for key in _CONVERSATIONS[:4] if key in fields), None):
        return UserError(f"'{key}' must be a list of at least one message, not {fields[key]!r:.60}.")
    if key := next((key for key in _PROMPTS if key in fields), None):
        return UserError(f"Its '{key}' is empty.")
    if role_of(fields):
        return UserError('It is one message, not a conversation. Write each row as {"messages": [...]}.')
    return UserError(
        f"No conversation was found in its columns ({', '.join(fields)[:200]}). "
        "Name the column under dataset.columns or with --columns.messages."
    )


def _pair(fields: Fields, tools: Sequence[Tool]) -> PreferencePair:
    if "rejected" in fields:
        if "chosen" not in fields:
            raise UserError("It has 'rejected' but no 'chosen'.")
        chosen, rejected = (_turns(fields.pop(side), "assistant") for side in ("chosen", "rejected"))
        history = _take_messages(fields) or _take_prompt(fields)
        chosen, rejected = _after(history, chosen), _after(history, rejected)
    else:  # ms-swift
        whole, response = fields.pop("rejected_messages", None), fields.pop("rejected_response", None)
        chosen = _conversation(fields)
        asked = max((index + 1 for index, turn in enumerate(chosen) if role_of(turn) == "user"), default=0)
        rejected = _turns(whole, "assistant") if whole else chosen[:asked] + _turns(response, "assistant")
    own = {key.removeprefix("rejected_"): fields.pop(key) for key in list(fields) if key.startswith("rejected_")}
    return PreferencePair(
        _trajectory(chosen, dict(fields), tools), _trajectory(rejected, fields | own, tools, keep_malformed=True)
    )


def _after(history: list[Any], side: list[Any]) -> list[Any]:
    """A side that opens with a prompt is a whole conversation already."""
    if side and role_of(side[0]) in ("system", "user"):
        return side
    if not history:
        raise UserError("The pair has no prompt: give a 'prompt', or whole conversations as 'chosen' and 'rejected'.")
    return history + side


def _mirothinker_log(fields: Fields, tools: Sequence[Tool]) -> list[Trajectory]:
    def session(given: Any, own: Fields) -> Trajectory:
        given = given if isinstance(given, dict) else {"message_history": given}
        own |= {"messages": given.get("message_history"), "system": given.get("system_prompt")}
        return _trajectory(_conversation(own), own, tools)

    main = fields.pop("main_agent_message_history")
    sessions = fields.pop("sub_agent_message_history_sessions", None) or {}
    if not isinstance(sessions, dict):
        raise UserError("'sub_agent_message_history_sessions' must be an object.")
    fields.pop("step_logs", None)
    verdict = {"CORRECT": True, "INCORRECT": False}.get(str(fields.get("final_judge_result")))
    outcome = {} if verdict is None else {"success": verdict, "reward": float(verdict)}
    others = [session(given, outcome | {"session": name}) for name, given in sessions.items()]
    return [session(main, outcome | fields), *others]


def _trajectory(turns: list[Any], fields: Fields, tools: Sequence[Tool], *, keep_malformed: bool = False) -> Trajectory:
    if _is_episode(fields):
        trajectory = from_row(fields | {"messages": turns})
        trajectory.tools = trajectory.tools or list(tools)
        return trajectory
    if (system := text_of(fields.pop("system", None))) and role_of(turns[0]) != "system":
        turns = [{"role": "system", "content": system}, *turns]
    trajectory = with_row_fields(read_messages(turns), fields)
    for lift in (lift_glaive, lift_toolace, lift_tool_list):
        lift(trajectory)
    trajectory.tools = trajectory.tools or list(tools)
    trajectory.messages = lift_markup(trajectory.messages, bool(trajectory.tools), keep_malformed=keep_malformed)
    return trajectory


def _is_episode(fields: Fields) -> bool:
    """Our own episodes were parsed when they were played, so markup that is left in their text is text."""
    metadata = fields.get("metadata")
    return {"stop_reason", "rewards"} <= fields.keys() | (metadata.keys() if isinstance(metadata, dict) else set())
