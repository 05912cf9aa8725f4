"""The files of a run. Only the main rank writes, and whatever it writes appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from ..data.errors import UserError
from ..rollout.episode_files import RowWriter, episode_file, episode_files, read_rows
from .recipe import Pipeline, dump_recipe
from .settings import Recipe

FORMAT_VERSION = 1
# These may differ when a run resumes, since none of them changes what is learnt.
FREE_ON_RESUME = {
    *("output_dir", "save_steps", "save_total_limit", "report_to", "run_name", "concurrency", "engine", "device"),
    *("max_tree_tokens", "activation_checkpointing", "share_prefixes", "eval_steps", "eval_on_start"),
    *("max_outage_rate", "max_steps_without_signal", "max_sampler_kl"),
}


class RunFolder:
    def __init__(self, path: Path, writes: bool) -> None:
        self.path, self.writes = path, writes
        self.staging = path / ".partial"

    @contextmanager
    def claim(self, recipe: Recipe | Pipeline, resume: bool) -> Iterator[None]:
        """Hold the folder for this run alone. Results in it are never overwritten."""
        if not self.writes:
            yield
            return
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Give this one its own --output_dir.") from None
        with lock:
            shutil.rmtree(self.staging, ignore_errors=True)
            if self._holds_results():
                self._check_resumable(recipe, resume)
            with self.replacing(self.path / "recipe.yaml") as partial:
                partial.write_text(dump_recipe(recipe), encoding="utf-8")
            try:
                yield
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    @property
    def summary(self) -> dict[str, Any] | None:
        """Written last, so it marks a finished run."""
        file = self.path / "summary.json"
        return json.loads(file.read_text(encoding="utf-8")) if file.exists() else None

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [
            folder for folder in self.path.glob("checkpoint-*") if folder.name.removeprefix("checkpoint-").isdigit()
        ]
        return sorted(found, key=checkpoint_step)

    def metrics(self) -> list[dict[str, Any]]:
        file = self.path / "metrics.jsonl"
        return list(read_rows(file)) if file.exists() else []

    def rewind(self, step: int) -> None:
        """Forget what came after the checkpoint that the run resumes from. Those steps are about to be run again."""
        if self.writes and (rows := self.metrics()):
            self.write_rows(self.path / "metrics.jsonl", [row for row in rows if row["step"] <= step])
        for file in episode_files(self.path) if self.writes else []:
            number = file.stem.rpartition("-")[2]
            if number.isdigit() and int(number) > step:
                file.unlink()

    def log(self, row: dict[str, Any]) -> None:
        if self.writes:
            with RowWriter(self.path / "metrics.jsonl") as writer:
                writer.write(row)

    def write_episodes(self, name: str, step: int, rows: list[dict[str, Any]]) -> None:
        self.write_rows(episode_file(self.path, f"{name}-{step:06d}"), (row | {"step": step} for row in rows))

    def write_rows(self, file: Path, rows: Iterable[dict[str, Any]]) -> None:
        if self.writes:
            with self.replacing(file) as partial, RowWriter(partial, replace=True) as writer:
                for row in rows:
                    writer.write(row)

    def write_summary(self, summary: dict[str, Any]) -> dict[str, Any]:
        summary = {"format_version": FORMAT_VERSION} | summary
        if self.writes:
            with self.replacing(self.path / "summary.json") as partial:
                partial.write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")
        return summary

    @contextmanager
    def replacing(self, target: Path) -> Iterator[Path]:
        """A path to write a file or folder at. It takes the place of `target` once it is safely on disk."""
        self.staging.mkdir(exist_ok=True)
        yield self.staging / target.name
        self.publish(self.staging / target.name, target)

    def publish(self, partial: Path, target: Path) -> None:
        for file in [partial] if partial.is_file() else filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as written:
                os.fsync(written.fileno())
        target.parent.mkdir(exist_ok=True)
        if target.is_dir():
            self.remove(target)
        partial.replace(target)

    def remove(self, folder: Path) -> None:
        """Moved away first, so that a kill cannot leave half of it under its name."""
        self.staging.mkdir(exist_ok=True)
        shutil.rmtree(folder.rename(self.staging / f"removed-{folder.name}"))

    def _holds_results(self) -> bool:
        """A run that failed before it produced anything leaves only its recipe, and may be started again."""
        files = (file for file in self.path.rglob("*") if file.is_file())
        return any(file.name not in (".lock", "recipe.yaml") for file in files)

    def _check_resumable(self, recipe: Recipe | Pipeline, resume: bool) -> None:
        stored = self.path / "recipe.yaml"
        if not stored.exists():
            raise UserError(f"{self.path} holds other files. Choose an empty or new --output_dir.")
        if not resume:
            raise UserError(
                f"{self.path} already holds a run. Add --resume to go on with it, or choose another --output_dir."
            )
        before, now = yaml.safe_load(stored.read_bytes()), yaml.safe_load(dump_recipe(recipe))
        # A pipeline's stages check themselves.
        for key in sorted((before.keys() & now.keys() | {"stage"}) - FREE_ON_RESUME - {"stages"}):
            if before.get(key) != now.get(key):
                raise UserError(
                    f"Cannot resume {self.path}: `{key}` was {before.get(key)} and is now {now.get(key)}. "
                    "To train on from its weights with other settings, give its checkpoint as `adapter`."
                )


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
