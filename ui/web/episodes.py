"""Finding and reading episodes."""

import sqlite3
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, ConfigDict, Field

from ...data.errors import UserError
from .folder import RunsFolder
from .index import open_index
from .reading import NotFound, parse_object

INDEXING_SECONDS = 0.4
"""A request indexes for about this long, so that a large run shows its first episodes at once."""
_ORDERS = {
    "latest": "step DESC, id",
    "earliest": "step, id",
    "highest_reward": "reward DESC, id",
    "lowest_reward": "reward NULLS LAST, id",
    "longest": "tokens DESC, id",
}
_CONDITIONS = {
    "source": "source = :source",
    "task": "task_id = :task",
    "min_step": "step >= :min_step",
    "max_step": "step <= :max_step",
    "min_reward": "reward >= :min_reward",
    "max_reward": "reward <= :max_reward",
    "success": "success = :success",
    "stop_reason": "stop_reason = :stop_reason",
    "tool": "instr(tools, char(10) || :tool || char(10))",
    "text": "id IN matches",
}
Count = Annotated[int, Field(ge=0, lt=2**63)]


class EpisodeQuery(BaseModel):
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False)

    run: str
    source: str | None = None
    """What they were played for, such as `train` or `eval-success`."""
    task: str | None = None
    """A task's id. With a source and one step, this gives a GRPO group."""
    min_step: Count | None = None
    max_step: Count | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    success: bool | None = None
    stop_reason: str | None = None
    tool: str | None = None
    """Called by the agent or by a sub-agent."""
    text: str | None = None
    """Three or more characters that occur anywhere but in a system prompt, in any case."""
    order: Literal["latest", "earliest", "highest_reward", "lowest_reward", "longest"] = "latest"
    offset: Count = 0
    limit: int = Field(50, ge=1, le=1000)


@dataclass
class Listed:
    file: str
    line: int
    source: str
    step: int | float | None
    task_id: str
    sample: int | float | None
    reward: float | None
    advantage: float | None
    success: bool | None
    stop_reason: str
    turns: int
    tokens: int | float | None
    rollbacks: int
    request: str
    answer: str


@dataclass
class Found:
    total: int
    success_rate: float | None
    """Over the matching episodes that were graded."""
    mean_reward: float | None
    episodes: list[Listed]
    choices: dict[str, list[str]]
    """The values that `source`, `stop_reason` and `tool` have in this run."""
    indexed: float
    """The share of the run that this answer covers. While it is below 1, ask again."""
    unreadable: dict[str, int]
    """By file, the lines that are not episodes."""


def find_episodes(folder: RunsFolder, query: EpisodeQuery) -> Found:
    given = query.model_dump(exclude_none=True)
    where = " AND ".join(["1", *(condition for key, condition in _CONDITIONS.items() if key in given)])
    columns = ", ".join(column.name for column in fields(Listed))
    with open_index(folder, folder.run(query.run), INDEXING_SECONDS) as index:
        if query.text is not None:
            _match_text(index, query.text)
        totals = index.execute(f"SELECT count(*), avg(success), avg(reward) FROM episodes WHERE {where}", given)
        total, success_rate, mean_reward = totals.fetchone()
        page = f"SELECT {columns} FROM episodes WHERE {where} ORDER BY {_ORDERS[query.order]} LIMIT :offset, :limit"
        episodes = [_listed(row) for row in index.execute(page, given)]
        pending, size = index.execute("SELECT total(pending), total(size) FROM files").fetchone()
        unreadable = dict(index.execute("SELECT name, unreadable FROM files WHERE unreadable").fetchall())
        return Found(total, success_rate, mean_reward, episodes, _choices(index), 1 - pending / (size or 1), unreadable)


def read_episode(folder: RunsFolder, run: str, file: str, line: int) -> dict[str, Any]:
    path, position, source, pending = folder.run(run), None, None, True
    while position is None and pending:
        with open_index(folder, path, INDEXING_SECONDS) as index:
            found = index.execute("SELECT position, source FROM episodes WHERE file = ? AND line = ?", [file, line])
            position, source = found.fetchone() or (None, None)
            pending = index.execute("SELECT total(pending) FROM files WHERE name = ?", [file]).fetchone()[0]
    if position is not None:
        with (path / file).open("rb") as stream:
            stream.seek(position)
            if row := parse_object(stream.readline()):
                return row | {"source": source}
    raise NotFound(f"There is no episode at line {line} of {file}. A resume may have removed it.")


def _match_text(index: sqlite3.Connection, text: str) -> None:
    if len(text) < 3:
        raise UserError("Search for three characters or more.")
    phrase = text.replace('"', '""').replace("\0", " ")
    index.execute("CREATE TEMP TABLE matches (id INTEGER PRIMARY KEY)")
    index.execute("INSERT INTO matches SELECT rowid FROM texts WHERE texts MATCH ?", [f'"{phrase}"'])


def _listed(row: sqlite3.Row) -> Listed:
    return replace(Listed(*row), success=None if row["success"] is None else bool(row["success"]))


def _choices(index: sqlite3.Connection) -> dict[str, list[str]]:
    rows = index.execute("SELECT DISTINCT source, stop_reason, tools FROM episodes").fetchall()
    return {
        "source": sorted({row["source"] for row in rows}),
        "stop_reason": sorted({row["stop_reason"] for row in rows}),
        "tool": sorted({name for row in rows for name in row["tools"].split("\n") if name}),
    }


def episode_routes(folder: RunsFolder) -> APIRouter:
    router = APIRouter(tags=["Episodes"])

    @router.get("/episodes")
    def list_episodes(query: Annotated[EpisodeQuery, Query()]) -> Found:
        """A page of the episodes that pass every filter given, with figures over all of them."""
        return find_episodes(folder, query)

    @router.get("/episode")
    def get_episode(run: str, file: str, line: Count) -> dict[str, Any]:
        """An episode's whole row, by the `file` and `line` of its listing."""
        return read_episode(folder, run, file, line)

    return router
