"""Which evaluation tasks also appear in training data."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..data.files import Row
from ..data.trajectory import Message

SHINGLE_WORDS = 5
# Chinese and Japanese have no spaces, so each of their characters is a word.
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W\u3040-\u30ff\u3400-\u9fff]+")

Shingle = tuple[str, ...]


@dataclass(frozen=True)
class Overlap:
    task_id: str
    share: float
    """Of the task's runs of five words, those that the training row has too."""
    file: str
    row: int
    text: str


def user_texts(messages: Iterable[Message]) -> list[str]:
    return [message.content for message in messages if message.role == "user"]


def find_overlap(tasks: Mapping[str, Sequence[str]], training: Iterable[Row], threshold: float) -> list[Overlap]:
    """Each task's closest training row, if it reaches the threshold. All of a row's text counts, in any layout."""
    sizes, holders = {}, defaultdict(list)
    for task_id, texts in tasks.items():
        sizes[task_id] = len(shingles := _shingles(texts))
        for shingle in shingles:
            holders[shingle].append(task_id)
    closest: dict[str, Overlap] = {}
    for row in training:
        shared = _shingles(_texts(row.data)) & holders.keys()
        for task_id, count in Counter(task_id for shingle in shared for task_id in holders[shingle]).items():
            share = count / sizes[task_id]
            if share >= threshold and (task_id not in closest or share > closest[task_id].share):
                closest[task_id] = Overlap(task_id, share, row.file, row.number, " ".join(tasks[task_id]))
    return sorted(closest.values(), key=lambda overlap: (-overlap.share, overlap.task_id))


def _shingles(texts: Iterable[str]) -> set[Shingle]:
    """A text that is shorter than a shingle is one, so it matches only a whole text."""
    shingles = set()
    for text in texts:
        if words := _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
            shingles.update(zip(*(words[start:] for start in range(min(SHINGLE_WORDS, len(words)))), strict=False))
    return shingles


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
