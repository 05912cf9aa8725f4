"""Choosing tools and filling in their arguments, checked against the expected calls."""

from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

from ...data.errors import UserError
from ...data.openai_format import tools_from_openai
from ...data.trajectory import Message, Tool, ToolCall
from ..environment import Script, Session, Task
from ..errors import ToolError
from ..rewards.calls import ExpectedCalls, expected_calls, fits_schema
from ..tool import BoundTool, ToolLike
from .generated import Generated

CITIES = ("Oslo", "Lima", "Cairo", "Hanoi", "Quito", "Perth", "Porto", "Accra", "Kyoto", "Riga", "Tunis", "Denver")
ROOMS = ("kitchen", "hall", "study", "garage", "attic", "porch")
# A tool's description, a request for it, and the values that each argument takes.
CATALOGUE: dict[str, tuple[str, str, dict[str, Sequence[Any]]]] = {
    "get_forecast": (
        "The weather for the coming days.",
        "get the {days}-day forecast for {city}",
        {"city": CITIES, "days": range(2, 15)},
    ),
    "convert_currency": (
        "Change an amount between two currencies, given by their codes.",
        "convert {amount} {source} to {target}",
        {"amount": range(5, 5000), "source": ("EUR", "USD", "GBP"), "target": ("JPY", "CHF", "INR")},
    ),
    "book_hotel": (
        "Reserve a room.",
        "book a hotel in {city} for {guests} guests, for {nights} nights",
        {"city": CITIES, "guests": range(2, 7), "nights": range(2, 15)},
    ),
    "set_light": (
        "Set a room's light, in percent.",
        "set the {room} light to {brightness}%",
        {"room": ROOMS, "brightness": range(1, 101)},
    ),
    "set_heating": (
        "Set a room's temperature.",
        "heat the {room} to {celsius} degrees",
        {"room": ROOMS, "celsius": range(15, 28)},
    ),
    "track_parcel": ("Find where a parcel is.", "track parcel {number}", {"number": range(10_000, 100_000)}),
    "start_timer": ("Start a countdown.", "start a timer for {minutes} minutes", {"minutes": range(2, 121)}),
}


def _schema(name: str) -> dict[str, Any]:
    description, _, values = CATALOGUE[name]
    types = {key: {"type": "integer" if isinstance(among, range) else "string"} for key, among in values.items()}
    parameters = {"type": "object", "properties": types, "required": list(values)}
    return {"name": name, "description": description, "parameters": parameters}


async def _acknowledge(tool: Tool, arguments: dict[str, Any]) -> str:
    if not fits_schema(ToolCall(tool.name, arguments), [tool]):
        raise ToolError(f"The arguments do not fit the schema of {tool.name}.")
    return "The request has been accepted."


class FunctionCalling(Generated):
    verifier, component = ExpectedCalls(), "calls"

    def generate(self, random: Random) -> Task:
        offered = random.sample(sorted(CATALOGUE), 4)
        calls, requests = [], []
        for name in random.sample(offered, random.randint(1, 2)):
            _, request, values = CATALOGUE[name]
            arguments = {key: random.choice(among) for key, among in values.items()}
            calls.append({"name": name, "arguments": arguments})
            requests.append(request.format(**arguments))
        data = {"tools": [_schema(name) for name in offered], "expected_calls": calls}
        return Task("", f"Please {', and '.join(requests)}.", data=data)

    def adopt(self, task: Task) -> Task:
        offered = [tool.name for tool in tools_from_openai(task.data.get("tools"))]
        if not offered or len(set(offered)) < len(offered):
            raise UserError(f"Task {task.id} needs `tools`: a list of schemas with different names.")
        for call in expected_calls(task):
            if call.name not in offered:
                raise UserError(f"Task {task.id} expects a call to '{call.name}', which is not among its `tools`.")
        return task

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return [BoundTool(tool, partial(_acknowledge, tool)) for tool in tools_from_openai(session.task.data["tools"])]

    def script(self, task: Task, random: Random) -> Script:
        calls = expected_calls(task)
        for call in calls:
            yield Message("assistant", tool_calls=(call,))
        yield Message("assistant", "I have sent that off." if calls else "None of my tools can do that.")
