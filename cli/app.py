"""The table of commands. Each is imported only when it runs, so that `--help` is instant."""

import sys
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App

from ..data.errors import UserError

COMMANDS = {
    "quickstart": ("quickstart:quickstart", "Take a small model from base to exported agent, with a table of scores."),
    "init": ("init:init", "Copy a shipped recipe to edit."),
    "train": ("train:train", "Run a recipe: SFT, DPO, GRPO or a pipeline of them."),
    "rollout": ("rollout:rollout", "Collect scored episodes without training."),
    "data": ("data:app", "Inspect, render, convert and pair trajectories."),
    "eval": ("eval:app", "Run, score and compare evaluations."),
    "export": ("export:export", "Write a run's adapter or merged model, ready to deploy."),
    "serve": ("serve:serve", "Serve a model over the OpenAI API."),
    "chat": ("chat:chat", "Talk to an agent in the terminal."),
    "ui": ("ui:ui", "Browse runs, episodes and data in a web page."),
    "skills": ("skills:skills", "Serve skills as an MCP server."),
    "doctor": ("doctor:doctor", "Report what this machine supports."),
}


def main(arguments: Sequence[str] | None = None) -> None:
    app = App(
        name="tooltune", help="Turn an open chat model into a tool-using agent.", version=lambda: version("tooltune")
    )
    for order, (name, (target, summary)) in enumerate(COMMANDS.items()):
        app.command(f"{__package__}.{target}", name=name, help=summary, sort_key=order)
    try:
        app(arguments)
    except (UserError, OSError) as error:
        sys.exit(f"Error: {error}")


def launch(recipe: str) -> None:
    """Called by the first line of a shipped recipe when `accelerate launch` runs it as Python."""
    main(["train", recipe, *sys.argv[1:]])
