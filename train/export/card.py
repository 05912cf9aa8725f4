"""The model card. It is built from chosen fields, never from whole recipes, so that nothing private slips in."""

import re
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any

import yaml
from jinja2 import StrictUndefined, Template

from .commands import describe_deployment
from .source import Source, Stage, read_json

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def write_card(source: Source, folder: Path, *, effect: float, error: float) -> None:
    merged, local = not (folder / "adapter_config.json").is_file(), Path(source.model).is_dir()
    base = public_name(source.model)
    earlier = source.stages[0].recipe.get("adapter") if source.stages else None
    metadata = {
        "library_name": "transformers" if merged else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["tooltune", "agent", "tool-use", *dict.fromkeys(stage.recipe["stage"] for stage in source.stages)],
    } | ({} if local else {"base_model": base})
    template = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")
    card = Template(template, trim_blocks=True, lstrip_blocks=True, undefined=StrictUndefined).render(
        metadata=yaml.safe_dump(metadata),
        version=version("tooltune"),
        base=_code(base),
        base_is_local=local and not merged,
        merged=merged,
        dialect=_code(_last_part(source.dialect)),
        agent=source.agent,
        stages=[_row(stage) for stage in source.stages],
        earlier=earlier and _code(_data_name(earlier)),
        quantised=any(stage.recipe.get("load_in_4bit") for stage in source.stages),
        sampling=read_json(folder / "generation_config.json"),
        deployment=describe_deployment(folder, Path(folder.name), f"./{base}" if local else None),
        effect=effect,
        error=error,
    )
    (folder / "README.md").write_text(card + "\n", encoding="utf-8")


def public_name(model: str) -> str:
    """A Hub id as it is, and a folder by its name alone."""
    return PurePath(model).name if Path(model).is_absolute() else model


def _row(stage: Stage) -> list[str]:
    recipe, summary = stage.recipe, stage.summary
    environment = recipe.get("environment") or {}
    sources = [source["path"] for source in (recipe.get("dataset") or {}).get("sources", [])]
    sources = sources or [name for name in (environment.get("name"), environment.get("tasks")) if name]
    counts = [f"{count} {name.replace('_', ' ')}" for name, count in (summary.get("data") or {}).items() if count]
    return [
        recipe["stage"].upper(),
        ", ".join([*(_code(_data_name(source)) for source in sources), *counts]),
        str(summary.get("steps", "")),
        f"{recipe['learning_rate']:g}",
        _scores(summary.get("before") or {}, summary.get("after") or {}),
    ]


def _scores(before: dict[str, Any], after: dict[str, Any]) -> str:
    scores = []
    for key, value in after.items():
        if key.startswith("eval_") and isinstance(value, float) and not key.endswith("_tasks"):
            start = f"{before[key]:.3f} → " if isinstance(before.get(key), float) else ""
            tasks = f" on {after[f'{key}_tasks']:g} tasks" if f"{key}_tasks" in after else ""
            scores.append(f"{key.removeprefix('eval_').replace('_', ' ')} {start}{value:.3f}{tasks}")
    return "; ".join(scores) or "not measured"


def _data_name(source: str) -> str:
    """`org/name` with no file type is kept whole, as a Hub id."""
    name = source.partition(":")[0]
    is_hub_id = _HUB_ID.fullmatch(name) and not PurePath(name).suffix[1:].isalpha()
    return source if is_hub_id and "://" not in source and not Path(name).exists() else _last_part(source)


def _last_part(location: str) -> str:
    """Without the folders, and without the login or query of an address."""
    return PurePath(re.split(r"[?#]", location)[0].rpartition("@")[2]).name


def _code(text: str) -> str:
    """Text that cannot end its code span or its table cell."""
    return "`" + re.sub(r"[`|\r\n]", " ", text) + "`"
