"""What the runs are, which continues which, and their curves."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml
from fastapi import APIRouter

from .folder import RunsFolder
from .reading import Signature, parse_object, signature


@dataclass
class Run:
    id: str
    """Its path within the runs folder."""
    kind: str
    """sft, dpo, grpo, pipeline, rollout or eval."""
    model: str | None
    dialect: str | None
    finished: bool
    updated: float
    """When it was last written to, in seconds since 1970."""
    steps: int
    success: float | None
    """The latest held-out success, or an evaluation's accuracy."""
    has_episodes: bool
    continues: str | None = None
    """The run whose adapter it started from."""
    start_step: int = 0
    """The steps that its adapter had been trained for in those earlier runs."""


@dataclass
class Curve:
    steps: list[int] = field(default_factory=list)
    values: list[int | float | str] = field(default_factory=list)
    """A value that is not finite is a string, such as "NaN"."""


@dataclass
class RunDetail:
    recipe: str
    summary: dict[str, Any]
    curves: dict[str, Curve]


class Runs:
    def __init__(self, folder: RunsFolder) -> None:
        self.folder = folder
        self._known_curves: dict[Path, tuple[Signature | None, dict[str, Curve]]] = {}

    def all(self) -> list[Run]:
        """Each run comes after the one that it continues."""
        runs = {path: self._describe(path) for path, _ in self.folder.walk() if self.folder.is_run(path)}
        lineages = {path: self._lineage(path, runs) for path in runs}
        for path, run in runs.items():
            if earlier := lineages[path]:
                run.continues, run.start_step = earlier[-1][0].id, sum(steps for _, steps in earlier)
        order = {path: [*(run.id for run, _ in lineages[path]), runs[path].id] for path in runs}
        return [runs[path] for path in sorted(runs, key=order.__getitem__)]

    def detail(self, path: Path) -> RunDetail:
        recipe = self._bytes(path / "recipe.yaml").decode(errors="replace")
        return RunDetail(recipe, self._json(path / "summary.json"), self._curves(path))

    def _describe(self, path: Path) -> Run:
        recipe, summary, curves = self._recipe(path), self._json(path / "summary.json"), self._curves(path)
        job = self._json(path / "job.json")
        about = job | recipe | summary
        kind = "pipeline" if "stages" in recipe else recipe.get("stage")
        held_out = curves["eval_success"].values[-1] if "eval_success" in curves else summary.get("accuracy")
        # Rollouts append to their files, which leaves the time of the folder as it was.
        written = [path, path / "metrics.jsonl", path / "episodes", *(path / "episodes").glob("shard-*")]
        return Run(
            id=self.folder.name_of(path),
            kind=str(kind or ("eval" if "benchmark" in about else "rollout")),
            model=str(about["model"]) if about.get("model") else None,
            dialect=str(about["dialect"]) if about.get("dialect") else None,
            finished=bool(summary),
            updated=max((found[2] for found in map(signature, written) if found), default=0) / 1e9,
            steps=max((curve.steps[-1] for curve in curves.values()), default=0),
            success=held_out if isinstance(held_out, int | float) else None,
            has_episodes=(path / "episodes").is_dir() or (path / "outages").is_dir(),
        )

    def _lineage(self, path: Path, runs: dict[Path, Run]) -> list[tuple[Run, int]]:
        """The runs before this one, oldest first, each with the steps taken from it."""
        lineage, seen = [], {path}
        while adapter := self._starting_adapter(path):
            path = adapter if adapter in runs else adapter.parent
            if path in runs and runs[path].kind == "pipeline":
                stages = self._json(path / "summary.json").get("stages") or [""]
                path = path / list(stages)[-1]
            if path not in runs or path in seen:
                break
            seen.add(path)
            step = adapter.name.removeprefix("checkpoint-")
            lineage.insert(0, (runs[path], int(step) if step.isdecimal() and adapter != path else runs[path].steps))
        return lineage

    def _starting_adapter(self, path: Path) -> Path | None:
        """A recipe's paths are relative to a folder that is not recorded, so this goes by its own `output_dir`."""
        recipe = self._json(path / "job.json") | self._recipe(path)
        if not isinstance(adapter := recipe.get("adapter"), str) or not adapter:
            return None
        own = str(recipe.get("output_dir") or path)
        if Path(adapter).is_absolute() != Path(own).is_absolute():
            return Path(adapter).expanduser().resolve()
        return (path / os.path.relpath(adapter, own)).resolve()

    def _recipe(self, path: Path) -> dict[str, Any]:
        return _parse_recipe(self._bytes(path / "recipe.yaml"))

    def _curves(self, path: Path) -> dict[str, Curve]:
        file = path / "metrics.jsonl"
        if not self.folder.holds(file):
            return {}
        version, known = signature(file), self._known_curves.get(file)
        if known is None or known[0] != version:
            known = self._known_curves[file] = version, _read_curves(file)
        return known[1]

    def _json(self, file: Path) -> dict[str, Any]:
        return parse_object(self._bytes(file)) or {}

    def _bytes(self, file: Path) -> bytes:
        return _read(file) if self.folder.holds(file) else b""


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # A resume removes files.
        return b""


@lru_cache(maxsize=1024)
def _parse_recipe(text: bytes) -> dict[str, Any]:
    """Not validated: the files and modules that it names need not be on this machine."""
    try:
        recipe = yaml.safe_load(text)
    except (yaml.YAMLError, ValueError):
        return {}
    return recipe if isinstance(recipe, dict) else {}


def _read_curves(file: Path) -> dict[str, Curve]:
    rows = [row for row in map(parse_object, _read(file).splitlines()) if row and isinstance(row.get("step"), int)]
    curves = defaultdict(Curve)
    for row in sorted(rows, key=lambda row: row["step"]):
        for name, value in row.items():
            if name != "step" and (isinstance(value, int | float) or value in ("NaN", "Infinity", "-Infinity")):
                curves[name].steps.append(row["step"])
                curves[name].values.append(value)
    return dict(curves)


def run_routes(runs: Runs) -> APIRouter:
    router = APIRouter(tags=["Runs"])

    @router.get("/runs")
    def list_runs() -> list[Run]:
        """Every training run, pipeline, rollout and evaluation in the runs folder."""
        return runs.all()

    @router.get("/run")
    def read_run(run: str) -> RunDetail:
        """A run's recipe, its summary, and every metric by step."""
        return runs.detail(runs.folder.run(run))

    return router
