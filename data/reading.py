"""Trajectories and preference pairs from any source, whatever its layout."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .errors import UserError
from .files import OnError, Row, RowError, read_rows, read_tools, stop
from .layouts import read_layout
from .layouts.tau2 import simulation_rows
from .trajectory import PreferencePair, Tool, Trajectory

Tools = str | Path | Sequence[Tool] | None
"""Schemas for rows that carry none: the tools, or their file."""


@dataclass(frozen=True, slots=True)
class Record:
    """A row, read."""

    file: str
    number: int
    item: Trajectory | PreferencePair
    part: int = 0
    """Above zero for the sub-agent sessions that follow a log's main conversation."""

    @property
    def sides(self) -> tuple[Trajectory, ...]:
        return (self.item,) if isinstance(self.item, Trajectory) else (self.item.chosen, self.item.rejected)

    def error(self, cause: object) -> RowError:
        return RowError(self.file, self.number, str(cause))


def read_records(
    source: str | Path, tools: Tools = None, columns: Mapping[str, str] | None = None, on_error: OnError = stop
) -> Iterator[Record]:
    """`columns` maps our name for a column to the source's."""
    schemas = read_tools(tools) if isinstance(tools, str | Path) else list(tools or ())
    for row in _conversation_rows(source, on_error):
        try:
            items = read_layout(row.data, columns or {}, schemas)
        except UserError as error:
            on_error(RowError(row.file, row.number, str(error)))
            continue
        yield from (Record(row.file, row.number, item, part) for part, item in enumerate(items))


def _conversation_rows(source: str | Path, on_error: OnError) -> Iterator[Row]:
    for row in read_rows(source, on_error):
        if isinstance(row.data.get("simulations"), list):
            yield from (Row(row.file, number, data) for number, data in enumerate(simulation_rows(row.data), 1))
        else:
            yield row


def read_trajectories(
    source: str | Path, tools: Tools = None, columns: Mapping[str, str] | None = None, on_error: OnError = stop
) -> Iterator[Trajectory]:
    """Every trajectory of a source. A preference pair gives its chosen side, then its rejected one."""
    for record in read_records(source, tools, columns, on_error):
        yield from record.sides
