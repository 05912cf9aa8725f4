"""What a data set holds, and its text as it is trained. Both return plain data, for the terminal and the web page."""

from array import array
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from .dataset_settings import DatasetSettings, Finding
from .errors import UserError
from .files import OnError, RowError, stop
from .findings import content_digest, find_problems
from .pairs import compared_sides
from .reading import Record, Tools, read_records
from .segment import Segment, distinct_tokens, turn_spans
from .trajectory import PreferencePair, Trajectory

if TYPE_CHECKING:
    from .chat_format import ChatFormat

MAX_LISTED = 1000
"""Of each kind of problem. The rest are only counted."""


@dataclass
class Inspection:
    rows: int = 0
    valid: int = 0
    """Rows that can be read and, given a model, written in its dialect. They may still have problems."""
    pairs: int = 0
    assistant_turns: int = 0
    tool_calls: int = 0
    """A pair's shared history counts once."""
    calls_by_tool: dict[str, int] = field(default_factory=dict)
    problems: list[dict[str, Any]] = field(default_factory=list)
    """Each has `file`, `row`, `kind` and `message`."""
    problem_counts: dict[str, int] = field(default_factory=dict)
    unit: str = "tokens"
    """Of the lengths and the tree's figures. Without a model they are estimated from characters."""
    lengths: dict[str, int] = field(default_factory=dict)
    histogram: list[dict[str, int]] = field(default_factory=list)
    """Each has `low`, `high` and `rows`."""
    tree: dict[str, float] = field(default_factory=dict)
    """`tokens`, `distinct_tokens` and their `ratio`, over steps of `batch_size` rows in file order."""

    def note(self, file: str, row: int, kind: str, message: str) -> None:
        self.problem_counts[kind] = self.problem_counts.get(kind, 0) + 1
        if self.problem_counts[kind] <= MAX_LISTED:
            self.problems.append({"file": file, "row": row, "kind": kind, "message": message})


def inspect(
    source: str,
    *,
    tools: Tools = None,
    columns: Mapping[str, str] | None = None,
    chat: "ChatFormat | None" = None,
    max_length: int | None = None,
    batch_size: int = 16,
) -> Inspection:
    report = Inspection(unit="tokens" if chat else "estimated tokens")
    lengths, first_seen, calls = array("q"), {}, Counter[str]()
    step: list[list[Segment]] = []
    total = distinct = 0

    def unreadable(error: RowError) -> None:
        report.rows += 1
        report.note(error.file, error.number, "unreadable", error.cause)

    for record in read_records(source, tools, columns, unreadable):
        sides = _trained_sides(record)
        try:
            segments = [segment for side in sides for segment in (chat.segments(side) if chat else _sketch(side))]
        except UserError as error:
            unreadable(record.error(error))
            continue
        report.rows += not record.part
        report.valid += not record.part
        report.pairs += len(sides) - 1
        # The rejected side's untrained turns are the history that the chosen side has counted.
        turns = [turn for place, side in enumerate(sides) for turn in side.messages if turn.train or not place]
        report.assistant_turns += sum(turn.role == "assistant" for turn in turns)
        calls.update(call.name for turn in turns for call in turn.tool_calls)
        lengths.append(max(map(len, segments), default=0))
        problems = dict(_problems(sides, chat))
        if (first := first_seen.setdefault(content_digest(sides), place := (record.file, record.number))) != place:
            where = "" if first[0] == record.file else f" of {first[0]}"
            problems[f"A duplicate of row {first[1]}{where}."] = "duplicate"
        if max_length and lengths[-1] > max_length:
            problems[f"Too long: {lengths[-1]:,} {report.unit}, over the length limit of {max_length:,}."] = "too_long"
        for message, kind in problems.items():
            report.note(record.file, record.number, kind, message)
        total += sum(map(len, segments))
        step.append(segments)
        if len(step) == batch_size:
            distinct, step = distinct + distinct_tokens([segment for row in step for segment in row]), []
    if not report.rows:
        raise UserError(f"{source} holds no rows.")
    distinct += distinct_tokens([segment for row in step for segment in row])
    report.tool_calls, report.calls_by_tool = calls.total(), dict(calls.most_common())
    if total:
        report.tree = {
            "batch_size": batch_size,
            "tokens": total,
            "distinct_tokens": distinct,
            "ratio": total / distinct,
        }
        report.lengths, report.histogram = _distribution(np.array(lengths))
    return report


def _trained_sides(record: Record) -> tuple[Trajectory, ...]:
    return compared_sides(record.item) if isinstance(record.item, PreferencePair) else record.sides


def _problems(sides: tuple[Trajectory, ...], chat: "ChatFormat | None") -> Iterator[tuple[str, str]]:
    """Each problem's message and kind. A call that failed is ordinary, so it is not one."""
    kinds = set(get_args(Finding)) - {"failed_call"}
    for side, label in zip(sides, ("Message", "Rejected side, message"), strict=False):
        turns = [(place, turn) for place, turn in enumerate(side.messages) if turn.role == "assistant" and turn.train]
        if not turns:
            yield "No assistant turn is trained." if len(sides) == 1 else "A side has no turn of its own.", "untrained"
        found = list(find_problems(side, kinds))
        if not side.tools and side.tool_calls:
            found = [problem for problem in found if problem.kind != "unknown_tool"]
            yield "It calls tools but has no schemas, so they are all unknown. Give them with --tools.", "unknown_tool"
        for problem in found:
            if side is sides[0] or side.messages[problem.turn].train:
                yield f"{label} {problem.turn + 1}: {problem.message}", problem.kind
        for place, turn in turns:
            if chat and chat.dialect.omits_text(turn):
                yield f"{label} {place + 1}: The chat template omits text written beside a call.", "omitted_text"


def _sketch(trajectory: Trajectory) -> list[Segment]:
    """Stands in for tokens when there is no model: the conversation's text, four bytes to a token."""
    messages = trajectory.messages
    parts = [message.content for message in messages[:1] if message.role == "system"]
    skipped = len(parts)
    parts += [f"{tool.name}{tool.description}{tool.parameters}" for tool in trajectory.tools]
    for message in messages[skipped:]:
        calls = (f"{call.name}{call.arguments}" for call in message.tool_calls)
        parts += [f"<|{message.role}|>".ljust(20), message.reasoning or "", message.content, *calls]
    text = "".join(parts).encode(errors="replace")
    ids = np.frombuffer(text + b" " * (-len(text) % 4), dtype=np.int32)
    return [Segment(ids, np.zeros(len(ids), dtype=np.float32))]


def _distribution(lengths: np.ndarray) -> tuple[dict[str, int], list[dict[str, int]]]:
    figures = np.percentile(lengths, [0, 50, 95, 100], method="higher")
    edges = np.unique(np.linspace(lengths.min(), lengths.max() + 1, 11).astype(int))
    bins = zip(pairwise(edges.tolist()), np.histogram(lengths, edges)[0].tolist(), strict=True)
    return (
        dict(zip(("min", "median", "p95", "max"), figures.astype(int).tolist(), strict=True)),
        [{"low": low, "high": high - 1, "rows": rows} for (low, high), rows in bins],
    )


@dataclass(frozen=True)
class RenderedSegment:
    file: str
    row: int
    side: str | None
    """`chosen` or `rejected`, for a pair."""
    text: str
    input_ids: list[int]
    trained: list[str]
    parts: list[tuple[str, bool]]
    """The text in order, and whether each part is trained."""


def render(
    source: str,
    chat: "ChatFormat",
    *,
    tools: Tools = None,
    columns: Mapping[str, str] | None = None,
    on_error: OnError = stop,
    counts: Counter[str] | None = None,
) -> Iterator[RenderedSegment]:
    """Each segment as training would see it under the default `dataset:` settings, at any length or outcome.

    `counts` receives what is left out, as `PreparedData.counts` has it.
    """
    from .examples import ExampleMaker

    settings = DatasetSettings.model_validate(source)
    counts = Counter() if counts is None else counts
    makers = {pairs: ExampleMaker(settings, chat, pairs, counts=counts) for pairs in (False, True)}
    decode = chat.tokenizer.backend_tokenizer.decode
    for record in read_records(source, tools, columns, on_error):
        is_pair = isinstance(record.item, PreferencePair)
        try:
            example = makers[is_pair].make(record) or ()
        except UserError as error:
            on_error(record.error(error))
            continue
        for side, segments in zip(("chosen", "rejected") if is_pair else (None,), example, strict=False):
            for segment in segments:
                ids = segment.ids.tolist()
                spans = enumerate(pairwise([0, *turn_spans(segment).ravel().tolist()]))
                parts = [
                    (decode(ids[start:end], skip_special_tokens=False), place % 2 == 1) for place, (start, end) in spans
                ]
                trained = [text for text, is_trained in parts if is_trained]
                yield RenderedSegment(
                    record.file, record.number, side, "".join(text for text, _ in parts), ids, trained, parts
                )
