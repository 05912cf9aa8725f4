"""An evaluation's rows, and the folder that keeps them."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..data.conversion import write_rows
from ..data.values import text_of
from ..rollout.environment import Environment, Task
from ..rollout.episode import Episode
from ..rollout.episode_files import read_episodes, read_rows
from ..rollout.rewards.answers import final_answer
from .benchmark import Benchmark
from .failures import classify
from .summary import Outcome, Summary, summarize

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    about: dict[str, Any]
    """What was measured: `benchmark` and `scorer`, and the model or the predictions."""
    summary: Summary
    metrics: dict[str, float]
    notes: list[str]

    def to_json(self) -> dict[str, Any]:
        figures = asdict(self.summary) | {"metrics": self.metrics, "notes": self.notes}
        return {"format_version": FORMAT_VERSION} | self.about | figures


def describe(name: str, environment: Environment) -> dict[str, Any]:
    scorer = environment.scorer if isinstance(environment, Benchmark) else "the environment's verifier"
    return {"benchmark": name, "scorer": scorer}


def graded_row(environment: Environment, task: Task, episode: Episode) -> dict[str, Any]:
    """The episode's row, with what a reader needs in order to see why it passed or failed."""
    row = episode.to_row() | {"split": "test"}
    if isinstance(environment, Benchmark):
        row |= {"group": task.data.get("group"), "predicted": environment.prediction(task, episode.trajectory)}
        if task.answer is None:
            row |= {"success": None, "reward": None, "rewards": {}}
    else:
        row["predicted"] = {"prediction": final_answer(episode.trajectory) or ""}
    opening = ascii([message.content for message in task.opening])
    return row | {
        "expected": text_of(task.answer) if isinstance(task.answer, str | int | float | list | dict) else None,
        "failure": classify(row).value if row["success"] is False else None,
        "task_digest": hashlib.sha256(opening.encode()).hexdigest()[:12],
    }


def rows_of(folder: Path) -> Iterator[dict[str, Any]]:
    """One row for each attempt: its episode, or its latest outage if it has none yet."""
    lost = (row for file in sorted((folder / "outages").glob("*.jsonl")) for row in read_rows(file))
    outages = {(row["task_id"], row["sample"]): row for row in lost}
    for row in read_episodes(folder):
        outages.pop((row["task_id"], row["sample"]), None)
        yield row
    yield from outages.values()


def conclude(
    environment: Environment, about: dict[str, Any], rows: Iterable[Mapping[str, Any]], folder: Path | None
) -> Result:
    """Sum the rows up, and write the summary, the predictions and any submission into the folder."""
    outcomes, predicted = [], defaultdict(dict)
    for row in rows:
        outcomes.append(Outcome.of(row))
        if row["outage"] is None and "predicted" in row:
            predicted[row["task_id"]][row["sample"]] = row["predicted"]
    summary, graded = summarize(outcomes), [outcome for outcome in outcomes if outcome.success is not None]
    metrics, notes, files = {}, _notes(summary, outcomes), {}
    if isinstance(environment, Benchmark):
        attempts = {task: [one for _, one in sorted(predicted[task].items())] for task in sorted(predicted)}
        answers = {task: [one.get("prediction", "") for one in tried] for task, tried in attempts.items()}
        files["predictions.jsonl"] = [{"id": task} | one for task, tried in attempts.items() for one in tried]
        files["submission.jsonl"] = environment.submission(answers)
        if graded:
            metrics = environment.metrics(graded)
            notes += environment.cautions
    result = Result(about, summary, metrics, notes)
    if folder is not None:
        for name in filter(files.get, files):
            write_rows(folder / name, files[name])
        if files.get("submission.jsonl"):
            notes.append(f"The leaderboard takes {folder / 'submission.jsonl'}.")
        (folder / "summary.json").write_text(json.dumps(result.to_json(), indent=2), encoding="utf-8")
    return result


def _notes(summary: Summary, outcomes: list[Outcome]) -> list[str]:
    notes = []
    if summary.bounds:
        cause = next(outcome.outage for outcome in reversed(outcomes) if outcome.outage is not None)
        notes.append(
            f"{summary.outages} not graded because of outages; with them, success lies between "
            f"{summary.bounds[0]:.1%} and {summary.bounds[1]:.1%}. The last outage: {cause}"
        )
    if unanswered := summary.not_graded - summary.outages:
        notes.append(f"{unanswered} not graded because the benchmark publishes no answer to them.")
    return notes
