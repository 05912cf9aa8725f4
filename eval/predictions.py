"""Grading predictions that were made elsewhere, with the scorer that grades played episodes."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..data.conversion import write_rows
from ..data.errors import UserError
from ..data.files import Row, RowError, read_rows
from ..data.openai_format import call_from_openai
from ..data.trajectory import Message, Trajectory
from ..data.values import decoded, text_of
from ..rollout.environment import Session, Task
from ..rollout.episode import MAIN, Episode, StopReason, Transcript
from ..rollout.episode_files import episode_file
from ..rollout.errors import Outage
from .benchmark import Benchmark
from .failures import Failure
from .questions import cell_text
from .results import Result, conclude, describe, graded_row
from .summary import COSTS


async def score_predictions(
    benchmark: Benchmark,
    name: str,
    source: str,
    folder: Path | None = None,
    *,
    skip_missing: bool = False,
    concurrency: int = 16,
) -> Result:
    """Lines with the same id are repeated attempts. A task without a line is wrong, unless `skip_missing`."""
    if folder is not None and folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Choose another output folder.")
    tasks = {task.id: task for task in benchmark.tasks("test")}
    replies = _read(source, tasks)
    absent = [] if skip_missing else [task for task in tasks.values() if task.id not in replies]
    attempts = [(tasks[task], sample, reply) for task in replies for sample, reply in enumerate(replies[task])]
    waiting, rows = iter(attempts), []
    with tqdm(total=len(attempts), desc="Grading", delay=2, disable=None, leave=False) as bar:

        async def work() -> None:
            for attempt in waiting:
                rows.append(await _grade(benchmark, *attempt))
                bar.update()

        async with benchmark:
            workers = [asyncio.create_task(work()) for _ in range(concurrency)]
            try:
                await asyncio.gather(*workers)
            finally:
                for worker in workers:
                    worker.cancel()
                await asyncio.gather(*workers, return_exceptions=True)
            for task in absent:
                row = await _grade(benchmark, task, 0, [])
                del row["predicted"]
                rows.append(row | {"failure": Failure.NO_PREDICTION.value})
    rows.sort(key=lambda row: (row["task_id"], row["sample"]))
    if folder is not None:
        write_rows(episode_file(folder, "predictions"), rows)
    result = conclude(benchmark, describe(name, benchmark) | {"predictions": source}, rows, folder)
    if missing := result.summary.failures.get(Failure.NO_PREDICTION):
        result.notes.append(f"{missing} tasks have no prediction and count as wrong. --skip-missing leaves them out.")
    return result


async def _grade(benchmark: Benchmark, task: Task, sample: int, reply: list[Message]) -> dict[str, Any]:
    trajectory = Trajectory([*task.opening, *reply], benchmark.schemas(task))
    transcript = Transcript(MAIN, "attempt", None, trajectory, len(task.opening))
    episode = Episode(task.id, sample, trajectory, transcripts=[transcript])
    try:
        episode.score = await benchmark.score(Session(task, None, AsyncExitStack()), trajectory)
    except Outage as outage:
        episode.stop_reason, episode.outage = StopReason.OUTAGE, str(outage)
    return {key: value for key, value in graded_row(benchmark, task, episode).items() if key not in COSTS}


def _read(source: str, tasks: dict[str, Task]) -> dict[str, list[list[Message]]]:
    replies = defaultdict(list)
    for row in read_rows(source):
        row = replace(row, data={name.strip().lower().replace(" ", "_"): value for name, value in row.data.items()})
        if "id" not in row.data or not row.data.keys() & {"prediction", "tool_calls"}:
            cause = f"It needs `id` and either `prediction` or `tool_calls`, and has: {', '.join(row.data):.200}."
            raise RowError(row.file, row.number, cause)
        if (task_id := cell_text(row.data["id"])) not in tasks:
            first, *_, last = [*tasks, *tasks]
            raise RowError(row.file, row.number, f"No task has the id '{task_id}'. Ids run from '{first}' to '{last}'.")
        replies[task_id].append(_reply(row))
    if not replies:
        raise UserError(f"{source} holds no predictions.")
    return replies


def _reply(row: Row) -> list[Message]:
    """The turn as the episode loop would record it. A call that cannot be read is the model's fault."""
    try:
        text, calls = text_of(row.data.get("prediction")), decoded(row.data.get("tool_calls") or [], "`tool_calls`")
        if not isinstance(calls, list):
            raise UserError("`tool_calls` must be a list of `name` and `arguments`.")
    except UserError as error:
        raise RowError(row.file, row.number, str(error)) from None
    try:
        return [Message("assistant", text, tool_calls=tuple(map(call_from_openai, calls)))]
    except UserError as problem:
        return [Message("assistant", text_of(calls)), Message("tool", str(problem), is_error=True)]
