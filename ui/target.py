"""What a command was pointed at: a model, a run folder, an adapter, an export or a recipe."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..data.dialects.builtin import SIGNATURE
from ..data.errors import UserError
from ..data.registry import names
from ..data.settings import validate
from ..model.settings import find_adapter
from ..train.recipe import _changed, load_recipe, parse_overrides
from ..train.settings import ColdStartRecipe, Recipe, TrainRecipe

_SAMPLING_KEYS = {"temperature", "top_p", "repetition_penalty"}


@dataclass(frozen=True)
class Target:
    name: str
    settings: Recipe

    @property
    def sampling_defaults(self) -> dict[str, float]:
        return self.settings.model_dump(include=_SAMPLING_KEYS)


def find_target(source: str, overrides: Sequence[str] = ()) -> Target:
    """Whatever `source` knows of its model, dialect and sampling is taken from it. `overrides` are recipe keys."""
    path = Path(source).expanduser()
    if path.is_file() or path.suffix in (".yaml", ".yml"):
        given = playing_keys(load_recipe(path))
    elif path.is_dir():
        given = _folder_keys(path.resolve())
    else:
        given = {"model": source}
    given = _changed(given, parse_overrides(overrides))
    if not given.get("model"):
        raise UserError(f"{source} does not say which model it adapts. Name it with --model.")
    return Target(path.resolve().name if path.exists() else source, validate(Recipe, given, source))


def load_for_rollout(file: Path, overrides: Sequence[str]) -> Recipe:
    """A training recipe gives its agent and environment, and never its run folder."""
    changes = parse_overrides(overrides)
    # A teacher or a script can play a recipe that could not train on it, so the engine is changed afterwards.
    afterwards = [(keys, value) for keys, value in changes if keys[0] == "engine"]
    recipe = load_recipe(file, _without_engine(overrides))
    given = _changed(playing_keys(recipe) | {"num_generations": recipe.num_generations}, afterwards)
    if isinstance(recipe, TrainRecipe) and not any(keys == ["output_dir"] for keys, _ in changes):
        given["output_dir"] = f"{Path(given['output_dir']).resolve()}-rollout"
    return validate(Recipe, given, str(file))


def _without_engine(tokens: Sequence[str]) -> list[str]:
    kept, keeping = [], True
    for token in tokens:
        keeping = not token.startswith("--engine") if token.startswith("--") else keeping
        kept += [token] * keeping
    return kept


def playing_keys(recipe: Recipe) -> dict[str, Any]:
    """The keys of a recipe that describe its agent, without those of training."""
    return recipe.model_dump(mode="json", by_alias=True, include=set(Recipe.model_fields), exclude_unset=True)


def _folder_keys(folder: Path) -> dict[str, Any]:
    if (folder / "config.json").is_file() and not (folder / "adapter_config.json").is_file():
        return _exported_keys(folder) | {"model": str(folder)}
    adapter = Path(find_adapter(str(folder)))
    base = _read_json(adapter / "adapter_config.json").get("base_model_name_or_path")
    given = {"model": base} | _exported_keys(adapter)
    # An export that merely lies in a run folder speaks for itself.
    if (adapter.parent / "recipe.yaml").is_file() and adapter.name.startswith(("adapter", "checkpoint-")):
        given |= _run_keys(load_recipe(adapter.parent / "recipe.yaml"))
    return given | {"adapter": str(adapter)}


def _run_keys(recipe: Recipe) -> dict[str, Any]:
    """The agent as it was trained. Where it ran, and on how long a context, do not bind it now."""
    given = playing_keys(recipe)
    for key in ("engine", "device", "max_length", "output_dir", "trust_remote_code"):
        given.pop(key, None)
    if isinstance(recipe, ColdStartRecipe) and recipe.dataset and recipe.agent.system_prompt is None:
        given["agent"] = given.get("agent", {}) | {"system_prompt": recipe.dataset.system}
    return given


def _exported_keys(folder: Path) -> dict[str, Any]:
    defaults = _read_json(folder / "generation_config.json")
    given = {key: defaults[key] for key in _SAMPLING_KEYS if defaults.get(key) is not None}
    if (template := folder / "chat_template.jinja").is_file():
        text = template.read_text(encoding="utf-8-sig")
        for name in names("dialect"):
            if text.startswith(SIGNATURE.format(name)):
                given["dialect"] = name
    return given


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None
