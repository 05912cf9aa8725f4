"""Playing many episodes into a folder: resumable, in shards, and stopped by too many outages."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from ..data.conversion import write_rows
from ..data.errors import UserError
from .environment import Environment, Task
from .episode import Episode
from .episode_files import RowWriter, episode_file, episode_files, read_rows
from .job_identity import check_identity, describe_job
from .outages import OutageWatch
from .players import open_player, play_all
from .settings import PlaySettings


@dataclass(frozen=True)
class Shard:
    """One machine's share of the tasks: number `index` of `count`, counted from zero."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Self:
        found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
        if not found or int(found[1]) >= int(found[2]):
            raise UserError(f"A shard is written INDEX/COUNT and counts from zero, as in 0/4 to 3/4 (got '{text}').")
        return cls(int(found[1]), int(found[2]))

    @property
    def name(self) -> str:
        return f"shard-{self.index}-of-{self.count}"


@dataclass
class Tally:
    """A shard's episodes so far, those of earlier starts included."""

    planned: int
    finished: int = 0
    successes: int = 0
    total_reward: float = 0.0
    stop_reasons: Counter[str] = field(default_factory=Counter)
    outages: int = 0
    """In this start. They are in `outages/`, not in `episodes/`, and the next start plays them again."""
    last_outage: str | None = None

    def add(self, row: Mapping[str, Any]) -> None:
        self.finished += 1
        self.successes += bool(row.get("success"))
        self.total_reward += row.get("reward") or 0.0
        self.stop_reasons[row.get("stop_reason", "finished")] += 1

    def __str__(self) -> str:
        count = max(self.finished, 1)
        lost = f", {self.outages} outages" if self.outages else ""
        return f"success {self.successes / count:.1%}, mean reward {self.total_reward / count:.3f}{lost}"


async def run_job(
    settings: PlaySettings,
    environment: Environment,
    tasks: Sequence[Task],
    folder: Path,
    *,
    shard: Shard | None = None,
    identity: Mapping[str, Any] | None = None,
    to_row: Callable[[Task, Episode], dict[str, Any]] = lambda _, episode: episode.to_row(),
    recipe: str | None = None,
) -> Tally:
    """Play each task `num_generations` times into `folder/episodes/`, except what is there already.

    The environment is not yet entered, and no model loads if nothing is left to play. `identity` holds the
    caller's own settings that a restart must not change. `to_row` must keep the keys of `Episode.to_row`.
    `recipe` is saved as `recipe.yaml`.
    """
    shard = shard or Shard()
    by_id = _index(tasks)
    described = describe_job(settings, tasks) | {"shards": shard.count} | dict(identity or {})
    share = tasks[shard.index :: shard.count]
    tally, file = Tally(len(share) * settings.num_generations), episode_file(folder, shard.name)
    with _claim(folder, shard), ExitStack() as stack:
        check_identity(folder, described)
        done = set()
        for row in read_rows(file) if file.exists() else ():
            done.add((row.get("task_id"), row.get("sample")))
            tally.add(row)
        samples = range(settings.num_generations)
        attempts = [(task, sample) for task in share for sample in samples if (task.id, sample) not in done]
        if not attempts:
            return tally
        watch = OutageWatch(settings.max_outage_rate, min(settings.concurrency, len(attempts)))
        outage_file = folder / "outages" / file.name
        if not file.exists():
            # A start that kept no episode did not bind the folder, so its outages may be of other tasks.
            outage_file.unlink(missing_ok=True)
        stop: UserError | None = None
        writer = None
        async with open_player(settings, environment) as player:
            show = stack.enter_context(_progress(tally))
            # After too many outages nothing new starts, and the episodes under way still end and are kept.
            wanted = takewhile(lambda _: stop is None, attempts)
            async with aclosing(play_all(player, wanted, seed=settings.seed, concurrency=settings.concurrency)) as ends:
                async for episode in ends:
                    row = to_row(by_id[episode.task_id], episode)
                    if episode.outage is not None:
                        tally.outages, tally.last_outage = tally.outages + 1, episode.outage
                        with RowWriter(outage_file) as outages:
                            outages.write(row)
                    else:
                        if writer is None:
                            # Saved only now, so that a start which failed at once does not bind the folder.
                            check_identity(folder, described, save=True)
                            if recipe:
                                (folder / "recipe.yaml").write_text(recipe, encoding="utf-8")
                            writer = stack.enter_context(RowWriter(file))
                        writer.write(row)
                        tally.add(row)
                    show()
                    watch.record(episode.outage)
                    try:
                        watch.check()
                    except UserError as error:
                        stop = stop or error
        if stop:
            raise UserError(f"{stop}\n{tally.finished} episodes are kept in {folder}. The same command goes on.")
    return tally


def write_verified(folder: Path, shard: Shard) -> int:
    """Copy a shard's episodes that are fit to imitate into `verified/`, and count them."""
    source = episode_file(folder, shard.name)
    if not source.exists():
        return 0
    passed = (row for row in read_rows(source) if row.get("success"))
    whole = (row for row in passed if not row.get("malformed_calls") and row.get("stop_reason") != "truncated")
    return write_rows(folder / "verified" / source.name, whole)


def _index(tasks: Sequence[Task]) -> dict[str, Task]:
    by_id = {task.id: task for task in tasks}
    if not by_id:
        raise UserError("There are no tasks to play.")
    if len(by_id) < len(tasks):
        repeated, _ = Counter(task.id for task in tasks).most_common(1)[0]
        raise UserError(f"Two tasks have the id '{repeated}'. Episodes are kept by id, so each task needs its own.")
    return by_id


@contextmanager
def _claim(folder: Path, shard: Shard) -> Iterator[None]:
    trained = any((folder / name).exists() for name in ("metrics.jsonl", "adapter", ".lock"))
    used = episode_files(folder) or (folder / "recipe.yaml").exists()
    if trained or (used and not (folder / "job.json").exists()):
        raise UserError(f"{folder} holds a training run, a recipe or other episodes. Choose another output folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / f".{shard.name}.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another job is writing {shard.name} in {folder}. Give each job its own --shard.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _progress(tally: Tally) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, and a line at each tenth of the way in a log."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[tally]}"))
    with Progress(*columns, console=console, redirect_stdout=False, disable=not console.is_terminal) as bar:
        line = bar.add_task("Episodes", total=tally.planned, completed=tally.finished, tally=tally)

        def show() -> None:
            ended = tally.finished + tally.outages
            bar.update(line, completed=ended)
            if not console.is_terminal and ended * 10 // tally.planned > (ended - 1) * 10 // tally.planned:
                console.print(f"Episodes {ended}/{tally.planned}: {tally}", highlight=False)

        yield show
