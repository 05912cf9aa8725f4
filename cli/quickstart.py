"""`tooltune quickstart`."""

import shlex
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from ..data.openai_format import from_row
from ..rollout.episode_files import episode_files, read_rows
from .init import RECIPES
from .train import Overrides, Switch

STAGE_LABELS = {"base": "Base model", "sft": "+ SFT", "dpo": "+ DPO", "grpo": "+ GRPO"}


def quickstart(*overrides: Overrides, output_dir: Path = Path("runs/quickstart"), resume: Switch = False) -> None:
    """Take a small model from base to exported agent, with a table of scores.

    Args:
        overrides: Recipe keys, such as --seed 1 or --grpo.max_steps 20.
        output_dir: The run folder.
        resume: Go on with a quickstart that was stopped.
    """
    from ..train.recipe import load_training

    pipeline = load_training(RECIPES / "quickstart.yaml", [*overrides, f"--output_dir={output_dir}"])

    from ..train.export import export_run
    from ..train.run import train

    summary = train(pipeline, resume=resume)
    export = output_dir / "export"
    if not export.exists():
        export_run(output_dir, export)
    console = Console(highlight=False, markup=False, soft_wrap=True)
    _show_episode(console, output_dir / "grpo")
    _show_scores(console, summary)
    console.print(f"\nThe adapter is in {output_dir / 'adapter'}, and ready to deploy in {export}.")
    console.print(f"Talk to it: tooltune chat {shlex.quote(str(output_dir))}")


def _show_episode(console: Console, run: Path) -> None:
    """The longest success of the last held-out evaluation."""
    from ..ui.terminal import Screen

    evaluations = [file for file in episode_files(run) if file.name.startswith("eval")]
    if not evaluations:
        return
    row = max(read_rows(evaluations[-1]), key=lambda row: (bool(row["success"]), row["turns"], -row["tool_errors"]))
    console.print(f"\nA held-out episode ({'right' if row['success'] else 'wrong'}):", style="bold")
    screen = Screen(console)
    for message in from_row(row).messages:
        if message.role == "user":
            screen.show("user", message.content)
        else:
            screen.on_message(message)


def _show_scores(console: Console, summary: dict[str, Any]) -> None:
    if not summary["scores"]:
        return
    tasks = summary["stages"]["grpo"]["after"]["eval_success_tasks"]
    table = Table("Stage", f"Success on {tasks} held-out tasks", "Time")
    for name, score in summary["scores"].items():
        stage = summary["stages"].get(name)
        table.add_row(STAGE_LABELS[name], f"{score:.0%}", f"{stage['seconds']:.0f} s" if stage else "")
    console.print()
    console.print(table)
