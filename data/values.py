"""Small readers for the loosely typed values in data files."""

import ast
import json
import math
import re
import warnings
from contextlib import suppress
from typing import Any

from .errors import UserError

MAX_NESTING = 100


def present(**fields: Any) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent if type(parent) is list else ())
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise UserError(f"It is nested more than {MAX_NESTING} levels deep.")


def decoded(value: Any, what: str) -> Any:
    """The value that a string holds as JSON or as a Python literal. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        inner = json.loads(value, strict=False)
    except (ValueError, RecursionError) as error:
        try:
            inner = _python_literal(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(f"{what} is not valid JSON ({error}): {value!r:.80}") from None
    if value.count("[") + value.count("{") > MAX_NESTING:
        check_nesting(inner)
    return inner


def leading_json(text: str, position: int) -> tuple[Any, int]:
    """The JSON object or list that stands at `position`, after any white space, and where it ends."""
    if opening := re.compile(r"\s*(?=[\[{])").match(text, position):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder(strict=False).raw_decode(text, opening.end())
            check_nesting(value)
            return value, end
    raise UserError(f"JSON was expected at {text[position : position + 60]!r}.")


class _JsonNames(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(json.loads(node.id)) if node.id in ("true", "false", "null") else node


def _python_literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):
        tree = _JsonNames().visit(ast.parse(text.strip(), mode="eval"))
    return json.loads(json.dumps(ast.literal_eval(tree)))


def text_of(content: Any) -> str:
    """Text, a list of text blocks, or a tool's structured result as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list) and content and all(map(_is_block, content)):
        return "\n".join(map(_block_text, content))
    return json.dumps(content, ensure_ascii=False, default=str)


_TEXT_BLOCKS = ("text", "input_text", "output_text", "summary_text", "refusal")
_MEDIA_BLOCKS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "video_url", "input_file")


def _is_block(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in _TEXT_BLOCKS + _MEDIA_BLOCKS


def _block_text(block: dict[str, Any]) -> str:
    if block["type"] in _MEDIA_BLOCKS:
        raise UserError(f"It holds a block of type '{block['type']}', and tooltune trains on text only.")
    return text_of(next((block[key] for key in ("text", "value", "refusal", "content") if block.get(key)), ""))


def finite_number(value: Any, what: str) -> float | None:
    """A number, or None for a missing one. Tables write a missing number as NaN or as an empty cell."""
    if value is None or value == "":
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise UserError(f"'{what}' must be a number, not {value!r:.80}.") from None
    return number if math.isfinite(number) else None
