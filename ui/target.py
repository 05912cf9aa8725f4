"""What a command was pointed at: a model, a run folder, an adapter, an export or a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.errors import UserError
from ..data.settings import validate
from ..train.recipe import load_recipe, parse_overrides, with_changes
from ..train.settings import Recipe, TrainRecipe

_SAMPLING_KEYS = {"temperature", "top_p", "repetition_penalty"}
_OF_THE_TRAINING_MACHINE = {"engine", "device", "max_length", "output_dir", "trust_remote_code"}


@dataclass(frozen=True)
class Target:
    name: str
    settings: Recipe

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return self.settings.model_dump(include=_SAMPLING_KEYS)


def find_target(source: str, overrides: Sequence[str] = ()) -> Target:
    """Whatever `source` knows of its model, dialect and sampling is taken from it. `overrides` are recipe keys."""
    path, changes = Path(source).expanduser(), parse_overrides(overrides)
    asked = with_changes({}, changes)
    if path.is_file() or path.suffix in (".yaml", ".yml"):
        given = playing_keys(load_recipe(path))
    elif path.is_dir():
        given = _folder_keys(path.resolve(), asked)
    elif path.is_absolute() or path.parts[:1] == ("runs",) or source.startswith("."):
        raise UserError(f"There is no folder {source}.")
    elif "/" in source and "engine" not in asked and (export := _pushed_export(source)):
        given = _folder_keys(export, asked)
    else:
        given = {"model": source}
    return Target(
        path.resolve().name if path.exists() else source, validate(Recipe, with_changes(given, changes), source)
    )


def load_for_rollout(file: Path, overrides: Sequence[str]) -> Recipe:
    """A training recipe gives its agent and environment, and never its run folder."""
    asked = with_changes({}, parse_overrides(overrides))
    engine = asked["engine"].get("name") if isinstance(asked.get("engine"), dict) else asked.get("engine")
    # A teacher or a script can play a recipe that could not train on it, so the engine is named afterwards.
    recipe = load_recipe(file, [*overrides, "--engine.name", "local"] if engine else overrides)
    given: dict[str, Any] = playing_keys(recipe) | {"num_generations": recipe.num_generations}
    if engine:
        given["engine"]["name"] = engine
    if isinstance(recipe, TrainRecipe) and "output_dir" not in asked:
        given["output_dir"] = f"{Path(given['output_dir']).expanduser().resolve()}-rollout"
    return validate(Recipe, given, str(file))


def playing_keys(recipe: Recipe) -> dict[str, Any]:
    """The keys of a recipe that describe its agent, without those of training."""
    return recipe.model_dump(mode="json", by_alias=True, include=set(Recipe.model_fields), exclude_unset=True)


def _folder_keys(folder: Path, asked: dict[str, Any]) -> dict[str, Any]:
    """A run is read as `export` reads it, so that it is served as the same agent before and after."""
    from ..train.export.servers.agent import AGENT_FILE
    from ..train.export.source import find_source, read_json

    given: dict[str, Any]
    if (folder / "config.json").is_file() and not (folder / "adapter_config.json").is_file():
        given, known = {"model": str(folder)}, read_json(folder / AGENT_FILE)
    else:
        source = find_source(folder, asked.get("model"), asked.get("dialect"))
        trained = playing_keys(load_recipe(source.adapter.parent / "recipe.yaml")) if source.stages else {}
        given = {key: value for key, value in trained.items() if key not in _OF_THE_TRAINING_MACHINE}
        given, known = given | {"model": source.model, "adapter": str(source.adapter)}, source.agent
    if known:
        agent = given.get("agent", {}) | {key: known[key] for key in ("system_prompt", "variables") if known.get(key)}
        given |= {"dialect": known.get("dialect", "native"), "agent": agent}
    defaults = read_json(folder / "generation_config.json")
    return given | {key: defaults[key] for key in _SAMPLING_KEYS if defaults.get(key) is not None}


def _pushed_export(name: str) -> Path | None:
    """A local copy of a Hub repository that `export --push` wrote. Any other is left to transformers."""
    from huggingface_hub import hf_hub_download, snapshot_download
    from huggingface_hub.errors import EntryNotFoundError

    from ..train.export.servers.agent import AGENT_FILE

    try:
        hf_hub_download(name, AGENT_FILE)
    except (OSError, ValueError, EntryNotFoundError):
        return None
    return Path(snapshot_download(name))
