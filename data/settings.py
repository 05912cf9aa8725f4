"""The base of every block of a recipe, and the wording of its errors."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from .errors import UserError, suggest

T = TypeVar("T")


class Settings(BaseModel):
    """A block of a recipe. The docstring under a field is its entry in the recipe reference."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and cls.model_config.get("extra") == "forbid":
            known = [field.alias or name for name, field in cls.model_fields.items()]
            unknown = [f"unknown key '{key}'. {suggest(str(key), known)}" for key in given if key not in known]
            if unknown:
                raise ValueError(" ".join(unknown))
        return given


def validate(kind: type[T], given: Any, source: str) -> T:
    """Build `kind` from parsed YAML or JSON, or raise a UserError that names `source` and each bad key."""
    try:
        return TypeAdapter(kind).validate_python(given)
    except ValidationError as error:
        raise UserError(f"{source}: {describe_invalid(error)}") from None


def describe_invalid(error: ValidationError) -> str:
    lines = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error" and isinstance(problem["input"], str | int | float):
            message += f" (got {problem['input']!r:.80})"
        lines.append(f"{key}: {message}" if key else message)
    return "\n".join(lines)
