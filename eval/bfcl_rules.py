"""BFCL's rules for whether one call is an accepted one, in its Python categories."""

from dataclasses import dataclass
from typing import Any

from ..data.trajectory import ToolCall

OMITTED = ""
"""Among the accepted values, this says that the argument may be left out."""

TYPES: dict[str, type] = {
    "string": str,
    "any": str,
    "integer": int,
    "float": float,
    "boolean": bool,
    "array": list,
    "tuple": list,
    "dict": dict,
}
_LOOSE_SPELLING = str.maketrans("'", '"', " ,./-_*^")


@dataclass(frozen=True)
class AcceptedCall:
    name: str
    values: dict[str, list[Any]]
    """The accepted values of each argument."""
    parameters: dict[str, Any]
    """The function's schema, with BFCL's own type names."""

    def accepts(self, call: ToolCall) -> bool:
        declared = self.parameters["properties"]
        needed = {*self.parameters.get("required", ()), *_needed(self.values)}
        return (
            call.name == self.name
            and needed <= call.arguments.keys() <= declared.keys() & self.values.keys()
            and all(_argument_fits(value, declared[key], self.values[key]) for key, value in call.arguments.items())
        )


def _needed(values: dict[str, list[Any]]) -> set[str]:
    return {key for key, accepted in values.items() if OMITTED not in accepted}


def _argument_fits(value: Any, schema: dict[str, Any], accepted: list[Any]) -> bool:
    declared = TYPES[schema["type"]]
    if declared is float and type(value) is int and abs(value) < 1e308:
        value = float(value)
    item_type = TYPES.get(schema.get("items", {}).get("type")) if declared is list else None
    if type(value) is list and item_type and not any(_items_fit(value, item_type, option) for option in accepted):
        return False
    # An answer key whose type is not the declared one names a variable, and is compared letter for letter.
    if (key_type := _type_of_key(accepted)) not in (declared, None):
        return type(value) in (declared, key_type) and value in accepted
    if type(value) is not declared:
        return False
    if declared is dict:
        return any(_object_fits(value, option) for option in accepted)
    if isinstance(value, list) and item_type is dict:
        return any(len(option) == len(value) and all(map(_object_fits, value, option)) for option in accepted)
    if isinstance(value, list):
        return any([*map(_loosely, value)] == [*map(_loosely, option)] for option in accepted)
    return _loosely(value) in map(_loosely, accepted)


def _type_of_key(accepted: list[Any]) -> type | None:
    return next((type(option) for option in accepted if option != OMITTED), None)


def _items_fit(items: list[Any], item_type: type, option: Any) -> bool:
    return not isinstance(option, list) or all(type(item) in (item_type, _type_of_key(option)) for item in items)


def _object_fits(value: Any, accepted: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(accepted, dict)
        and _needed(accepted) <= value.keys() <= accepted.keys()
        and all(_loosely(item) in map(_loosely, accepted[key]) for key, item in value.items())
    )


def _loosely(value: Any) -> Any:
    return value.translate(_LOOSE_SPELLING).lower() if isinstance(value, str) else value
