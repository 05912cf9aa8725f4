"""Read a recipe file, with overrides from the command line."""

from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..data.errors import UserError, suggest
from ..data.settings import validate
from ..data.yaml_text import load_yaml
from ..model.settings import LoraSettings
from .settings import STAGES, Recipe, StageRecipe

Override = tuple[list[str], Any]


@dataclass(frozen=True)
class Pipeline:
    """Stages in order. Each has a folder inside `output_dir`, and continues the adapter of the one before."""

    output_dir: str
    stages: list[Recipe]

    @property
    def names(self) -> list[str]:
        return [Path(stage.output_dir or "").name for stage in self.stages]


def stages_of(recipe: Recipe | Pipeline) -> list[StageRecipe]:
    """What there is to train."""
    stages = recipe.stages if isinstance(recipe, Pipeline) else [recipe]
    if not (trained := [stage for stage in stages if isinstance(stage, StageRecipe)]):
        raise UserError("The recipe needs a `stage` (sft, dpo or grpo), or `stages`.")
    if not recipe.output_dir:
        raise UserError("The recipe needs an `output_dir`.")
    return trained


def load_recipe(path: str | Path | None, overrides: Sequence[str] = ()) -> Recipe:
    """A recipe to play. For a pipeline, its last stage. Without a file, the overrides are the whole recipe."""
    if path is None:
        return build_recipe(with_changes({}, parse_overrides(overrides)), "The options")
    loaded = load_training(path, overrides)
    if isinstance(loaded, Recipe):
        return loaded
    return loaded.stages[-1].model_copy(update={"output_dir": loaded.output_dir, "adapter": loaded.stages[0].adapter})


def load_training(path: str | Path, overrides: Sequence[str] = ()) -> Recipe | Pipeline:
    file = Path(path)
    given, changes = _read(file), parse_overrides(overrides)
    given.setdefault("output_dir", f"runs/{file.stem}")
    if "stages" in given:
        return _pipeline(file, given, changes)
    return build_recipe(with_changes(given, changes), str(file))


def build_recipe(given: dict[str, Any], source: str = "recipe") -> Recipe:
    """Check a mapping of recipe keys. A run that is continued supplies `model` and `dialect` if they are missing."""
    given = _inherited(given.get("adapter")) | given
    stage = given.get("stage")
    if stage is None:
        training_keys = {key for kind in STAGES.values() for key in kind.model_fields} - set(Recipe.model_fields)
        if stray := sorted(training_keys & set(given) - {"stage"}):
            raise UserError(f"{source}: `{stray[0]}` needs a `stage`: {', '.join(STAGES)}.")
        return validate(Recipe, given, source)
    if not isinstance(stage, str) or stage not in STAGES:
        raise UserError(f"{source}: stage: there is no stage '{stage}'. {suggest(str(stage), STAGES)}")
    return validate(STAGES[stage], given, source)


def dump_recipe(recipe: Recipe | Pipeline) -> str:
    if isinstance(recipe, Recipe):
        return yaml.safe_dump(_resolved(recipe), sort_keys=False, allow_unicode=True)
    first, last = recipe.stages[0], recipe.stages[-1]
    placed = ("output_dir", "adapter")
    stages = [{key: value for key, value in _resolved(stage).items() if key not in placed} for stage in recipe.stages]
    shared = {"model": last.model, "dialect": last.dialect, "adapter": first.adapter, "output_dir": recipe.output_dir}
    return yaml.safe_dump(shared | {"stages": stages}, sort_keys=False, allow_unicode=True)


def parse_overrides(tokens: Sequence[str]) -> list[Override]:
    """`--lora.r 64`, `--lora.r=64` and a bare `--flag`. Values are YAML."""
    pairs: list[list[str]] = []
    for token in tokens:
        if token.startswith("--"):
            pairs.append(token[2:].split("=", 1))
        elif pairs and len(pairs[-1]) == 1:
            pairs[-1].append(token)
        else:
            raise UserError(f"Unexpected argument '{token}'. Write an override as --key value, and a list as '[a, b]'.")
    return [(key.replace("-", "_").split("."), _value(value[0]) if value else True) for key, *value in pairs]


def _value(text: str) -> Any:
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        return text
    # Scalars stay as typed and the schema converts them, so a folder called 007 or a prompt with a colon survives.
    structured = text.lstrip().startswith(("[", "{")) or text in ("null", "~", "true", "false")
    return value if structured else text


def _resolved(recipe: Recipe) -> dict[str, Any]:
    dumped = recipe.model_dump(mode="json", by_alias=True)
    if recipe.adapter and (lora := getattr(recipe, "lora", None)):
        # The keys that were left out are the adapter's, and not the defaults.
        dumped["lora"] = lora.model_dump(mode="json", exclude_unset=True)
    return {"stage": dumped.pop("stage"), **dumped} if "stage" in dumped else dumped


def _read(file: Path) -> dict[str, Any]:
    if not file.is_file():
        raise UserError(f"There is no recipe at {file}. `tooltune init DIR` writes one to start from.")
    try:
        with file.open("rb") as stream:
            given = load_yaml(stream)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {error}") from None
    if not isinstance(given, dict):
        raise UserError(f"{file} must hold `key: value` lines.")
    given.pop("python", None)
    return given


def with_changes(given: dict[str, Any], changes: list[Override]) -> dict[str, Any]:
    given = deepcopy(given)
    for keys, value in changes:
        block = given
        for key in keys[:-1]:
            inner = block.get(key) or {}
            if not isinstance(inner, dict):
                # The short form of a block.
                inner = {"sources" if key == "dataset" else "name": inner}
            block[key] = inner
            block = inner
        if keys in (["dataset", "path"], ["dataset", "sources"]):
            # Two names for one key.
            block.pop("sources" if keys[-1] == "path" else "path", None)
        block[keys[-1]] = value
    return given


def _inherited(adapter: Any) -> dict[str, Any]:
    if isinstance(adapter, str):
        for folder in (Path(adapter), Path(adapter).parent):
            if (folder / "recipe.yaml").is_file():
                return {
                    key: value for key, value in _read(folder / "recipe.yaml").items() if key in ("model", "dialect")
                }
    return {}


def _pipeline(file: Path, given: dict[str, Any], changes: list[Override]) -> Pipeline:
    """A stage is a mapping, or a recipe beside this one. `--sft.key` reaches one stage, and `--key` all of them."""
    placing = [change for change in changes if change[0] in (["output_dir"], ["adapter"])]
    shared = with_changes(given, placing)
    entries, root, adapter = shared.pop("stages"), str(shared.pop("output_dir")), shared.pop("adapter", None)
    if not (isinstance(entries, list) and entries and all(isinstance(entry, str | dict) for entry in entries)):
        raise UserError(f"{file}: `stages` must list recipes, as mappings or as file names.")
    inherited = _inherited(adapter)
    stages: list[Any] = []
    seen: Counter[str] = Counter()
    for entry in entries:
        own = _read(file.parent / entry) if isinstance(entry, str) else entry
        if isinstance(entry, dict) and (placed := sorted({"adapter", "output_dir"} & set(own))):
            raise UserError(f"{file}: `{placed[0]}` belongs at the top of a pipeline, not in a stage.")
        if not isinstance(stage := own.get("stage"), str):
            raise UserError(f"{file}: each of `stages` needs a `stage`: {', '.join(STAGES)}.")
        seen[stage] += 1
        name = stage if seen[stage] == 1 else f"{stage}-{seen[stage]}"
        reaching = [(keys, value) for keys, value in changes if keys[0] not in STAGES and (keys, value) not in placing]
        reaching += [(keys[1:], value) for keys, value in changes if keys[0] == stage and keys[1:]]
        if placed := sorted({"adapter", "output_dir"} & {keys[0] for keys, _ in reaching}):
            raise UserError(f"`{placed[0]}` belongs at the top of a pipeline: write --{placed[0]}.")
        # The pipeline's own file has the last word: over a recipe that it names, but not over its own stages.
        merged = inherited | (own | shared if isinstance(entry, str) else shared | own)
        keys = with_changes(merged, reaching) | {"output_dir": str(Path(root) / name)}
        stages.append(build_recipe(keys | {"adapter": None}, f"{file}, stage {name}"))
        stages[-1].adapter, adapter = adapter, keys["output_dir"]
    if absent := sorted({keys[0] for keys, _ in changes if keys[0] in STAGES} - set(seen)):
        raise UserError(f"{file} has no {absent[0]} stage to override.")
    if stages[0].adapter is None:
        _refuse_changed_lora(file, stages)
    return Pipeline(root, stages)


def _refuse_changed_lora(file: Path, stages: list[StageRecipe]) -> None:
    """Loading the adapter would find this too, but only once the stages before had run."""
    first = stages[0].lora or LoraSettings.model_validate({})
    for stage in stages[1:]:
        for key in sorted(stage.lora.model_fields_set - {"lora_dropout"}) if stage.lora else ():
            if getattr(stage.lora, key) != getattr(first, key):
                raise UserError(f"{file}: {stage.stage} continues the first stage's adapter, so lora.{key} must match.")
