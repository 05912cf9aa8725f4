"""An SQLite index of one run's episode files. It lives in the cache, and follows the files as they change."""

import hashlib
import os
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

from ...data.errors import UserError
from ...data.openai_format import message_from_openai
from ...data.store import cache_folder
from ...data.trajectory import Message
from .folder import RunsFolder
from .reading import parse_object, preview

# The text index stores no text, so it cannot delete. Ids are never used again, and stale entries match no episode.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS files (name PRIMARY KEY, inode, size, modified, position, tail, lines, unreadable, pending);
CREATE TABLE IF NOT EXISTS episodes (
    id INTEGER PRIMARY KEY AUTOINCREMENT, file, line, position, source, step, task_id, sample, reward, advantage,
    success, stop_reason, turns, tokens, rollbacks, tools, request, answer
);
CREATE INDEX IF NOT EXISTS by_file ON episodes (file, line);
CREATE INDEX IF NOT EXISTS by_task ON episodes (task_id);
CREATE INDEX IF NOT EXISTS by_step ON episodes (step);
CREATE INDEX IF NOT EXISTS by_facet ON episodes (source, stop_reason, tools);
CREATE VIRTUAL TABLE IF NOT EXISTS texts USING fts5(text, content='', columnsize=0, tokenize='trigram');
"""
# SQLite's own waiting polls, so a request could miss every gap between those that are indexing.
_turns: defaultdict[Path, Lock] = defaultdict(Lock)
_TAIL_BYTES = 4096
_UNREAD = {"position": 0, "lines": 0, "unreadable": 0}


@contextmanager
def open_index(folder: RunsFolder, run: Path, seconds: float) -> Iterator[sqlite3.Connection]:
    """The index, after about `seconds` at most of catching up. `files.pending` has the bytes that are left."""
    home = cache_folder() / "episode-indexes"
    home.mkdir(parents=True, exist_ok=True, mode=0o700)
    file = home / f"{hashlib.sha256(_SCHEMA.encode() + bytes(run)).hexdigest()[:24]}.sqlite"
    try:
        with _turns[file], closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as database:
            database.row_factory = sqlite3.Row
            database.executescript(f"PRAGMA synchronous = OFF; {_SCHEMA}")
            database.execute("BEGIN IMMEDIATE")
            _catch_up(database, _episode_files(folder, run), time.monotonic() + seconds)
            database.execute("COMMIT")
            database.execute("BEGIN")
            yield database
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise UserError(f"The episode index in {home} cannot be used: {error}.") from None
        file.unlink(missing_ok=True)
        raise UserError("The episode index was damaged. It will be built again on the next request.") from None


def _episode_files(folder: RunsFolder, run: Path) -> dict[str, os.DirEntry[str]]:
    """The latest first, since those are the ones that the page shows first."""
    found = {}
    for part in ("episodes", "outages"):
        if folder.holds(run / part) and (run / part).is_dir():
            for entry in os.scandir(run / part):
                inside = not entry.is_symlink() or folder.holds(Path(entry.path))
                if entry.name.endswith(".jsonl") and inside and entry.is_file():
                    found[f"{part}/{entry.name}"] = entry
    return dict(sorted(found.items(), reverse=True))


def _catch_up(database: sqlite3.Connection, files: dict[str, os.DirEntry[str]], deadline: float) -> None:
    indexed = {row["name"]: dict(row) for row in database.execute("SELECT * FROM files")}
    for name in indexed.keys() - files.keys():
        _forget(database, name)
    for name, entry in files.items():
        known = indexed.get(name)
        try:
            if known and _is_as_seen(known, entry.stat()) and (not known["pending"] or time.monotonic() > deadline):
                continue
            with Path(entry.path).open("rb") as stream:
                _follow(database, name, stream, known, deadline)
        except FileNotFoundError:  # A resume removes the files of the steps that it runs again.
            _forget(database, name)


def _version(status: os.stat_result) -> dict[str, Any]:
    # Some file systems have inode numbers beyond SQLite's integers.
    return {"inode": str(status.st_ino), "size": status.st_size, "modified": status.st_mtime_ns}


def _is_as_seen(known: dict[str, Any], status: os.stat_result) -> bool:
    return _version(status).items() <= known.items()


def _follow(
    database: sqlite3.Connection, name: str, stream: BinaryIO, known: dict[str, Any] | None, deadline: float
) -> None:
    """Index what has been appended to a file, or all of it again if it was rewritten."""
    status = os.fstat(stream.fileno())
    if known and not (_is_as_seen(known, status) or _has_only_grown(known, status, stream)):
        _forget(database, name)
        known = None
    state = (known or _UNREAD) | _version(status) | {"name": name, "pending": 0}
    stream.seek(state["position"])
    while state["position"] < status.st_size:
        if time.monotonic() > deadline:
            state["pending"] = status.st_size - state["position"]
            break
        line = stream.readline()
        row, ended = parse_object(line), line.endswith(b"\n")
        if row is None and not ended:
            break  # It is still being written.
        if line.strip() and not _add(database, row or {}, name, state["lines"] + 1, state["position"]):
            state["unreadable"] += 1
        state["position"] += len(line)
        state["lines"] += ended
    database.execute(
        "REPLACE INTO files VALUES (:name, :inode, :size, :modified, :position, :tail, :lines, :unreadable, :pending)",
        state | {"tail": _tail(stream, state["position"])},
    )


def _has_only_grown(known: dict[str, Any], status: os.stat_result, stream: BinaryIO) -> bool:
    grew = known["inode"] == str(status.st_ino) and known["size"] < status.st_size
    return grew and known["tail"] == _tail(stream, known["position"])


def _tail(stream: BinaryIO, end: int) -> bytes:
    start = stream.seek(max(0, end - _TAIL_BYTES))
    return hashlib.sha256(stream.read(end - start)).digest()


def _forget(database: sqlite3.Connection, name: str) -> None:
    database.execute("DELETE FROM episodes WHERE file = ?", [name])
    database.execute("DELETE FROM files WHERE name = ?", [name])


def _add(database: sqlite3.Connection, row: dict[str, Any], file: str, line: int, position: int) -> bool:
    """False if the row is not an episode."""
    try:
        main = [message_from_openai(message) for message in row["messages"]]
        sides = row.get("side_conversations") or []
        others = [message_from_openai(message) for side in sides for message in side["messages"]]
        rollbacks = [rollback for part in (row, *sides) for rollback in part.get("rollbacks") or []]
        withdrawn = [message_from_openai(rollback["message"]) for rollback in rollbacks]
        start = row.get("opening_length") or 0
        opening, played = main[:start], main[start:]
    except (KeyError, TypeError, AttributeError, UserError):
        return False
    tools = sorted({call.name for message in (*played, *others) for call in message.tool_calls})
    requests = [message.content for message in (opening[::-1] or played) if message.role == "user"]
    turns = [message for message in played if message.role == "assistant"]
    task_id = str(row.get("task_id") or "")
    values = [
        *(file, line, position, _source(file), _number(row.get("step")), task_id),
        *(_number(row.get(key)) for key in ("sample", "reward", "advantage", "success")),
        *(str(row.get("stop_reason") or "finished"), len(turns), _number(row.get("completion_tokens")), len(rollbacks)),
        "".join(f"\n{name}\n" for name in tools),
        preview(requests[0] if requests else ""),
        preview(_said(turns[-1]) if turns else ""),
    ]
    added = database.execute(f"INSERT INTO episodes VALUES (NULL{', ?' * len(values)})", values)
    # A system prompt is the same in every episode, and would be most of the index.
    spoken = [message for message in (*main, *others, *withdrawn) if message.role != "system"]
    texts = [task_id, str(row.get("outage") or ""), *(f"{one.reasoning or ''}\n{_said(one)}" for one in spoken)]
    text = "\n".join(texts).replace("\0", " ")
    database.execute("INSERT INTO texts (rowid, text) VALUES (?, ?)", [added.lastrowid, text])
    return True


def _said(message: Message) -> str:
    calls = (
        f"{call.name}({', '.join(f'{key}: {value}' for key, value in call.arguments.items())})"
        for call in message.tool_calls
    )
    return "\n".join([message.content, *calls]).encode(errors="replace").decode()


def _source(file: str) -> str:
    """What the episodes were played for: `train`, `eval-success`, `collected`, and so on."""
    part, _, name = file.removesuffix(".jsonl").partition("/")
    return part if part == "outages" else re.sub(r"-\d.*", "", name).replace("shard", "played")


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and abs(value) < 2**63 else None
