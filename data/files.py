"""Rows from JSON, JSON Lines, CSV and Parquet files, folders, globs and the Hub. Files are streamed."""

import csv
import glob
import gzip
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from .errors import UserError
from .openai_format import tools_from_openai
from .tables import hub_rows, parquet_rows
from .trajectory import Tool
from .values import MAX_NESTING, check_nesting

MAX_ROW_CHARACTERS = 64_000_000
SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".csv", ".tsv", ".parquet")

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:/]+){0,2}")
_GRADED_COLUMN = re.compile(r"answer|prediction|ground.truth", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?(0,\d+|\d+,(\d{1,2}|\d{4,}))")
_TOO_LONG = f"It is longer than {MAX_ROW_CHARACTERS:,} characters."
_TOO_DEEP = f"It is nested more than {MAX_NESTING} levels deep."
_NOT_UTF8 = "It is not UTF-8 text. Save the file as UTF-8."


@dataclass(frozen=True, slots=True)
class Row:
    file: str
    number: int
    """Its place among the file's rows, from 1. Blank lines are not rows."""
    data: dict[str, Any]


class RowError(UserError):
    def __init__(self, file: str, number: int, cause: str) -> None:
        super().__init__(f"{file}, row {number}: {cause}")
        self.file, self.number, self.cause = file, number, cause


OnError = Callable[[RowError], None]


def stop(error: RowError) -> None:
    raise error from None


def read_rows(source: str | Path, on_error: OnError = stop) -> Iterator[Row]:
    """`source` is a file, a folder, a glob, or a Hub id: `org/name`, `org/name:split` or `org/name:config:split`."""
    files = find_files(source)
    readers = [(str(source), hub_rows(str(source)))] if files is None else [(str(f), _values(f)) for f in files]
    for name, values in readers:
        for number, value in enumerate(values, 1):
            if isinstance(value, dict):
                yield Row(name, number, value)
            elif isinstance(value, list):
                yield Row(name, number, {"messages": value})
            else:
                cause = str(value) if isinstance(value, UserError) else f"A row must be an object, not {value!r:.60}."
                on_error(RowError(name, number, cause))


def find_files(source: str | Path) -> list[Path] | None:
    """The files that a source names, in order, or None for a Hub id."""
    path = Path(source).expanduser()
    if path.is_dir():
        folder = path / "episodes" if (path / "episodes").is_dir() else path
        visible = (file for file in folder.rglob("*") if not re.search(r"(^|/)\.", file.relative_to(folder).as_posix()))
        files = [file for file in visible if _suffix(file) in SUFFIXES and file.is_file()]
        if not files:
            raise UserError(f"{folder} holds no data files ({', '.join(SUFFIXES)}).")
    elif path.is_file():
        files = [path]
    elif path.exists():
        raise UserError(f"{source} is not a regular file. Save the data to a file first.")
    elif not (files := [Path(name) for name in glob.glob(str(path), recursive=True) if Path(name).is_file()]):  # noqa: PTH207
        if _HUB_ID.fullmatch(str(source)) and _suffix(path) not in SUFFIXES and not path.parent.is_dir():
            return None
        raise UserError(f"{source} does not exist.")
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(file)))


def read_tools(path: str | Path) -> list[Tool]:
    """Tool schemas: a JSON list, one a line, or an object with a `tools` list."""
    tools = []
    for row in read_rows(path):
        try:
            tools += [tool for tool in tools_from_openai(_listed_tools(row.data)) if tool not in tools]
        except UserError as error:
            raise RowError(row.file, row.number, str(error)) from None
    if not tools:
        raise UserError(f"{path} holds no tools.")
    return tools


def _listed_tools(given: dict[str, Any]) -> Any:
    if isinstance(given.get("result"), dict):  # an MCP server's whole reply to tools/list
        given = given["result"]
    return next(filter(None, map(given.get, ("tools", "functions", "functionDeclarations"))), [given])


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _values(file: Path) -> Iterator[Any]:
    """Each row's value, or the UserError that says why it cannot be read."""
    if _suffix(file) == ".parquet":
        yield from parquet_rows(file)
        return
    opener = gzip.open if file.suffix.lower() == ".gz" else open
    try:
        # Bad bytes are let through here so that they can be blamed on their row.
        with opener(file, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            head = stream.read(1 << 20)
            stream.seek(0)
            if "\0" in head[:200]:
                raise UserError(f"{file}: {_NOT_UTF8}")
            if _suffix(file) in (".csv", ".tsv"):
                yield from _csv_values(stream, head, file)
            elif _is_json_lines(head, _suffix(file)):
                yield from _line_values(stream)
            else:
                yield from _document_values(stream, file)
    except (EOFError, gzip.BadGzipFile, csv.Error) as error:
        raise UserError(f"{file} is damaged: {error}") from None


def _is_json_lines(head: str, suffix: str) -> bool:
    first, _, rest = head.lstrip().partition("\n")
    first, rest = first.strip(), rest.lstrip("\n")
    if first.startswith("["):
        return first.endswith("]") and rest.lstrip().startswith("[")
    return first != "{" and (suffix in (".jsonl", ".ndjson") or rest.startswith("{"))


def _is_utf8(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _checked(value: Any, text: str) -> Any:
    if not _is_utf8(text):
        return UserError(_NOT_UTF8)
    try:
        if text.count("{") + text.count("[") > MAX_NESTING:
            check_nesting(value)
    except UserError as error:
        return error
    return value


def _line_values(stream: TextIO) -> Iterator[Any]:
    for number in count(1):
        if not (line := stream.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            yield UserError(_TOO_LONG)
            while line and not line.endswith("\n"):
                line = stream.readline(1 << 20)
        elif line := line.removeprefix("\ufeff").strip():  # files joined with `cat` keep their byte-order marks
            try:
                yield _checked(json.loads(line), line)
            except RecursionError:
                yield UserError(_TOO_DEEP)
            except ValueError as error:
                yield UserError(f"Line {number} is not valid JSON: {_json_problem(error)}.")


def _json_problem(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at {error.doc[error.pos : error.pos + 30] or 'the end'!r}"
    return str(error)


def _document_values(stream: TextIO, file: Path) -> Iterator[Any]:
    """The items of one JSON array, or objects written one after another. No row can be found past damage."""
    decoder, gap = json.JSONDecoder(), re.compile(r"[\s,]*")
    buffer, position, number = stream.read(1 << 20).lstrip(), 0, 1
    if is_array := buffer.startswith("["):
        position = 1
    while True:
        position = gap.match(buffer, position).end()  # pyright: ignore[reportOptionalMemberAccess]
        if is_array and buffer.startswith("]", position):
            if (buffer[position + 1 :] + stream.read(1 << 20)).strip():
                raise RowError(str(file), number, "Text follows the end of the JSON list.")
            return
        try:
            value, end = decoder.raw_decode(buffer, position)
        except RecursionError:
            raise RowError(str(file), number, _TOO_DEEP) from None
        except ValueError as error:
            buffer, position = buffer[position:], 0
            if len(buffer) > MAX_ROW_CHARACTERS:
                cause = f"It is not valid JSON within {MAX_ROW_CHARACTERS:,} characters: {_json_problem(error)}."
                raise RowError(str(file), number, cause) from None
            if more := stream.read(min(max(len(buffer), 1 << 20), MAX_ROW_CHARACTERS + 1 - len(buffer))):
                buffer += more
                continue
            if buffer or is_array:
                raise RowError(str(file), number, f"It is not valid JSON: {_json_problem(error)}.") from None
            return
        yield _checked(value, buffer[position:end])
        position, number = end, number + 1


def _csv_values(stream: TextIO, head: str, file: Path) -> Iterator[Any]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first = head.lstrip().partition("\n")[0]
    if declared := re.fullmatch(r"sep=(.)", first):  # Excel's hint
        delimiter = declared[1]
        while not stream.readline().strip():
            pass
    else:
        # A comma loses a tie, since only a comma is likely inside a column's name.
        delimiter = max("\t;,", key=re.sub(r'"[^"]*"', "", first).count) if re.search(r"[\t;]", first) else ","
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    records = (cells for cells in reader if "".join(cells).strip())
    header = [name.strip() for name in next(records, [])]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{file} has two columns named '{repeated[0]}'.")
    graded = [place for place, name in enumerate(header) if delimiter == ";" and _GRADED_COLUMN.search(name)]
    for cells in records:
        if not _is_utf8("".join(header + cells)):
            yield UserError(_NOT_UTF8)
        elif len(cells) != len(header):
            yield UserError(f"It has {len(cells)} cells, but the header has {len(header)}: {header!r:.120}.")
        elif unclear := [cells[place] for place in graded if _DECIMAL_COMMA.fullmatch(cells[place].strip())]:
            yield UserError(
                f"'{unclear[0]}' may be a number with a decimal comma, or a list. "
                "Write a number with a point, and a list with a space after each comma."
            )
        else:
            yield dict(zip(header, cells, strict=True))
