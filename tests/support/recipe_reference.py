"""The tables of docs/recipes.md, from the schema. Run this file to bring them up to date."""

import json
from pathlib import Path
from typing import Annotated, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from tooltune.train.settings import ColdStartRecipe, DpoRecipe, GrpoRecipe, Recipe, SftRecipe, TrainRecipe

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
MARK = "<!-- The rest is generated: python tests/support/recipe_reference.py -->"
SECTIONS = {
    "Every recipe": Recipe,
    "Every stage": TrainRecipe,
    "SFT and DPO": ColdStartRecipe,
    "SFT": SftRecipe,
    "DPO": DpoRecipe,
    "GRPO": GrpoRecipe,
}
BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
KINDS = {bool: "true or false", int: "integer", float: "number", str: "text", dict: "mapping"}


def current_page():
    blocks, parts = {}, [PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK, "## Keys"]
    for title, kind in SECTIONS.items():
        parts += [f"### {title}", table(kind, "", blocks)]
    parts.append("## Blocks")
    done = 0
    while done < len(blocks):
        kind, path = list(blocks.items())[done]
        parts += [f"### `{path}`", table(kind, f"{path}.", blocks)]
        done += 1
    return "\n\n".join(parts) + "\n"


def table(kind, prefix, blocks):
    rows = ["| Key | Value | Default | Meaning |", "|---|---|---|---|"]
    for name, field in kind.model_fields.items():
        if name == "stage" or (not prefix and name in kind.__base__.model_fields and is_inherited(kind, name)):
            continue
        bounds = [
            f"{sign} {getattr(m, key)}" for m in field.metadata for key, sign in BOUNDS.items() if hasattr(m, key)
        ]
        value = ", ".join([describe(field.annotation, prefix + name, blocks), *bounds])
        cells = [f"`{field.alias or name}`", value, default(field), " ".join((field.description or "").split())]
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(rows)


def is_inherited(kind, name):
    return kind.__base__ in SECTIONS.values() and name not in vars(kind).get("__annotations__", {})


def default(field):
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, BaseModel) or value in ([], {}, ""):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(to_jsonable_python(value))}`"


def describe(annotation, path, blocks):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        path = blocks.setdefault(annotation, path)
        return f"[block](#{path.replace('.', '')})"
    if origin is Annotated:
        return describe(arguments[0], path, blocks)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (list, tuple):
        return f"list of {describe(arguments[0], path, blocks)}"
    if origin is dict:
        inner = describe(arguments[1], path, blocks)
        return f"mapping to {inner}" if inner.startswith("[block]") else "mapping"
    if arguments:
        return " or ".join(describe(choice, path, blocks) for choice in arguments if choice is not type(None))
    return KINDS.get(annotation, "any")


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
