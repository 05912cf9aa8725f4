"""A recipe's `dataset:` as training examples, read and tokenised once."""

import glob
import hashlib
import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .dataset_settings import DatasetSettings, Source
from .files import find_files, read_rows
from .openai_format import from_row
from .reading import read_trajectories
from .store import Example, StoredExamples, cache_folder
from .tables import load_from_hub
from .trajectory import Trajectory

if TYPE_CHECKING:
    from .chat_format import ChatFormat

__all__ = ["DatasetSettings", "Example", "PreparedData", "Source", "prepare", "read_trajectories"]


@dataclass(frozen=True)
class PreparedData:
    train: Sequence[Example]
    validation: Sequence[Example]
    counts: dict[str, int]
    """`rows` read, of which `skipped` were unreadable and `filtered` left out; then a count for each reason."""
    fingerprint: str
    """Equal for the same examples in the same order."""
    longest: int
    """The tokens in the longest segment of either split."""
    validation_file: Path
    """The held-out rows as OpenAI chat JSON Lines, with the recipe's system prompt. Of a pair, the chosen side."""

    def validation_trajectories(self) -> list[Trajectory]:
        return [from_row(row.data) for row in read_rows(self.validation_file)] if self.validation else []


def prepare(
    settings: DatasetSettings,
    chat: "ChatFormat",
    *,
    pairs: bool,
    max_length: int | None,
    tools: str | None,
    seed: int,
    transform: Callable[[Trajectory], list[Trajectory]] | None = None,
    transform_key: str = "",
) -> PreparedData:
    """Read and tokenise once, then serve from the cache. `transform_key` must change when `transform` does."""
    from filelock import FileLock

    from .building import build
    from .examples import ExampleMaker

    key = _cache_key(settings, tools, [chat.fingerprint, pairs, max_length, seed, transform_key])
    folder = cache_folder() / "datasets" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(mode=0o700)
            try:
                build(partial, ExampleMaker(settings, chat, pairs, max_length, transform), tools, seed)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    summary = json.loads((folder / "summary.json").read_text(encoding="utf-8"))
    train, validation = (
        StoredExamples(folder, 1 + pairs, np.load(folder / f"{split}.npy")) for split in ("train", "validation")
    )
    longest = max(train.longest, validation.longest)
    return PreparedData(
        train, validation, summary["counts"], summary["fingerprint"], longest, folder / "validation.jsonl"
    )


def _cache_key(settings: DatasetSettings, tools: str | None, others: list[Any]) -> str:
    """Covers the contents of every file read, and the code that reads them."""
    sources = [tools, *(path for source in settings.sources for path in (source.path, source.tools))]
    if isinstance(settings.validation, str):
        sources.append(settings.validation)
    sources.append(f"{glob.escape(str(Path(__file__).parent))}/**/*.py")
    contents = [_contents(source) for source in sources if source]
    return hashlib.sha256(json.dumps([settings.model_dump(mode="json"), contents, others]).encode()).hexdigest()[:32]


def _contents(source: str) -> list[str]:
    if (files := find_files(source)) is None:
        return [load_from_hub(source)._fingerprint]
    digests = []
    for file in files:
        with file.open("rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests
