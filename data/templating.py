"""Runs chat templates as transformers and servers do, without importing either."""

import json
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Environment, Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .errors import UserError

Render = Callable[..., str]


class _GenerationBlocks(Extension):
    """Accepts `{% generation %}`. Trained spans are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


@lru_cache(maxsize=16)
def _compile(source: str, trusted: bool) -> Template:
    environment = (Environment if trusted else ImmutableSandboxedEnvironment)(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise
    return environment.from_string(source)


def renderer(source: str, variables: dict[str, Any], trusted: bool = False) -> Render:
    """`render(messages, tools, prompt=False)`. Its clock stands still, so that all its renders show one date.

    Only a `trusted` template runs outside Jinja's sandbox, which is several times slower.
    """
    fixed = {**variables, "strftime_now": datetime.now().strftime}

    def render(messages: list[dict[str, Any]], tools: list[dict[str, Any]], *, prompt: bool = False) -> str:
        try:
            template = _compile(source, trusted)
            return template.render(fixed, messages=messages, tools=tools or None, add_generation_prompt=prompt)
        except (TemplateError, TypeError, AttributeError) as error:
            raise UserError(f"The chat template cannot write this conversation: {error}") from None

    return render
