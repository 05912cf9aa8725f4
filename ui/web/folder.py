"""The folder that the page was pointed at. Nothing outside it is reached through it, and nothing in it is written."""

import os
from collections.abc import Iterator
from pathlib import Path

from .reading import NotFound

MAX_DEPTH = 5
_NOT_SEARCHED = ("episodes", "outages", "adapter", "best-adapter", "wandb", "node_modules", "__pycache__")


class RunsFolder:
    def __init__(self, root: Path) -> None:
        self.root = root.expanduser().resolve()

    def holds(self, path: Path) -> bool:
        """Whether the path exists, and is still inside once its links are followed."""
        try:
            return path.resolve(strict=True).is_relative_to(self.root)
        except (OSError, ValueError, RuntimeError):
            return False

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def walk(self) -> Iterator[tuple[Path, list[str]]]:
        """Each folder that could be a run or hold data, with the names of its files."""
        for parent, folders, files in os.walk(self.root):
            path = Path(parent)
            searched = len(path.relative_to(self.root).parts) < MAX_DEPTH and "pyvenv.cfg" not in files
            folders[:] = sorted(
                name
                for name in folders
                if searched and name not in _NOT_SEARCHED and not name.startswith((".", "checkpoint-"))
            )
            yield path, sorted(files)

    def is_run(self, path: Path) -> bool:
        return any(self.holds(path / name) for name in ("recipe.yaml", "metrics.jsonl", "episodes", "outages"))

    def run(self, name: str) -> Path:
        path = self.root / name
        if not (self.holds(path) and self.is_run(path)):
            raise NotFound(f"There is no run '{name}'.")
        return path.resolve()
