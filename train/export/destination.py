"""A new folder that appears whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from ...data.errors import UserError


@contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A folder to fill, beside `target`. It is renamed at the end, which the system refuses over any file."""
    _refuse_occupied(target)
    if target == Path.cwd() or target.is_mount():
        raise UserError(f"An export cannot take the place of {target}. Name a new folder inside it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{target.name}.partial-", dir=target.parent) as scratch:
        folder = Path(scratch) / target.name
        folder.mkdir()
        yield folder
        for file in filter(Path.is_file, folder.rglob("*")):
            # safetensors writes for the owner alone, and a server often runs as another user.
            file.chmod(folder.stat().st_mode & 0o666)
            with file.open("rb") as written:
                os.fsync(written.fileno())
        _refuse_occupied(target)
        folder.rename(target)


def _refuse_occupied(target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} already exists, and an export overwrites nothing. Choose a new or empty folder.")
