"""What is being exported: an adapter, and what its run knows about it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ...data.errors import UserError
from ...model.settings import find_adapter
from .servers.agent import AGENT_FILE


@dataclass(frozen=True)
class Stage:
    recipe: dict[str, Any]
    summary: dict[str, Any]
    """For a checkpoint only its `steps`, since the run's scores belong to later weights."""


@dataclass(frozen=True)
class Source:
    adapter: Path
    adapter_config: dict[str, Any]
    model: str
    """A Hub id, or an absolute path."""
    dialect: str
    stages: list[Stage]
    """Oldest first. Empty for an adapter that was trained elsewhere."""

    @property
    def recipe(self) -> dict[str, Any]:
        return self.stages[-1].recipe if self.stages else {}

    @property
    def trust_remote_code(self) -> bool:
        return bool(self.recipe.get("trust_remote_code"))

    @property
    def agent(self) -> dict[str, Any]:
        """What the last stage put in a conversation that did not bring its own."""
        agent, dataset = self.recipe.get("agent") or {}, self.recipe.get("dataset") or {}
        earlier = read_json(self.adapter / AGENT_FILE)
        systems = (agent.get("system_prompt"), dataset.get("system"), earlier.get("system_prompt"))
        return {
            "dialect": self.dialect,
            "system_prompt": next((system for system in systems if system is not None), None),
            "variables": earlier.get("variables", {}) | dataset.get("variables", {}) | agent.get("variables", {}),
        }


def find_source(run: Path, model: str | None = None, dialect: str | None = None) -> Source:
    """`run` is a run folder, a checkpoint, or any PEFT adapter."""
    run = run.expanduser().resolve()
    if not run.is_dir():
        raise UserError(f"There is no folder {run}. Give a run folder, a checkpoint or a PEFT adapter.")
    adapter = Path(find_adapter(str(run)))
    config, stages = read_json(adapter / "adapter_config.json"), _lineage(adapter, set())
    known = stages[-1].recipe if stages else read_json(adapter / AGENT_FILE)
    if not (model := model or known.get("model") or config.get("base_model_name_or_path")):
        raise UserError(f"{adapter} does not say which model it adapts. Name it with --model.")
    if not (dialect := dialect or known.get("dialect")):
        raise UserError(f"{adapter} does not say how it writes tools. Add --dialect native, mirau or mirothinker.")
    if known.get("dialect", dialect) != dialect:
        raise UserError(f"This adapter was trained in the {known['dialect']} dialect, not in {dialect}.")
    local = Path(model).expanduser()
    return Source(adapter, config, str(local.resolve()) if local.is_dir() else model, dialect, stages)


def read_json(file: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _lineage(adapter: Path, seen: set[Path]) -> list[Stage]:
    """The stages that led to `adapter`, as far back as their folders can still be found."""
    run, checkpoint = adapter.parent, adapter.name.startswith("checkpoint-")
    recipe = _read_recipe(run) if checkpoint or adapter.name == "adapter" else {}
    if not recipe or run in seen:
        return []
    summary = read_json(run / "summary.json")
    if "stages" in recipe:
        if not summary:
            raise UserError(f"The pipeline in {run} has not finished. Export one of its stages, or resume it.")
        return _lineage(run / list(summary["stages"])[-1] / "adapter", seen | {run})
    stage = Stage(recipe, {"steps": adapter.name.removeprefix("checkpoint-")} if checkpoint else summary)
    if not recipe.get("adapter"):
        return [stage]
    before, pipeline = Path(recipe["adapter"]).expanduser(), _read_recipe(run.parent)
    if "stages" in pipeline and pipeline.get("adapter") != recipe["adapter"]:
        before = run.parent / before.name  # still right after the pipeline's folder has moved
    before = before / "adapter" if (before / "adapter").is_dir() else before
    return [*_lineage(before.resolve(), seen | {run}), stage]


def _read_recipe(run: Path) -> dict[str, Any]:
    """Not validated, since the files and modules that it names need not be on the machine that exports."""
    file = run / "recipe.yaml"
    try:
        return dict(yaml.safe_load(file.read_bytes())) if file.is_file() else {}
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{file} is not a recipe: {error}") from None
