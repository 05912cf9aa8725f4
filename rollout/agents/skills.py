"""Skills: folders with a SKILL.md, offered as tools."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import ConfigDict, Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from ...data.errors import UserError, suggest
from ...data.settings import Settings, validate
from ...data.trajectory import Tool
from ...data.yaml_text import load_yaml
from ..errors import ToolError
from ..sandboxes import Sandbox
from ..tool import BoundTool

TOOL_NAME = r"^[A-Za-z0-9_-]{1,64}$"


class SkillSettings(Settings):
    """Where skills are found. A bare path, or a list of paths, is taken as the folders."""

    folders: list[str] = Field(default_factory=list)
    """Scanned to any depth for SKILL.md."""
    allowed_skill_ids: list[str] | None = None
    """Offer only the skills whose folders have these names. By default, all."""

    @model_validator(mode="before")
    @classmethod
    def _from_folders(cls, given: Any) -> Any:
        if isinstance(given, str | list):
            return {"folders": [given] if isinstance(given, str) else given}
        return given


class FrontMatter(Settings):
    # Skills written for other harnesses carry keys of their own, such as `license`.
    model_config = ConfigDict(extra="ignore")

    name: str = Field(pattern=TOOL_NAME)
    description: str = Field(min_length=1)
    script: str | None = None
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}})

    @field_validator("parameters")
    @classmethod
    def _check_schema(cls, schema: dict[str, Any]) -> dict[str, Any]:
        from jsonschema import Draft202012Validator, SchemaError

        try:
            Draft202012Validator.check_schema(schema)
        except SchemaError as error:
            raise ValueError(f"not a JSON Schema: {error.message}") from None
        if schema.get("type") != "object":
            raise ValueError("must be a JSON Schema with `type: object` and `properties`")
        return to_jsonable_python(schema)  # YAML reads 2024-01-31 as a date.


@dataclass(frozen=True)
class Skill:
    schema: Tool
    instructions: str
    script: str | None
    """The source that a call runs. Without it, a call returns the instructions."""
    files: dict[str, bytes]
    """The rest of its folder, by the paths that they get in the sandbox."""

    @classmethod
    def read(cls, file: Path) -> Self:
        from frontmatter import YAMLHandler

        text, handler = _read_text(file).strip(), YAMLHandler()
        try:
            header, instructions = map(str.strip, handler.split(text if handler.detect(text) else ""))
        except ValueError:
            raise UserError(f"{file} must begin with `name` and `description` between two lines of ---.") from None
        try:
            given = load_yaml(header) or {}
        except yaml.YAMLError as error:
            raise UserError(f"{file}: the front matter is not valid YAML. Quote text with a colon. {error}") from None
        front = validate(FrontMatter, given, f"{file}, front matter")
        files = _bundled(file.parent)
        description, script = front.description.strip(), None
        if front.script is not None:
            if (path := Path(front.script).as_posix()) not in files:
                raise UserError(f"{file}: the script '{front.script}' is not a file in that folder.")
            description, script = f"{description}\n\n{instructions}".strip(), _read_text(file.parent / path)
        elif "parameters" in given:
            raise UserError(f"{file} has `parameters` but no `script` to pass them to.")
        elif not instructions:
            raise UserError(f"{file} has neither instructions nor a `script`.")
        placed = {f"skills/{front.name}/{path}": content for path, content in files.items()}
        return cls(Tool(front.name, description, front.parameters, "skills"), instructions, script, placed)

    def bind(self, sandbox: Sandbox | None) -> BoundTool:
        if sandbox is None and self.script is not None:
            raise UserError(
                f"The skill '{self.schema.name}' runs Python, so it needs a sandbox: set environment.sandbox."
            )

        async def run(arguments: dict[str, Any]) -> str:
            if sandbox is None:
                return self.instructions
            for path, content in self.files.items():
                await sandbox.write_file(path, content)
            if self.script is None:
                listing = f"\n\nThis skill's files are in the working folder: {', '.join(self.files)}"
                return self.instructions + (listing if self.files else "")
            self._check(arguments)
            # A namespace of its own leaves the model's variables alone.
            namespace = {"__name__": "__main__", "arguments": arguments}
            return (await sandbox.run_python(f"exec({self.script!r}, {namespace!r})")).text()

        return BoundTool(self.schema, run)

    def _check(self, arguments: dict[str, Any]) -> None:
        from jsonschema import Draft202012Validator
        from referencing import Registry

        # An empty registry, so that a `$ref` is never fetched.
        for error in Draft202012Validator(self.schema.parameters, registry=Registry()).iter_errors(arguments):
            raise ToolError(f"Bad arguments. {error.json_path}: {error.message}")


def find_skills(settings: SkillSettings) -> list[Skill]:
    """The allowed skills, in the order of their paths. The others are not even read."""
    found: list[Path] = []
    for folder in (Path(given).expanduser().resolve() for given in settings.folders):
        if not folder.is_dir():
            raise UserError(f"The skills folder {folder} does not exist.")
        if not (files := _visible(folder, lambda file: file.name.lower() == "skill.md", follow_links=True)):
            raise UserError(f"There is no SKILL.md in {folder} or below it.")
        found += [file for file in files if file not in found]
    if settings.allowed_skill_ids is not None:
        ids = {file.parent.name for file in found}
        for wanted in settings.allowed_skill_ids:
            if wanted not in ids:
                raise UserError(f"allowed_skill_ids: there is no skill folder '{wanted}'. {suggest(wanted, ids)}")
        found = [file for file in found if file.parent.name in settings.allowed_skill_ids]
    skills = [Skill.read(file) for file in found]
    named: dict[str, Path] = {}
    for file, skill in zip(found, skills, strict=True):
        if (other := named.setdefault(skill.schema.name, file)) != file:
            raise UserError(f"{other} and {file} are both named '{skill.schema.name}'.")
    return skills


def _bundled(folder: Path) -> dict[str, bytes]:
    """Links and hidden files, such as .env, stay out of the sandbox."""
    files = _visible(folder, lambda file: file.name.lower() != "skill.md" and not file.is_symlink(), follow_links=False)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _visible(folder: Path, wanted: Callable[[Path], bool], *, follow_links: bool) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=follow_links):
        folders[:] = [name for name in folders if not name.startswith((".", "__"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in files if wanted(file) and file.is_file())


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
