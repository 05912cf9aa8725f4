"""Evaluations side by side, compared task by task."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from ..data.errors import UserError
from ..data.values import text_of
from .results import rows_of
from .statistics import Interval, difference_interval, paired_p_value
from .summary import Outcome, Summary, summarize, verdicts_by_task

_EXCERPT_CHARACTERS = 600


@dataclass(frozen=True)
class Excerpt:
    """Enough of an episode to see why it passed or failed."""

    request: str
    expected: str
    predicted: str
    failure: str | None
    task_digest: str | None

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> Self:
        opening = row["messages"][: row.get("opening_length")]
        request = next((message["content"] for message in reversed(opening) if message["role"] == "user"), "")
        predicted = next(iter(row.get("predicted", {}).values()), "")
        texts = (_shortened(text_of(text)) for text in (request, row.get("expected"), predicted))
        return cls(next(texts), next(texts), next(texts), row.get("failure"), row.get("task_digest"))


@dataclass(frozen=True)
class Run:
    label: str
    about: dict[str, Any]
    summary: Summary
    rates: dict[str, float]
    """Each graded task's share of successes."""
    excerpts: dict[tuple[str, bool], Excerpt]
    """By task and verdict."""

    @classmethod
    def read(cls, folder: Path, label: str) -> Self:
        about = _about(folder)
        outcomes, excerpts = [], {}
        for row in rows_of(folder):
            outcomes.append(outcome := Outcome.of(row))
            if outcome.success is not None:
                excerpts.setdefault((outcome.task_id, outcome.success), Excerpt.of(row))
        if not excerpts:
            raise UserError(f"{folder} holds no graded episodes.")
        rates = {task: fmean(verdicts) for task, verdicts in verdicts_by_task(outcomes).items()}
        return cls(label, about, summarize(outcomes), rates, excerpts)

    def excerpt(self, task: str, success: bool = True) -> Excerpt:
        return self.excerpts.get((task, success)) or self.excerpts[task, not success]


@dataclass(frozen=True)
class Change:
    """From one run to another, on the tasks that both have graded."""

    before: str
    after: str
    tasks: int
    difference: float
    interval: Interval
    p_value: float
    gained: list[str]
    lost: list[str]

    @classmethod
    def between(cls, before: Run, after: Run) -> Self:
        for key in ("benchmark", "scorer"):
            if before.about[key] != after.about[key]:
                raise UserError(
                    f"{before.label} and {after.label} cannot be compared: "
                    f"the {key} of one is '{before.about[key]}', and of the other '{after.about[key]}'."
                )
        common = sorted(before.rates.keys() & after.rates.keys())
        if not common:
            raise UserError(f"{before.label} and {after.label} have no graded task in common.")
        for task in common:
            if before.excerpt(task).task_digest != after.excerpt(task).task_digest:
                raise UserError(f"{before.label} and {after.label} used different data: task '{task}' is not the same.")
        differences = [after.rates[task] - before.rates[task] for task in common]
        by_size = sorted(zip(common, differences, strict=True), key=lambda pair: -abs(pair[1]))
        return cls(
            before.label,
            after.label,
            len(common),
            fmean(differences),
            difference_interval(differences),
            paired_p_value(differences),
            [task for task, difference in by_size if difference > 0],
            [task for task, difference in by_size if difference < 0],
        )

    @property
    def verdict(self) -> str:
        return "no clear change" if self.p_value >= 0.05 else "better" if self.difference > 0 else "worse"


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, Run]
    changes: list[Change]
    """Each run against the one before it, and then the last against the first."""

    @classmethod
    def of(cls, folders: Sequence[Path], labels: Sequence[str] = ()) -> Self:
        labels = labels or _labels(folders)
        if len(folders) < 2:
            raise UserError("Name two or more evaluation folders to compare.")
        if not len(folders) == len(labels) == len(set(labels)):
            raise UserError("Give each folder once, and with --labels one different label for each.")
        runs = list(map(Run.read, folders, labels))
        pairs = [*pairwise(runs), *([(runs[0], runs[-1])] if len(runs) > 2 else [])]
        return cls({run.label: run for run in runs}, [Change.between(*pair) for pair in pairs])

    @property
    def about(self) -> dict[str, Any]:
        return next(iter(self.runs.values())).about

    @property
    def summaries(self) -> dict[str, Summary]:
        return {label: run.summary for label, run in self.runs.items()}

    @property
    def metrics(self) -> dict[str, dict[str, float]]:
        return {label: run.about["metrics"] for label, run in self.runs.items()}

    @property
    def notes(self) -> list[str]:
        notes = [
            f"{label}: {run.summary.outages} not graded because of outages, so success lies between "
            f"{run.summary.bounds[0]:.1%} and {run.summary.bounds[1]:.1%}."
            for label, run in self.runs.items()
            if run.summary.bounds
        ]
        if len({frozenset(run.rates) for run in self.runs.values()}) > 1:
            notes.append("The runs graded different tasks. Each change is measured on the tasks that both have.")
        if len({run.about.get("temperature") for run in self.runs.values()} - {None}) > 1:
            notes.append("The runs were sampled at different temperatures.")
        return notes

    def to_json(self) -> dict[str, Any]:
        return {
            "benchmark": self.about["benchmark"],
            "scorer": self.about["scorer"],
            "runs": [
                {"label": label, "metrics": run.about["metrics"]} | asdict(run.summary)
                for label, run in self.runs.items()
            ],
            "changes": [asdict(change) | {"verdict": change.verdict} for change in self.changes],
            "notes": self.notes,
        }


def _about(folder: Path) -> dict[str, Any]:
    try:
        about = json.loads((folder / "summary.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        about = None
    if not isinstance(about, dict) or "scorer" not in about:
        raise UserError(f"{folder} is not a finished evaluation. `tooltune eval run` writes one, or goes on with it.")
    return about


def _labels(folders: Sequence[Path]) -> list[str]:
    """What is left of each path without the parts that all of them share."""
    paths = [folder.resolve().parts for folder in folders]
    start = _shared(paths)
    end = _shared([parts[start:][::-1] for parts in paths])
    return ["/".join(parts[start : len(parts) - end]) or parts[-1] for parts in paths]


def _shared(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


def _shortened(text: str) -> str:
    return text if len(text) <= _EXCERPT_CHARACTERS else f"{text[:_EXCERPT_CHARACTERS]}…"
