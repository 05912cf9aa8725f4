"""The files of a run. Only the main rank writes, and whatever it writes appears whole or not at all."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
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
ORIGIN_FILE = "origin.json"
RECIPE_HEADER = "# Written by `tooltune train`, with every default filled in.\n"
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
        self.on_metrics: Callable[[dict[str, Any]], None] = lambda row: None
        self.on_episodes: Callable[[str, int, list[dict[str, Any]]], None] = lambda name, step, rows: None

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
            self.check_free(recipe, resume)
            shutil.rmtree(self.staging, ignore_errors=True)
            try:
                if not self.finished(recipe):
                    (self.path / "summary.json").unlink(missing_ok=True)
                    with self.replacing(self.path / "recipe.yaml") as partial:
                        partial.write_text(RECIPE_HEADER + dump_recipe(recipe), encoding="utf-8")
                yield
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    def check_free(self, recipe: Recipe | Pipeline, resume: bool) -> None:
        """Raise unless the folder is new, or is this recipe's own and may be resumed."""
        stored = self.path / "recipe.yaml"
        files = [file.relative_to(self.path).parts for file in self.path.rglob("*") if file.is_file()]
        files = [parts for parts in files if not {".lock", ".partial"} & set(parts)]
        if files and not (stored.is_file() and stored.read_bytes().startswith(RECIPE_HEADER.strip().encode())):
            raise UserError(f"{self.path} holds other files. Choose an empty or new --output_dir.")
        # A run that failed before it produced anything may simply be started again.
        if all(parts[-1] == "recipe.yaml" or "wandb" in parts for parts in files):
            return
        if not resume:
            raise UserError(
                f"{self.path} already holds a run. Add --resume to go on with it, or choose another --output_dir."
            )
        before, now = yaml.safe_load(stored.read_bytes()), yaml.safe_load(dump_recipe(recipe))
        compared = {"stage"} if isinstance(recipe, Pipeline) else before.keys() & now.keys() | {"stage"}
        for key in sorted(compared - FREE_ON_RESUME):
            if before.get(key) != now.get(key):
                raise UserError(
                    f"Cannot resume {self.path}: `{key}` was {before.get(key)} and is now {now.get(key)}. "
                    "Choose another --output_dir. To train on from a checkpoint there, give it as `adapter`."
                )
        for stage in recipe.stages if isinstance(recipe, Pipeline) else ():
            RunFolder(Path(stage.output_dir or ""), writes=False).check_free(stage, resume)

    def check_visible(self) -> None:
        if not (self.path / "recipe.yaml").is_file():
            raise UserError(f"This machine does not see {self.path}. Put output_dir on a shared file system.")

    def finished(self, recipe: Recipe | Pipeline) -> dict[str, Any] | None:
        """The summary, which is written last. A pipeline that has been given more stages is no longer finished."""
        file = self.path / "summary.json"
        summary = json.loads(file.read_bytes()) if file.exists() else None
        if summary and isinstance(recipe, Pipeline) and list(summary["stages"]) != recipe.names:
            return None
        return summary

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = [
            folder for folder in self.path.glob("checkpoint-*") if folder.name.removeprefix("checkpoint-").isdigit()
        ]
        return sorted(found, key=checkpoint_step)

    def metrics(self) -> list[dict[str, Any]]:
        file = self.path / "metrics.jsonl"
        return list(read_rows(file)) if file.exists() else []

    def rewind(self, origin: dict[str, Any]) -> Path | None:
        """The checkpoint to resume from, if any. What came after it is forgotten, since it is about to be run again."""
        checkpoint = next(reversed(self.checkpoints()), None)
        if checkpoint:
            self._check_origin(json.loads((checkpoint / ORIGIN_FILE).read_bytes()), origin)
        step = checkpoint_step(checkpoint) if checkpoint else 0
        if self.writes and (rows := self.metrics()):
            self.write_rows(self.path / "metrics.jsonl", [row for row in rows if checkpoint and row["step"] <= step])
        for file in episode_files(self.path) if self.writes else []:
            number = file.stem.rpartition("-")[2]
            if number.isdigit() and int(number) > step:
                file.unlink()
        return checkpoint

    def log(self, row: dict[str, Any]) -> None:
        if self.writes:
            with RowWriter(self.path / "metrics.jsonl") as writer:
                writer.write(row)
            self.on_metrics(row)

    def write_episodes(self, name: str, step: int, rows: list[dict[str, Any]]) -> None:
        rows = [row | {"step": step} for row in rows]
        self.write_rows(episode_file(self.path, f"{name}-{step:06d}"), rows)
        self.on_episodes(name, step, rows)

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
        for written in [*partial.rglob("*"), partial]:
            _sync(written)
        target.parent.mkdir(exist_ok=True)
        if target.is_dir():
            self.remove(target)
        partial.replace(target)
        _sync(target.parent)

    def remove(self, folder: Path) -> None:
        """Moved away first, so that a kill cannot leave half of it under its name."""
        self.staging.mkdir(exist_ok=True)
        shutil.rmtree(folder.rename(self.staging / f"removed-{folder.name}"))

    def _check_origin(self, before: dict[str, Any], now: dict[str, Any]) -> None:
        changes = {
            "data": "the data or the tasks have changed since it started",
            "adapter": "the adapter that is its reference has changed since it started",
            "layout": f"its optimiser was saved under {before['layout']}, and this is {now['layout']}",
        }
        for key, change in changes.items():
            if before[key] != now[key]:
                raise UserError(f"Cannot resume {self.path}: {change}.")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
