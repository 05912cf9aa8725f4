"""The single-turn Python categories of the Berkeley Function Calling Leaderboard."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..data.errors import UserError
from ..data.files import RowError, read_rows
from ..data.openai_format import message_from_openai, tool_from_openai
from ..data.schemas import schema_type
from ..data.trajectory import Trajectory
from ..rollout.environment import Session, Task
from ..rollout.rewards.calls import match_calls
from ..rollout.rewards.reward import played_messages
from .benchmark import BenchmarkOptions
from .bfcl_rules import TYPES, AcceptedCall
from .calls import CallBenchmark
from .downloads import download

HUB = "gorilla-llm/Berkeley-Function-Calling-Leaderboard"
CATEGORIES = ("simple", "multiple", "parallel", "parallel_multiple", "irrelevance")
_ID = re.compile(rf"((?:live_)?(?:{'|'.join(CATEGORIES)}))(?:_python)?_[\d-]+")


class Bfcl(CallBenchmark):
    scorer = "BFCL's matching rules"

    def __init__(self, options: BenchmarkOptions, categories: tuple[str, ...] = CATEGORIES) -> None:
        files = _files(options.data, categories)
        tasks = [task for file in files for task in _read(file, options.underscore_names)]
        if not (tasks := [task for task in tasks if task.data["group"].removeprefix("live_") in categories]):
            raise UserError(f"{options.data} holds no BFCL tasks of the category {' or '.join(categories)}.")
        super().__init__(tasks)

    async def accepts(self, session: Session, first_turn: Trajectory) -> bool:
        made = played_messages(session.task, first_turn)[0].tool_calls
        return match_calls(made, session.task.data["accepted"], lambda call, accepted: accepted.accepts(call))


def _files(data: str | None, categories: tuple[str, ...]) -> list[Path]:
    if data is None:
        names = [f"BFCL_v3_{category}.json" for category in categories]
        for name in names:
            if "irrelevance" not in name:
                download(HUB, f"possible_answer/{name}")
        return [download(HUB, name) for name in names]
    if not (path := Path(data).expanduser()).is_dir():
        return [path]
    wanted = re.compile(rf"BFCL_v\d+_({'|'.join(categories)})(_python)?\.json")
    return sorted(file for file in path.iterdir() if wanted.fullmatch(file.name))


def _read(file: Path, underscore_names: bool) -> Iterator[Task]:
    key, answers = file.parent / "possible_answer" / file.name, {}
    if key.exists():
        answers = {row.data.get("id"): row.data.get("ground_truth") for row in read_rows(key)}
    for row in read_rows(file):
        if not (found := _ID.fullmatch(str(row.data.get("id")))):
            raise RowError(row.file, row.number, f"Its id names none of BFCL's categories {', '.join(CATEGORIES)}.")
        truth = [] if "irrelevance" in found[1] else answers.get(found[0])
        if truth is None:
            cause = f"holds no answer for {found[0]}" if key.exists() else "does not exist"
            raise UserError(f"The answers to {file.name} belong in {key}, which {cause}.")
        try:
            yield _task(row.data, found[1], truth, underscore_names)
        except (AttributeError, KeyError, TypeError, ValueError, UserError) as error:
            raise RowError(row.file, row.number, f"It, or its answer, is not in BFCL's layout: {error!r}") from None


def _task(row: dict[str, Any], category: str, truth: list[dict[str, Any]], underscore_names: bool) -> Task:
    def shown(name: str) -> str:
        return name.replace(".", "_") if underscore_names else name

    (opening,) = row["question"]
    tools = {}
    for tool in map(tool_from_openai, row["function"]):
        tools.setdefault(shown(tool.name), tool)
    accepted = [
        AcceptedCall(shown(name), values, tools[shown(name)].parameters)
        for call in truth
        for name, values in call.items()
    ]
    for call in accepted:
        if unknown := {about["type"] for about in call.parameters["properties"].values()} - TYPES.keys():
            raise ValueError(f"unknown type {unknown.pop()}")
    return Task(
        row["id"],
        [message_from_openai(message) for message in opening],
        [{"name": call.name, "arguments": call.values} for call in accepted],
        {
            "tools": [replace(tool, name=name, parameters=_standard(tool.parameters)) for name, tool in tools.items()],
            "accepted": accepted,
            "group": category,
        },
    )


def _standard(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with JSON Schema's type names, which are what models are trained on. `any` is checked as text."""
    standard = dict(schema)
    if "type" in schema:
        standard["type"] = schema_type(schema["type"]) or "string"
    if "properties" in schema:
        standard["properties"] = {name: _standard(about) for name, about in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        standard["items"] = _standard(schema["items"])
    return standard
