"""The recipe's `environment` block."""

from typing import Any

from pydantic import model_validator

from ...data.registry import register_lazy, resolve
from ...data.settings import Settings
from ..environment import Environment
from ..sandboxes import SandboxSettings

register_lazy("environment", {"shop": f"{__package__}.shop:Shop"})


class EnvironmentSettings(Settings):
    """Tasks, tools and a verifier. A bare string is the name."""

    name: str
    """A built-in environment, `module:object` or `file.py:object`."""
    options: dict[str, Any] = {}
    """Passed to the environment's constructor."""
    sandbox: SandboxSettings | None = None
    """Where model-written code runs."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    def build(self) -> Environment:
        environment = resolve("environment", self.name)(**self.options)
        environment.sandbox = self.sandbox or environment.sandbox
        return environment
