"""Tool parameters as JSON Schema, whichever way a data set wrote them."""

import re
from typing import Any

from .errors import UserError

_SCHEMA_TYPES = {
    **dict.fromkeys(("string", "str"), "string"),
    **dict.fromkeys(("integer", "int"), "integer"),
    **dict.fromkeys(("number", "float", "double"), "number"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
    **dict.fromkeys(("array", "list", "tuple", "set"), "array"),
    **dict.fromkeys(("object", "dict"), "object"),
    "null": "null",
}
_SCHEMA_KEYWORDS = {"$ref", "$schema", "$defs", "anyOf", "oneOf", "allOf", "additionalProperties"}


def schema_type(name: str) -> str | None:
    """JSON Schema's name for a type such as `str, optional` or `List[int]`."""
    return _SCHEMA_TYPES.get(re.split(r"[^a-z]", name.strip().lower().removeprefix("optional["))[0])


def as_json_schema(parameters: Any, required: Any = None) -> dict[str, Any]:
    """A JSON Schema is returned untouched. xLAM's flat map of parameters, or a list of them, is converted."""
    if isinstance(parameters, list) and all(isinstance(item, dict) and "name" in item for item in parameters):
        parameters = {str(item["name"]): {k: v for k, v in item.items() if k != "name"} for item in parameters}
    if not isinstance(parameters, dict):
        raise UserError(f"A tool's parameters must be a JSON Schema, not {parameters!r:.80}.")
    if not parameters or _is_schema(parameters):
        if not isinstance(parameters.get("properties") or {}, dict):
            raise UserError(f"A schema's properties must be an object, not {parameters['properties']!r:.80}.")
        return parameters
    properties, needed = {}, list(required) if isinstance(required, list) else []
    for name, given in parameters.items():
        properties[name], is_required = _flat_parameter(given)
        if is_required and not isinstance(required, list):
            needed.append(name)
    return {"type": "object", "properties": properties, "required": needed}


def _is_schema(parameters: dict[str, Any]) -> bool:
    if isinstance(parameters.get("type"), str | list) or parameters.keys() & _SCHEMA_KEYWORDS:
        return True
    properties = parameters.get("properties")
    return isinstance(properties, dict) and all(isinstance(item, dict) for item in properties.values())


def _flat_parameter(given: Any) -> tuple[dict[str, Any], bool]:
    if not isinstance(given, dict):
        given = {"type" if str(given).lower() in _SCHEMA_TYPES else "description": str(given)}
    schema = dict(given)
    written = schema.pop("type") if isinstance(schema.get("type"), str) else ""
    # xLAM writes Python's types and marks the optional parameters. Others mark the required ones.
    is_python = bool(written) and written not in _SCHEMA_TYPES.values()
    is_required = is_python and "optional" not in written.lower() and "default" not in schema
    if isinstance(schema.get("required"), bool):
        is_required = schema.pop("required")
    if kind := schema_type(written):
        inner = re.search(r"(?i)(?:list|set)\[(.+)\]", written)
        if kind == "array" and inner and (item_kind := schema_type(inner[1])):
            schema.setdefault("items", {"type": item_kind})
        return {"type": kind, **schema}, is_required
    return ({"title": written} if written else {}) | schema, is_required
