"""`tooltune init`."""

import shlex
from pathlib import Path
from typing import Annotated

import yaml
from cyclopts import Parameter

from ..data.errors import UserError, suggest

RECIPES = Path(__file__).parent.parent / "recipes"
LAUNCHERS = RECIPES / "launchers"


def init(folder: Path, /, *, source: Annotated[str, Parameter(name="--from")] = "quickstart") -> None:
    """Copy a shipped recipe to edit, with the launcher configs for several GPUs. Nothing is overwritten.

    Args:
        folder: Where to put it.
        source: quickstart, sft, dpo, grpo, learning, single-gpu, mirau-14b, mirothinker or research.
    """
    shipped = shipped_recipes()
    if source not in shipped:
        raise UserError(f"No recipe is called '{source}'. {suggest(source, shipped)}")
    main = shipped[source]
    if main.parent == RECIPES:
        stages = yaml.safe_load(main.read_bytes()).get("stages", ())
        files = [main, *(RECIPES / stage for stage in stages if isinstance(stage, str))]
    else:
        files = [file for file in main.parent.rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    copies = {folder / file.relative_to(main.parent): file.read_bytes() for file in files}
    # A launcher config that is already there may have been edited, and serves as well.
    launchers = {folder / LAUNCHERS.name / file.name: file.read_bytes() for file in LAUNCHERS.glob("*.yaml")}
    for target, content in copies.items():
        if target.exists() and target.read_bytes() != content:
            raise UserError(f"{target} is already there, so nothing was copied. Choose another folder.")
    for target, content in (copies | launchers).items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as copy:
                copy.write(content)
    print(f"Edit {folder / main.name}, then:\n  cd {shlex.quote(str(folder))}\n  tooltune train {main.name} --dry-run")


def shipped_recipes() -> dict[str, Path]:
    """Each name, with the file to run. In a folder, that is the first by name."""
    folders = [folder for folder in RECIPES.iterdir() if folder != LAUNCHERS and any(folder.glob("*.yaml"))]
    in_folders = {folder.name: min(folder.glob("*.yaml")) for folder in folders}
    return {file.stem: file for file in RECIPES.glob("*.yaml")} | in_folders
