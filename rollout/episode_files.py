"""Episodes on disk: JSON Lines under `RUN/episodes/`, written as they end."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from ..data.errors import UserError

_BLOCK = 1 << 16


def episode_file(run: Path, name: str) -> Path:
    return run / "episodes" / f"{name}.jsonl"


def row_line(row: Mapping[str, Any]) -> bytes:
    # Half of a surrogate pair, which a tool can return, becomes its JSON escape.
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


class RowWriter:
    """Appends whole lines, each handed to the system at once, so a killed process tears the last line at worst."""

    def __init__(self, file: Path, *, replace: bool = False) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._stream = file.open("w+b" if replace else "a+b")
        self._mend_last_line()

    def write(self, row: Mapping[str, Any]) -> None:
        self._stream.write(row_line(row))
        self._stream.flush()

    def close(self) -> None:
        self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mend_last_line(self) -> None:
        """End a whole last row that lacks its newline, and drop a torn one."""
        stream = self._stream
        end = start = stream.seek(0, 2)
        while start:
            size = min(start, _BLOCK)
            start = stream.seek(start - size)
            if (newline := stream.read(size).rfind(b"\n")) >= 0:
                start += newline + 1
                break
        stream.seek(start)
        if start < end and _parse(stream.read()) is not None:
            stream.write(b"\n")
        elif start < end:
            stream.truncate(start)
        stream.flush()
        stream.seek(0, 2)


def read_rows(file: Path) -> Iterator[dict[str, Any]]:
    """The rows of one file. A last line that is torn, or still being written, is passed over."""
    with file.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            if (row := _parse(line)) is not None:
                yield row
            elif line.endswith(b"\n") and line.strip():
                raise UserError(f"{file}, line {number}: not a JSON object. Mend the line or delete it.")


def episode_files(run: Path) -> list[Path]:
    return sorted((run / "episodes").glob("*.jsonl"))


def read_episodes(run: Path) -> Iterator[dict[str, Any]]:
    """Every row of a run's episode files, in the order of their names."""
    for file in episode_files(run):
        yield from read_rows(file)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None
