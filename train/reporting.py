"""Metrics and sample episodes in Weights & Biases. Each stage is a run of its own."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any
from uuid import uuid4

from transformers.integrations import is_tensorboard_available, rewrite_logs

from ..data.errors import UserError
from .run_folder import RunFolder
from .settings import TrainRecipe

EPISODES_IN_A_TABLE = 8
STEPS_BETWEEN_TABLES = 10
COLUMNS = ("step", "task_id", "reward", "success", "stop_reason", "turns")


def check_reporters(recipe: TrainRecipe) -> None:
    installed = {"wandb": find_spec("wandb") is not None, "tensorboard": is_tensorboard_available()}
    for name in recipe.report_to:
        if not installed[name]:
            raise UserError(f"report_to: {name} is not installed. Run `pip install {name}`.")


@contextmanager
def reporting(recipe: TrainRecipe, folder: RunFolder) -> Iterator[None]:
    """Copy what is written to the run folder. A resumed run goes on under the same id."""
    if "wandb" not in recipe.report_to or not folder.writes:
        yield
        return
    import wandb

    id_file = folder.path / "wandb" / "run-id"
    if not id_file.exists():
        with folder.replacing(id_file) as partial:
            partial.write_text(uuid4().hex, encoding="utf-8")
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "tooltune"),
            name=recipe.run_name or recipe.output_dir,
            job_type=getattr(recipe, "stage", None),
            id=id_file.read_text(encoding="utf-8"),
            resume="allow",
            reinit="create_new",
            dir=folder.path,
            config=recipe.model_dump(mode="json", by_alias=True),
        )
    except wandb.Error as error:
        raise UserError(f"report_to: W&B did not start: {error} WANDB_MODE=offline needs no account.") from None
    run.define_metric("*", step_metric="step")

    def report_metrics(row: dict[str, Any]) -> None:
        run.log(rewrite_logs({name: row[name] for name in row if name != "step"}) | {"step": row["step"]})

    def report_episodes(name: str, step: int, rows: list[dict[str, Any]]) -> None:
        if name != "train" or step % STEPS_BETWEEN_TABLES == 1:
            shown = rows[:: max(1, len(rows) // EPISODES_IN_A_TABLE)][:EPISODES_IN_A_TABLE]
            data: Any = [[*(row[column] for column in COLUMNS), _as_text(row["messages"])] for row in shown]
            run.log({f"episodes/{name}": wandb.Table([*COLUMNS, "conversation"], data), "step": step})

    folder.on_metrics, folder.on_episodes = report_metrics, report_episodes
    exit_code = 1
    try:
        yield
        exit_code = 0
    finally:
        run.finish(exit_code)


def _as_text(messages: list[dict[str, Any]]) -> str:
    blocks = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
        parts = [f"[{message['role']}]", message.get("reasoning_content"), message.get("content"), *calls]
        blocks.append("\n".join(filter(None, parts)))
    # A tool can return half of a surrogate pair, which is not UTF-8.
    return "\n\n".join(blocks).encode(errors="replace").decode()
