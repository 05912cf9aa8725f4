"""Prompts as YAML sections of Jinja components. Tasks and results reach them as values, never as source."""

from functools import cache
from pathlib import Path
from typing import Any

import yaml
from jinja2 import DictLoader, StrictUndefined, TemplateError, TemplateSyntaxError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ...data.errors import UserError, suggest
from ...data.yaml_text import load_yaml

Section = str | dict[str, str | list[str]]
"""One template, or templates by name with an optional list of `components` that picks and orders them."""

_EVERYWHERE = {"task", "main_task", "files", "variables", "shared", "attachments", "hints", "steps", "failures"}
_ENDING = {"summary", "stop_reason"}
_PARTICULAR = {"rollback": {"rollbacks"}, "summary": _ENDING, "llm_answer": _ENDING, "failure_summary": _ENDING}


def read_prompts(file: Path) -> Any:
    try:
        return load_yaml(file.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise ValueError(f"cannot read {file} as UTF-8 YAML: {error}") from None


def check_prompts(prompts: dict[str, Section]) -> None:
    """Raise ValueError for what would otherwise fail in mid-run: an unknown name, or bad syntax."""
    for section, given in prompts.items():
        if section not in _defaults():
            raise ValueError(f"unknown section '{section}'. {suggest(section, _defaults())}")
        _, sources = _components(section, given)
        known = _EVERYWHERE | _PARTICULAR.get(section, set())
        for component, source in sources:
            try:
                used = meta.find_undeclared_variables(_jinja(sources).parse(source))
            except TemplateSyntaxError as error:
                raise ValueError(f"{section}.{component}, line {error.lineno}: {error.message}") from None
            for name in sorted(used - known):
                raise ValueError(f"{section}.{component} uses the unknown variable '{name}'. {suggest(name, known)}")


def variables_shown(prompts: dict[str, Section], section: str) -> set[str]:
    """The variables that the section's components use, with those of the components that they include."""
    order, sources = _components(section, prompts.get(section, {}))
    reached, used = list(order), set()
    for component in reached:
        template = _jinja(sources).parse(dict(sources).get(component, ""))
        used |= meta.find_undeclared_variables(template)
        reached += [name for name in meta.find_referenced_templates(template) if name and name not in reached]
    return used


def render(prompts: dict[str, Section], section: str, values: dict[str, Any]) -> str:
    """The section's components, trimmed, with a blank line between those that are not empty."""
    order, sources = _components(section, prompts.get(section, {}))
    jinja = _jinja(sources)
    try:
        parts = [jinja.get_template(component).render(values).strip() for component in order]
    except (TemplateError, TypeError, ValueError, ArithmeticError) as error:
        raise UserError(f"The prompt '{section}' cannot be rendered. {type(error).__name__}: {error}") from None
    return "\n\n".join(filter(None, parts))


def _components(section: str, given: Section) -> tuple[list[str], tuple[tuple[str, str], ...]]:
    default = _defaults()[section]
    merged = {"text": given} if isinstance(given, str) else _named(default) | given
    order = merged.pop("components", list(merged))
    sources = {name: source for name, source in merged.items() if isinstance(source, str)}
    if isinstance(order, str) or len(sources) < len(merged):
        raise ValueError(f"{section}: `components` is a list of names, and every other key is one template")
    for name in order:
        if name not in sources:
            raise ValueError(f"{section} has no component '{name}'. {suggest(name, sources)}")
    return order, tuple(sources.items())


def _named(section: Section) -> dict[str, str | list[str]]:
    return {"text": section} if isinstance(section, str) else section


@cache
def _defaults() -> dict[str, Section]:
    return read_prompts(Path(__file__).with_suffix(".yaml"))


@cache
def _jinja(sources: tuple[tuple[str, str], ...]) -> ImmutableSandboxedEnvironment:
    loader = DictLoader(dict(sources))
    return ImmutableSandboxedEnvironment(loader=loader, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
