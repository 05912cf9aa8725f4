"""Checking named values, from a model or a recipe, against a Python signature."""

import inspect
from collections.abc import Callable, Mapping, Set
from typing import Any, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from ..data.errors import UserError, suggest
from ..data.settings import Settings, describe_invalid, validate


class Parameters:
    """The parameters of a function or class, less the `hidden` ones, which the caller supplies itself."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        descriptions: Mapping[str, str | None] = {},
        hidden: Set[str] = frozenset(),
    ) -> None:
        parameters = inspect.signature(function).parameters
        self.hidden = hidden & parameters.keys()
        self.names = [name for name in parameters if name not in hidden]
        hints = get_type_hints(function.__init__ if inspect.isclass(function) else function, include_extras=True)
        fields: dict[str, Any] = {}
        for place, name in enumerate(self.names):
            parameter = parameters[name]
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UserError(f"{function.__name__}: '{parameter}' cannot be given by name. Name each parameter.")
            default = ... if parameter.default is parameter.empty else parameter.default
            description: dict[str, Any] = {"description": descriptions[name]} if descriptions.get(name) else {}
            # Aliases let a parameter be called `json`, `schema` or `copy`, which BaseModel has taken.
            fields[f"argument_{place}"] = (hints.get(name, Any), Field(default, alias=name, **description))
        config = ConfigDict(extra="forbid", arbitrary_types_allowed=True)
        self.model = create_model(function.__name__, __config__=config, **fields)

    def check(self, given: dict[str, Any]) -> dict[str, Any]:
        """The values that were given, converted to their types. Raises pydantic's ValidationError."""
        checked = self.model.model_validate(given)
        return {name: getattr(checked, f"argument_{place}") for place, name in enumerate(self.names) if name in given}

    def check_options(self, options: dict[str, Any], source: str) -> dict[str, Any]:
        for key in options:
            if key not in self.names:
                remedy = suggest(key, self.names) if self.names else "It takes none."
                raise UserError(f"{source}: unknown option '{key}'. {remedy}")
        try:
            return self.check(options)
        except ValidationError as error:
            raise UserError(f"{source}: {describe_invalid(error)}") from None


def construct(component: Callable[..., Any], options: dict[str, Any], source: str) -> Any:
    """Call a class or factory with a recipe's `options`."""
    if inspect.isclass(component) and issubclass(component, Settings):
        return validate(component, options, source)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(component).parameters.values()):
        return component(**options)
    return component(**Parameters(component).check_options(options, source))
