"""Tokenised examples on disk: written in one pass, then memory-mapped."""

import os
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray

from .segment import Segment

Example = tuple[list[Segment], ...]
"""One side for SFT; chosen and rejected for DPO."""


def cache_folder() -> Path:
    if chosen := os.environ.get("TOOLTUNE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tooltune"


def write_examples(folder: Path, examples: Iterable[Example]) -> None:
    token_ends, segment_ends = array("q", [0]), array("q", [0])
    with (folder / "ids").open("wb") as ids, (folder / "trained").open("wb") as trained:
        for example in examples:
            for side in example:
                for segment in side:
                    ids.write(segment.ids.tobytes())
                    trained.write((segment.weights > 0).tobytes())
                    token_ends.append(token_ends[-1] + len(segment))
                segment_ends.append(len(token_ends) - 1)
    np.save(folder / "token_ends.npy", token_ends)
    np.save(folder / "segment_ends.npy", segment_ends)


class StoredExamples(Sequence[Example]):
    """The examples at `indices` of a folder that `write_examples` filled."""

    def __init__(self, folder: Path, sides: int, indices: NDArray[np.int64]) -> None:
        self._folder, self._sides, self._indices = folder, sides, indices
        self._ids = np.memmap(folder / "ids", np.int32, "r")
        self._trained = np.memmap(folder / "trained", np.bool_, "r")
        self._token_ends = np.load(folder / "token_ends.npy", mmap_mode="r")
        self._segment_ends = np.load(folder / "segment_ends.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "StoredExamples": ...
    def __getitem__(self, index: int | slice) -> "Example | StoredExamples":
        if isinstance(index, slice):
            return StoredExamples(self._folder, self._sides, self._indices[index])
        first = int(self._indices[index]) * self._sides
        ends = self._segment_ends
        sides = range(first, first + self._sides)
        return tuple([self._segment(number) for number in range(ends[side], ends[side + 1])] for side in sides)

    @property
    def longest(self) -> int:
        """The length of the longest segment."""
        examples = np.maximum.reduceat(np.diff(self._token_ends), self._segment_ends[: -1 : self._sides])
        return int(examples[self._indices].max(initial=0))

    def _segment(self, number: int) -> Segment:
        tokens = slice(*self._token_ends[number : number + 2])
        return Segment(np.array(self._ids[tokens]), np.array(self._trained[tokens], dtype=np.float32))
