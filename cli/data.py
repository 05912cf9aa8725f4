"""`tooltune data`: look at, convert and pair trajectories."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import App, Parameter, validators

from ..data import conversion, inspection
from ..data.dataset_settings import Source
from ..data.errors import UserError
from ..data.files import RowError, find_files, read_rows
from ..data.pairs import make_pairs, pair_to_row
from ..data.reading import Record, read_records
from ..data.settings import validate
from ..data.terminal_text import printable
from ..data.trajectory import PreferencePair, Trajectory

if TYPE_CHECKING:
    from ..data.chat_format import ChatFormat

app = App(name="data", help="Inspect, render, convert and pair trajectories.", default_parameter=Parameter(negative=()))

Positive = Annotated[int, Parameter(validator=validators.Number(gt=0))]
Output = Annotated[Path, Parameter(name=["--output", "-o"], help="The file to write: JSON Lines, or a list for .json.")]
AsJson = Annotated[bool, Parameter(name="--json", help="Print machine-readable results alone.")]
File = Annotated[str, Parameter(help="A file, folder, glob or Hub id.")]
SkipBadRows = Annotated[bool, Parameter(help="Count and skip rows that cannot be read, instead of stopping.")]
_PROBLEMS_SHOWN = 5


@Parameter(name="*")
@dataclass
class Reading:
    tools: str | None = None
    """A file of tool schemas, for rows that carry none."""
    columns: dict[str, str] = field(default_factory=dict)
    """The data's names for our columns, such as --columns.messages dialog."""

    def __post_init__(self) -> None:
        validate(Source, {"path": ".", "columns": self.columns}, "--columns")


@dataclass
class _BadRows:
    skip: bool
    skipped: int = 0

    def __call__(self, error: RowError) -> None:
        if not self.skip:
            raise UserError(printable(f"{error}\nTo count and skip such rows, add --skip-bad-rows.")) from None
        self.skipped += 1
        _tell(f"Skipped {error}")


@app.command
def inspect(
    file: File,
    *,
    reading: Reading | None = None,
    model: str | None = None,
    dialect: str = "mirau",
    max_length: Positive | None = None,
    batch_size: Positive = 16,
    as_json: AsJson = False,
) -> None:
    """Count rows and calls, list problems, and show lengths and what the tree saves.

    Parameters
    ----------
    model
        A Hub id or folder whose tokenizer measures the rows. Without it, lengths are estimates.
    dialect
        mirau, mirothinker or native.
    max_length
        Report rows longer than this many tokens.
    batch_size
        Rows in a step, for the tree's saving.
    """
    chat = _load_chat(model, dialect) if model else None
    options = asdict(reading or Reading())
    report = inspection.inspect(file, chat=chat, max_length=max_length, batch_size=batch_size, **options)
    print(json.dumps(asdict(report)) if as_json else printable("\n".join(_describe(report))))


def _describe(report: inspection.Inspection) -> Iterator[str]:
    pairs = f", {report.pairs:,} of them preference pairs" if report.pairs else ""
    yield f"{report.rows:,} rows, {report.valid:,} valid{pairs}"
    yield f"{report.assistant_turns:,} assistant turns, {report.tool_calls:,} tool calls"
    for name, calls in islice(report.calls_by_tool.items(), 5):
        yield f"  {calls:>9,}  {name}"
    if report.lengths:
        yield f"\nLength in {report.unit}: " + ", ".join(f"{name} {size:,}" for name, size in report.lengths.items())
        most = max(bar["rows"] for bar in report.histogram)
        for bar in report.histogram:
            yield f"  {bar['low']:>9,} to {bar['high']:<9,} {bar['rows']:>9,}  {'#' * -(-40 * bar['rows'] // most)}"
        tree = report.tree
        yield (
            f"\nIn steps of {tree['batch_size']} rows the tree computes {tree['distinct_tokens']:,} "
            f"of {tree['tokens']:,} {report.unit}: {tree['ratio']:.1f}x fewer"
        )
    yield "\nProblems" if report.problems else "\nNo problems found."
    several_files = len({problem["file"] for problem in report.problems}) > 1
    for kind, total in report.problem_counts.items():
        yield f"  {kind}: {total:,}"
        for problem in islice((problem for problem in report.problems if problem["kind"] == kind), _PROBLEMS_SHOWN):
            yield f"    {problem['file'] + ', ' if several_files else ''}row {problem['row']}: {problem['message']}"
        if total > _PROBLEMS_SHOWN:
            yield f"    and {total - _PROBLEMS_SHOWN:,} more: see --json"


@app.command
def render(
    file: File,
    *,
    model: str,
    dialect: str = "mirau",
    reading: Reading | None = None,
    rows: Positive | None = None,
    skip_bad_rows: SkipBadRows = False,
    as_json: AsJson = False,
) -> None:
    """Show the text as it is trained, with the trained parts coloured, or between ⟦ and ⟧ without colour.

    Parameters
    ----------
    model
        A Hub id or folder with the tokenizer.
    dialect
        mirau, mirothinker or native.
    rows
        Stop after this many rows.
    """
    from rich.console import Console

    counts, options = Counter[str](), asdict(reading or Reading())
    chat = _load_chat(model, dialect)
    segments = inspection.render(file, chat, on_error=_BadRows(skip_bad_rows), counts=counts, **options)
    console = Console()
    trained = "\x1b[1;32m{}\x1b[0m" if console.color_system and not console.no_color else printable("⟦{}⟧")
    for _, group in islice(groupby(segments, key=lambda segment: (segment.file, segment.row)), rows):
        for segment in group:
            if as_json:
                print(json.dumps({key: value for key, value in vars(segment).items() if key != "parts"}))
                continue
            side = f", {segment.side}" if segment.side else ""
            print(printable(f"--- {segment.file}, row {segment.row}{side}: {len(segment.input_ids):,} tokens"))
            print("".join((trained if on else "{}").format(printable(text)) for text, on in segment.parts) + "\n")
    _tell(_counted(counts))
    if not counts["tokens"]:
        raise UserError(f"Nothing in {file} would be trained.")


@app.command
def convert(
    file: File,
    *,
    output: Output,
    to: conversion.Format = "openai",
    reading: Reading | None = None,
    skip_bad_rows: SkipBadRows = False,
) -> None:
    """Write the data in another layout.

    Parameters
    ----------
    to
        The layout to write.
    """
    bad_rows = _BadRows(skip_bad_rows)

    def rows() -> Iterator[dict[str, Any]]:
        for record in _records(file, reading, bad_rows):
            try:
                yield conversion.convert(record.item, to)
            except UserError as error:
                bad_rows(record.error(error))

    _refuse_overwriting(output, file, reading)
    if not (written := conversion.write_rows(output, rows())):
        raise UserError(f"{file} holds no rows that can be read.")
    _tell(f"Wrote {written:,} rows to {output}. {_counted({'skipped': bad_rows.skipped})}")


@app.command
def pairs(
    file: File,
    *,
    output: Output,
    reading: Reading | None = None,
    max_per_task: Positive | None = None,
    min_margin: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0.0,
    seed: int = 0,
    rollbacks: bool = False,
    skip_bad_rows: SkipBadRows = False,
) -> None:
    """Make preference pairs from passed and failed trajectories of the same task.

    Parameters
    ----------
    max_per_task
        The most pairs from one task.
    min_margin
        The least difference in reward between the two sides.
    seed
        Decides which attempts are matched.
    rollbacks
        Also pair each rolled-back turn of a successful episode with the turn that replaced it.
    """
    counts, bad_rows = Counter[str](), _BadRows(skip_bad_rows)

    def trajectories() -> Iterator[Trajectory]:
        for record in _records(file, reading, bad_rows):
            if isinstance(record.item, PreferencePair):
                raise record.error("It is a preference pair already.")
            yield record.item

    def made() -> Iterator[PreferencePair]:
        yield from make_pairs(
            trajectories(), max_per_task=max_per_task, min_margin=min_margin, seed=seed, counts=counts
        )
        if rollbacks:
            for pair in _rollback_pairs(file):
                counts["rollback_pairs"] += 1
                yield pair

    _refuse_overwriting(output, file, reading)
    written = conversion.write_rows(output, map(pair_to_row, made()))
    counts["skipped"] = bad_rows.skipped
    if not written:
        raise UserError(f"No task has both a passed and a failed trajectory with a reward. {_counted(counts)}")
    _tell(f"Wrote {written:,} pairs to {output}. {_counted(counts)}")


def _rollback_pairs(file: str) -> Iterator[PreferencePair]:
    from ..rollout.agents.pairs import rollback_pairs

    for row in read_rows(file, on_error=lambda _: None):  # bad rows have been reported by now
        if row.data.get("split") == "test":
            continue
        # These keys mark an episode's text, which is read back as written, malformed calls included.
        outcome = {key: row.data.get(key) for key in ("stop_reason", "rewards")}
        for pair in rollback_pairs(row.data):
            yield PreferencePair(replace(pair.chosen, metadata=outcome), replace(pair.rejected, metadata=outcome))


def _records(file: str, reading: Reading | None, bad_rows: _BadRows) -> Iterator[Record]:
    return read_records(file, on_error=bad_rows, **asdict(reading or Reading()))


def _load_chat(model: str, dialect: str) -> "ChatFormat":
    from ..data.chat_format import ChatFormat

    return ChatFormat.load(model, dialect)


def _refuse_overwriting(output: Path, file: str, reading: Reading | None) -> None:
    sources = [file, *([reading.tools] if reading and reading.tools else [])]
    if output.exists() and any(output.samefile(read) for source in sources for read in find_files(source) or ()):
        raise UserError(f"{output} is one of the files being read. Write to another.")


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{name.replace('_', ' ')}: {number:,}" for name, number in counts.items() if number).capitalize()


def _tell(text: str) -> None:
    print(printable(text.strip()), file=sys.stderr)
