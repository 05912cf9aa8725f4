"""`tooltune eval`."""

import asyncio
import json
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import App, Parameter, validators
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..data.errors import UserError
from ..data.files import read_rows
from ..data.reading import read_records
from ..data.registry import names
from ..data.settings import validate
from ..data.terminal_text import printable
from ..eval.benchmark import BenchmarkOptions
from ..eval.catalogue import open_benchmark
from ..eval.comparison import Comparison
from ..eval.overlap import find_overlap, user_texts
from ..eval.predictions import score_predictions
from ..eval.report import write_report
from ..eval.results import Result
from ..eval.running import choose, evaluate
from ..eval.tables import Cells, change_table, summary_table
from ..rollout.endpoint import EndpointSettings
from ..rollout.environment import Environment
from ..rollout.environments.settings import EnvironmentSettings
from ..train.recipe import build_recipe, load_recipe, parse_overrides, with_changes
from ..train.settings import Recipe, TrainRecipe
from ..ui.target import find_target, playing_keys
from .train import Overrides

app = App(name="eval", default_parameter=Parameter(negative=()))

Json = Annotated[bool, Parameter(name="--json", help="Print the result as JSON.")]
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
_LISTED = 10


@Parameter(name="*")
@dataclass(kw_only=True)
class Grading:
    judge_url: str | None = None
    """The base URL of an OpenAI-compatible judge. Without one, answers are matched strictly."""
    judge_model: str | None = None
    """The judge's name there."""
    judge_key_env: str | None = None
    """The environment variable that holds the judge's key."""
    tools: str | None = None
    """next-call: a file of tool schemas, for rows that carry none."""

    def options(self, data: str | None, **more: Any) -> BenchmarkOptions:
        given = {"url": self.judge_url, "model": self.judge_model, "api_key_env": self.judge_key_env}
        if any(given.values()) and not (self.judge_url and self.judge_model):
            raise UserError("A judge needs both --judge-url and --judge-model.")
        judge = validate(EndpointSettings, given, "The judge") if self.judge_url else None
        return BenchmarkOptions(data, judge, schemas=self.tools, **more)


@app.command(sort_key=0)
def run(
    *arguments: Overrides,
    benchmark: str | None = None,
    data: str | None = None,
    output_dir: Path | None = None,
    limit: Count | None = None,
    subset_seed: int = 0,
    sandbox: str | None = None,
    grading: Grading | None = None,
    as_json: Json = False,
) -> None:
    """Play a benchmark, or an environment's held-out tasks. The same command goes on after a stop.

    Args:
        arguments: A recipe, run, checkpoint, export or model, then recipe keys such as --seed 1. Or keys alone.
        benchmark: A benchmark's name, or `file.py:object`. By default, the recipe's environment is played.
        data: The benchmark's file. By default, it comes from the Hub.
        output_dir: Where the episodes go. By default, runs/eval/BENCHMARK/MODEL.
        limit: Play a random subset of this many tasks.
        subset_seed: Chooses that subset. The recipe's `seed` has no say in it.
        sandbox: Where code runs: bubblewrap, landlock or monty. By default, the recipe's.
    """
    source = arguments[0] if arguments and not arguments[0].startswith("--") else None
    overrides = [*arguments[1 if source else 0 :], *(["--environment.sandbox.name", sandbox] if sandbox else [])]
    settings, grading = _settings(source, overrides, for_benchmark=benchmark is not None), grading or Grading()
    with redirect_stdout(sys.stderr):  # a user's own tools and benchmarks may print
        environment, name = _environment(settings, benchmark, data, grading)
        tasks = choose(environment.tasks("test"), limit, subset_seed)
        folder = Path(output_dir or settings.output_dir or _default_folder(settings, name))
        adapter = f" with {settings.adapter}" if settings.adapter else ""
        print(f"{settings.engine.model or settings.model}{adapter}: {len(tasks)} tasks into {folder}")
        result = asyncio.run(evaluate(settings, environment, folder, name=name, tasks=tasks))
    if result.summary.outages:
        result.notes.append("The same command plays those episodes again.")
    _show(result, as_json)


@app.command(sort_key=1)
def score(
    *,
    benchmark: str,
    predictions: str,
    data: str | None = None,
    output_dir: Path | None = None,
    skip_missing: bool = False,
    underscore_names: bool = False,
    concurrency: Count = 16,
    grading: Grading | None = None,
    as_json: Json = False,
) -> None:
    """Score predictions made elsewhere.

    Args:
        benchmark: A benchmark's name, or `file.py:object`.
        predictions: JSON Lines with `id`, and `prediction` (text) or `tool_calls` (a list of `name` and `arguments`).
        data: The benchmark's file. By default, it comes from the Hub.
        output_dir: Keep the graded rows here, for `eval compare`.
        skip_missing: Leave out tasks that have no prediction, instead of counting them as wrong.
        underscore_names: BFCL: the model was offered `math_hypot` for `math.hypot`.
        concurrency: Requests to the judge at once.
    """
    with redirect_stdout(sys.stderr):
        opened = open_benchmark(benchmark, (grading or Grading()).options(data, underscore_names=underscore_names))
        scoring = score_predictions(
            opened, benchmark, predictions, output_dir, skip_missing=skip_missing, concurrency=concurrency
        )
        result = asyncio.run(scoring)
    _show(result, as_json)


@app.command(sort_key=2)
def compare(
    *folders: Path,
    labels: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    output: Annotated[Path, Parameter(name=("--output", "-o"))] = Path("comparison.html"),
    as_json: Json = False,
) -> None:
    """Set evaluations side by side, with a paired test and the tasks that flipped.

    Args:
        folders: Written by `eval run` or `eval score`, from the earliest model to the latest.
        labels: A name for each.
        output: The HTML report.
    """
    comparison = Comparison.of(folders, labels or ())
    write_report(comparison, output)
    if as_json:
        print(json.dumps(comparison.to_json() | {"report": str(output)}))
        return
    print(_heading(comparison.about))
    _print_table(summary_table(comparison.summaries, comparison.metrics))
    _print_table(change_table(comparison.changes))
    for change in comparison.changes:
        for title, tasks in (("gained", change.gained), ("lost", change.lost)):
            if tasks:
                more = f" and {len(tasks) - _LISTED} more" if len(tasks) > _LISTED else ""
                print(printable(f"{change.before} → {change.after} {title}: {', '.join(tasks[:_LISTED])}{more}"))
    print(*comparison.notes, f"Report: {output}", sep="\n")


@app.command(sort_key=3)
def overlap(
    training: str,
    /,
    *,
    benchmark: str | None = None,
    data: str | None = None,
    threshold: Annotated[float, Parameter(validator=validators.Number(gt=0, lte=1))] = 0.6,
    as_json: Json = False,
) -> None:
    """Find evaluation tasks that also appear in training data.

    Args:
        training: A file, folder or Hub id, in any layout.
        benchmark: The evaluation set's name. Without it, --data holds trajectories.
        data: The evaluation set's file.
        threshold: The share of a task's five-word runs that one training row must have.
    """
    if benchmark is not None:
        opened = open_benchmark(benchmark, BenchmarkOptions(data)).tasks("test")
        tasks = {
            task.id: [task.data["question"]] if "question" in task.data else user_texts(task.opening) for task in opened
        }
    elif data is not None:
        tasks = {str(row): user_texts(record.sides[0].messages) for row, record in enumerate(read_records(data))}
    else:
        raise UserError("Name the evaluation set: --benchmark, --data or both.")
    found = find_overlap(tasks, read_rows(training), threshold)
    if as_json:
        print(json.dumps({"tasks": len(tasks), "overlapping": len(found), "overlaps": [*map(asdict, found)]}))
        return
    print(f"{len(found)} of {len(tasks)} evaluation tasks appear in {training}.")
    if found:
        rows = [[one.task_id, f"{one.share:.0%}", f"{Path(one.file).name}:{one.row}", one.text[:60]] for one in found]
        _print_table([["Task", "Shared", "Training row", "Text"], *rows[:_LISTED]], justify="left")
    if len(found) > _LISTED:
        print("--json lists them all.")


def _environment(
    settings: Recipe, benchmark: str | None, data: str | None, grading: Grading
) -> tuple[Environment, str]:
    """What is played, and its name."""
    played = settings.environment or EnvironmentSettings.model_validate({})
    if benchmark is not None:
        options = grading.options(data, tools=played.tools, underscore_names=settings.engine.name == "openai")
        environment, name = open_benchmark(benchmark, options), benchmark
        environment.sandbox = played.sandbox
        settings.environment = EnvironmentSettings.model_validate(played.model_dump(include={"tools", "sandbox"}))
    elif data or grading != Grading():
        raise UserError("--data, --tools and the judge go with --benchmark. An environment has its own keys for them.")
    elif name := played.name or played.test_tasks or played.tasks:
        environment = played.build()
    else:
        raise UserError(f"Name an --environment, or a --benchmark: {', '.join(names('benchmark'))}.")
    return environment, name


def _default_folder(settings: Recipe, name: str) -> Path:
    model = Path(settings.engine.model or settings.adapter or settings.model)
    label = model.resolve().parent.name if model.name == "adapter" else model.name
    return Path("runs", "eval", re.sub(r"[^\w.-]", "-", Path(name).name), label)


def _settings(source: str | None, overrides: Sequence[str], *, for_benchmark: bool) -> Recipe:
    """The source's agent, without the choices that were made for training or serving it."""
    given = {}
    if source is not None:
        dropped = {"output_dir"}
        if not Path(source).is_file() or isinstance(load_recipe(source), TrainRecipe):
            dropped |= {"temperature", "top_p", "repetition_penalty", "num_generations"}
            dropped |= {"max_length", "max_completion_length"} if for_benchmark else set()
        known = playing_keys(find_target(source, overrides).settings)
        given = {key: value for key, value in known.items() if key not in dropped}
    settings = build_recipe(with_changes(given, parse_overrides(overrides)), source or "The options")
    if settings.num_generations == 1 and "temperature" not in settings.model_fields_set:
        settings.temperature = 0.0
    return settings


def _show(result: Result, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_json()))
        return
    print(_heading(result.about))
    _print_table(summary_table({"": result.summary}, {"": result.metrics}))
    for note in result.notes:
        print(printable(note))


def _heading(about: dict[str, Any]) -> str:
    return f"{about['benchmark']}. Scorer: {about['scorer']}."


def _print_table(rows: list[Cells], justify: Any = "right") -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=any(rows[0]))
    for place, title in enumerate(rows[0]):
        table.add_column(Text(title), justify=justify if place else "left", overflow="fold")
    for row in rows[1:]:
        table.add_row(*(Text(printable(" ".join(cell.splitlines()))) for cell in row))
    Console(width=None if sys.stdout.isatty() else 200).print(table)
