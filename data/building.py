"""Fills a cache folder: every source's examples, the validation split and the mix."""

import hashlib
import json
import logging
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm.auto import tqdm

from .conversion import write_rows
from .dataset_settings import Source
from .errors import UserError
from .examples import ExampleMaker
from .files import OnError, RowError
from .openai_format import to_row
from .reading import Record, read_records
from .store import Example, write_examples

logger = logging.getLogger(__name__)
_SKIPS_SHOWN = 5


class _Index:
    """For each example: its place among the records, its source, and digests of its tokens and of its task."""

    def __init__(self) -> None:
        self.places, self.origins, self.contents, self.tasks = (array("q") for _ in range(4))


def build(folder: Path, maker: ExampleMaker, tools: str | None, seed: int) -> None:
    settings, counts = maker.settings, maker.counts
    sources = list(settings.sources)
    if isinstance(settings.validation, str):
        sources.append(Source(path=settings.validation))
    index = _Index()
    write_examples(folder, _examples(sources, maker, tools, index))
    origin, content = np.array(index.origins), np.array(index.contents)
    random = np.random.default_rng(seed)
    if isinstance(settings.validation, str):
        held_out = origin == len(settings.sources)
        leaked = held_out & np.isin(content, content[~held_out])
        counts["validation_rows_also_in_train"] = int(leaked.sum())
        validation = np.flatnonzero(held_out & ~leaked)
    else:
        held_out = _hold_out(np.array(index.tasks), content, settings.validation or 0.0, random)
        validation = np.flatnonzero(held_out)
    train = np.concatenate(
        [
            _weighted(np.flatnonzero(~held_out & (origin == number)), source.weight, random)
            for number, source in enumerate(settings.sources)
        ]
    )
    summary = {name: counts[name] for name in ("rows", "skipped", "filtered", "cut_turns")} | dict(+counts)
    if not len(train):
        raise UserError(_nothing_left(summary, maker.max_length))
    if settings.validation and not len(validation):
        raise UserError("No row is left for validation: every one repeats a training row or shares its task.")
    np.save(folder / "train.npy", train)
    np.save(folder / "validation.npy", validation)
    if places := {index.places[example] for example in validation}:
        records = enumerate(_records(sources, maker, tools, on_error=lambda _: None))  # counted in the first pass
        rows = (to_row(maker.with_defaults(record.sides[0])) for place, (_, record) in records if place in places)
        write_rows(folder / "validation.jsonl", rows)
    with (folder / "trained").open("rb") as trained:
        fingerprint = hashlib.file_digest(trained, "sha256")
    fingerprint.update(content[train].tobytes())
    summary |= {"train": len(train), "validation": len(validation)}
    described = {"counts": summary, "fingerprint": fingerprint.hexdigest()[:32]}
    (folder / "summary.json").write_text(json.dumps(described), encoding="utf-8")


def _records(
    sources: list[Source], maker: ExampleMaker, tools: str | None, on_error: OnError
) -> Iterator[tuple[int, Record]]:
    """Every record, with the number of its source."""
    for origin, source in enumerate(sources):
        columns = {str(ours): theirs for ours, theirs in (maker.settings.columns | source.columns).items()}
        record = None
        for record in read_records(source.path, source.tools or tools, columns, on_error):
            yield origin, record
        if record is None:
            raise UserError(f"{source.path} holds no rows that can be read.")


def _examples(sources: list[Source], maker: ExampleMaker, tools: str | None, index: _Index) -> Iterator[Example]:
    counts = maker.counts

    def skip(error: RowError) -> None:
        if not maker.settings.skip_bad_rows:
            raise UserError(f"{error}\nTo count and skip such rows, set dataset.skip_bad_rows: true.") from None
        counts.update(["rows", "skipped"])
        if counts["skipped"] <= _SKIPS_SHOWN:
            logger.warning("Skipped %s", error)

    records = tqdm(
        _records(sources, maker, tools, skip), "Tokenising", unit=" rows", delay=2, disable=None, leave=False
    )
    for place, (origin, record) in enumerate(records):
        try:
            validating = origin == len(maker.settings.sources)
            example = maker.make(record) if maker.admits(record, validating=validating) else None
        except UserError as error:
            skip(record.error(error))
            continue
        counts["sub_agent_sessions" if record.part else "rows"] += 1
        if example:
            content = _digest(maker.identity(record, example))
            task_id = record.sides[0].task_id
            index.places.append(place)
            index.origins.append(origin)
            index.contents.append(content)
            index.tasks.append(content if task_id is None else _digest(f"{origin}:{task_id!a}".encode()))
            yield example


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def _hold_out(tasks: NDArray, content: NDArray, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """Whole tasks are held out, and a row's copies all stay on one side."""
    groups = np.unique(tasks)
    if not share or len(groups) < 2:
        return np.zeros(len(tasks), dtype=bool)
    size = min(max(round(share * len(groups)), 1), len(groups) - 1)
    return np.isin(content, content[np.isin(tasks, random.choice(groups, size, replace=False))])


def _weighted(rows: NDArray, weight: float, random: np.random.Generator) -> NDArray[np.int64]:
    if not len(rows):
        return rows
    copies, extra = divmod(max(round(weight * len(rows)), 1), len(rows))
    return np.concatenate([np.tile(rows, copies), np.sort(random.choice(rows, extra, replace=False))])


def _nothing_left(counts: dict[str, int], max_length: int | None) -> str:
    reasons = [f"{number} {name}" for name, number in counts.items() if name.startswith(("filtered_", "skipped"))]
    message = f"Nothing is left to train on. Of {counts['rows']} rows: {', '.join(reasons).replace('_', ' ')}."
    if counts.get("filtered_too_long"):
        message += f" Raise max_length (now {max_length}): `tooltune data inspect --model` shows the lengths."
    if counts.get("filtered_failed"):
        message += " To imitate failed attempts too, set dataset.keep_failed: true."
    return message
