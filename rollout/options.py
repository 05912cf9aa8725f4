"""The free-form `options` of a recipe. They are saved with the run and sent to W&B, so they may hold no key."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator

_NAME = r"[\w-]{0,40}(?:api[_-]?key|password|(?:access|auth|api|bearer|hf)[_-]token|secret[_-]key|client[_-]secret)"
_SECRET_NAME = re.compile(rf"{_NAME}|authorization", re.IGNORECASE)
_SECRET_TEXT = re.compile(
    rf"://[^/\s:@]*:(?!\$)[^/\s@]+@|(?:--(?:{_NAME}|token)[= ]|\b{_NAME}=|Bearer )(?![\"']?\$)\S", re.IGNORECASE
)


def _refuse_secrets(options: dict[str, Any]) -> dict[str, Any]:
    for name, value in options.items():
        if _holds_secret(name, value):
            raise ValueError(
                f"'{name}' holds a key or password, and a recipe is saved with its run. Keep it in an environment "
                "variable, and give that variable's name. An MCP server's `command` and `url` may hold ${NAME}."
            )
    return options


def _holds_secret(name: object, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_holds_secret(*item) for item in value.items())
    if isinstance(value, list):
        words = " ".join(item for item in value if isinstance(item, str))
        return _holds_secret(name, words) or any(_holds_secret(name, item) for item in value)
    if not isinstance(value, str) or not value:
        return False
    is_address = name == "command" or "://" in value
    return bool(_SECRET_NAME.fullmatch(str(name)) or (is_address and _SECRET_TEXT.search(value)))


Options = Annotated[dict[str, Any], AfterValidator(_refuse_secrets)]
