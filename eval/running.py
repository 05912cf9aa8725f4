"""Playing an environment's held-out tasks into a folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..rollout.environment import Environment, Task
from ..rollout.job import run_job
from ..rollout.seeds import derive_seed
from ..rollout.settings import PlaySettings
from .benchmark import Benchmark
from .results import Result, conclude, describe, graded_row, rows_of


async def evaluate(
    settings: PlaySettings,
    environment: Environment,
    folder: Path,
    *,
    name: str | None = None,
    tasks: Sequence[Task] | None = None,
) -> Result:
    """Play the `test` tasks, or the given ones. A second call goes on where the first stopped."""
    tasks = environment.tasks("test") if tasks is None else tasks
    if isinstance(environment, Benchmark):
        settings, tasks = environment.prepare(settings, tasks)
    about = describe(name or type(environment).__name__, environment)
    to_row = partial(graded_row, environment)
    await run_job(settings, environment, sharing_order(tasks), folder, identity=about, to_row=to_row)
    about |= {"model": settings.engine.model or settings.model, "engine": settings.engine.name}
    about |= settings.model_dump(include={"adapter", "dialect", "temperature", "num_generations", "seed"})
    return conclude(environment, about, rows_of(folder), folder)


def choose(tasks: Sequence[Task], limit: int | None, seed: int) -> Sequence[Task]:
    """A random subset that depends on the ids and the seed alone. A larger one holds every smaller one."""
    return tasks if limit is None else sorted(tasks, key=lambda task: derive_seed(seed, task.id))[:limit]


def sharing_order(tasks: Sequence[Task]) -> list[Task]:
    """Tasks with the same tools and history side by side, so that an engine computes their prefix once."""
    return sorted(tasks, key=lambda task: (repr(task.data.get("tools")), [one.content for one in task.opening]))
