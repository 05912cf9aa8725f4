"""tau2-bench's results: one object that holds every simulation."""

from collections.abc import Iterator
from typing import Any


def simulation_rows(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each simulation as an OpenAI chat row, as the agent saw it. The domain's policy is its system prompt."""
    policy = _inside(results, "info", "environment_info", "policy")
    for simulation in results["simulations"]:
        row = dict(simulation) if isinstance(simulation, dict) else {"messages": simulation}
        if isinstance(messages := row.get("messages"), list):
            row["messages"] = [_as_openai(message) for message in messages if not _is_users_own(message)]
        yield row | {"system": row.pop("policy", None) or policy, "reward": _inside(row, "reward_info", "reward")}


def _is_users_own(message: Any) -> bool:
    """The simulated user has tools too. The agent sees neither those calls nor their results."""
    role = _inside(message, "role")
    return bool(message.get("tool_calls")) if role == "user" else role == "tool" and message.get("requestor") == "user"


def _as_openai(message: Any) -> Any:
    if _inside(message, "role") != "tool":
        return message
    return {"tool_call_id": message.get("id"), "is_error": message.get("error")} | message


def _inside(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
