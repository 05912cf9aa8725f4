"""Data sets: their problems, their rows, and each row's text as it is trained."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import TYPE_CHECKING, Annotated, Any

from fastapi import APIRouter, Query

from ...data import inspection
from ...data.errors import UserError
from ...data.files import SUFFIXES, Row, RowError, find_files, read_rows, read_tools
from ...data.layouts import read_layout
from ...data.openai_format import to_row
from ...data.trajectory import Trajectory
from .agents import Agents
from .episodes import Count
from .folder import RunsFolder
from .reading import NotFound, preview, sendable, signature

if TYPE_CHECKING:
    from ...data.chat_format import ChatFormat

SAVED = "Saved from the playground"
_NOT_DATA = {"metrics.jsonl", "summary.json", "job.json", "predictions.jsonl", "submission.jsonl"}


@dataclass
class ListedRow:
    position: int
    """Its place in the whole data set, from 0."""
    file: str
    row: int
    request: str
    problems: list[dict[str, Any]]


@dataclass
class RowPage:
    total: int
    rows: list[ListedRow]


@dataclass
class RowDetail:
    conversations: list[dict[str, Any]]
    """OpenAI chat rows. Those of a pair have a `side`."""
    segments: list[dict[str, Any]]
    """With an agent: each has `side`, `tokens`, and `parts`, a list of [text, is it trained]."""
    error: str | None = None


class DataSets:
    def __init__(
        self, folder: RunsFolder, agents: Agents, sources: Sequence[str], tools: str | None, saved: Path
    ) -> None:
        for source in sources:
            find_files(source)  # A mistyped path stops the start.
        self._folder, self._agents, self._sources, self._saved = folder, agents, sources, saved
        self._tools = read_tools(tools) if tools else []
        self._inspect = lru_cache(maxsize=8)(self._inspect_version)
        # A tokenizer's caches are not made for two threads, and a second request waits for the first one's result.
        self._tokenizing = Lock()

    def all(self) -> dict[str, str]:
        """Each one's source, by its id."""
        found = {source: source for source in self._sources}
        if any(self._saved.glob("*.jsonl")):
            found[SAVED] = str(self._saved)
        for path, names in self._folder.walk():
            if not {"config.json", "adapter_config.json"} & set(names) and not path.is_relative_to(self._saved.parent):
                files = [path / name for name in names if _could_be_data(name) and self._folder.holds(path / name)]
                found = {self._folder.name_of(file): str(file) for file in files} | found
        return dict(sorted(found.items(), key=lambda item: (item[0] not in self._sources, item[0])))

    def report(self, id: str, agent: str | None) -> inspection.Inspection:
        source = self._source(id)
        version = tuple((file, signature(file)) for file in find_files(source) or ())
        with self._tokenizing:
            return self._inspect(source, self._chat(agent), version)

    def rows(self, id: str, agent: str | None, problem: str | None, offset: int, limit: int) -> RowPage:
        report, problems = self.report(id, agent), defaultdict(list)
        for found in report.problems:
            problems[found["file"], found["row"]].append(found)
        marked = {place for place, found in problems.items() if problem in ("any", *(one["kind"] for one in found))}
        total, rows = len(marked) if problem else report.rows, enumerate(_every_row(self._source(id)))
        wanted = ((position, row) for position, row in rows if not problem or (row.file, row.number) in marked)
        listed = [
            ListedRow(position, Path(row.file).name, row.number, self._request(row), problems[row.file, row.number])
            for position, row in islice(wanted, min(offset, total), min(offset + limit, total))
        ]
        return RowPage(total, listed)

    def row(self, id: str, agent: str | None, position: int) -> RowDetail:
        if not (row := next(islice(_every_row(self._source(id)), position, None), None)):
            raise NotFound(f"{id} has no row at position {position}.")
        detail = RowDetail([], [])
        try:
            detail.conversations = sendable([to_row(one) | {"side": side} for side, one in self._sides(row)])
            with self._tokenizing:
                if (chat := self._chat(agent)) and isinstance(row, Row):
                    detail.segments = self._segments(row, chat)
        except UserError as error:
            detail.error = sendable(error.cause if isinstance(error, RowError) else str(error))
        return detail

    def _segments(self, row: Row, chat: "ChatFormat") -> list[dict[str, Any]]:
        counts = Counter[str]()
        # The row gets a file of its own, so that those before it are not tokenised.
        with TemporaryDirectory() as scratch:
            (file := Path(scratch, "row.jsonl")).write_text(json.dumps(row.data, default=str), encoding="utf-8")
            rendered = list(inspection.render(str(file), chat, tools=self._tools, counts=counts))
        if not rendered:
            reasons = (key.removeprefix("filtered_").replace("_", " ") for key in counts if key.startswith("filtered_"))
            raise UserError(f"Training leaves this row out: {', '.join(reasons)}.")
        return [{"side": one.side, "tokens": len(one.input_ids), "parts": one.parts} for one in rendered]

    def _sides(self, row: Row | RowError) -> Iterator[tuple[str | None, Trajectory]]:
        if isinstance(row, RowError):
            raise row
        for item in read_layout(row.data, {}, self._tools):
            if isinstance(item, Trajectory):
                yield None, item
            else:
                yield from (("chosen", item.chosen), ("rejected", item.rejected))

    def _request(self, row: Row | RowError) -> str:
        try:
            messages = [message for _, side in self._sides(row) for message in side.messages]
        except UserError:
            return ""
        return sendable(preview(next((message.content for message in messages if message.role == "user"), "")))

    def _inspect_version(self, source: str, chat: "ChatFormat | None", version: object) -> inspection.Inspection:
        report = inspection.inspect(source, tools=self._tools, chat=chat)
        return replace(report, **sendable(asdict(report)))

    def _source(self, id: str) -> str:
        if not (source := self.all().get(id)):
            raise NotFound(f"There is no data set '{id}'. Name files outside the runs folder with --data.")
        return source

    def _chat(self, id: str | None) -> "ChatFormat | None":
        agent = self._agents.find(id) if id else None
        if agent and not agent.has_tokenizer:
            raise UserError(f"'{id}' is behind a chat endpoint, so its tokenizer is not known.")
        return _load_chat(agent.model, agent.dialect) if agent else None


@lru_cache(maxsize=4)
def _load_chat(model: str, dialect: str) -> "ChatFormat":
    from ...data.chat_format import ChatFormat

    return ChatFormat.load(model, dialect)


def _could_be_data(name: str) -> bool:
    return name.lower().removesuffix(".gz").endswith(SUFFIXES) and name not in _NOT_DATA and not name.startswith(".")


def _every_row(source: str) -> Iterator[Row | RowError]:
    unreadable: list[RowError] = []
    for row in read_rows(source, unreadable.append):
        yield from (*unreadable, row)
        unreadable.clear()
    yield from unreadable


def data_routes(data: DataSets) -> APIRouter:
    router = APIRouter(tags=["Data"])

    @router.get("/datasets")
    def list_datasets() -> list[str]:
        """Those named with --data, those in the runs folder, and the playground's saved trajectories."""
        return list(data.all())

    @router.get("/dataset")
    def inspect_dataset(dataset: str, agent: str | None = None) -> inspection.Inspection:
        """What `tooltune data inspect` reports. An agent's tokenizer and dialect make the lengths exact."""
        return data.report(dataset, agent)

    @router.get("/dataset/rows")
    def list_rows(
        dataset: str,
        agent: str | None = None,
        problem: str | None = None,
        offset: Count = 0,
        limit: Annotated[int, Query(ge=1, le=1000)] = 50,
    ) -> RowPage:
        """A page of rows with their problems. `problem` is one kind of problem, or `any`."""
        return data.rows(dataset, agent, problem, offset, limit)

    @router.get("/dataset/row")
    def read_row(dataset: str, position: Count, agent: str | None = None) -> RowDetail:
        """A row as conversations and, given an agent, as the text that is trained."""
        return data.row(dataset, agent, position)

    return router
