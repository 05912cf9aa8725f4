"""The recipe's `environment` block."""

from inspect import iscoroutinefunction
from typing import Any, Self

from pydantic import Field, model_validator

from ...data.errors import UserError
from ...data.registry import register_lazy, resolve
from ...data.settings import Settings
from ..environment import Environment
from ..options import Options
from ..parameters import construct
from ..rewards.settings import RewardSettings
from ..sandboxes import SandboxSettings
from ..tools.settings import ToolSettings

register_lazy(
    "environment",
    {
        "shop": f"{__package__}.shop:Shop",
        "math": f"{__package__}.maths:Maths",
        "linux": f"{__package__}.linux:LinuxChores",
        "research": f"{__package__}.research:Research",
        "code": f"{__package__}.code:Code",
        "function_calling": f"{__package__}.function_calling:FunctionCalling",
    },
)


class EnvironmentSettings(Settings):
    """Tasks, tools and a verifier. A bare string is the name."""

    name: str | None = None
    """A built-in environment, `module:object` or `file.py:object`. Without one, the keys below are all there is."""
    options: Options = Field(default_factory=dict)
    """Passed to the environment's constructor."""
    sandbox: SandboxSettings | None = None
    """Where model-written code runs."""
    tasks: str | None = None
    """A JSON Lines, CSV or Parquet file, or a Hub id, of training tasks. It replaces the environment's own."""
    test_tasks: str | None = None
    """The held-out tasks, likewise."""
    test_fraction: float = Field(0, ge=0, lt=1)
    """Instead of `test_tasks`, hold out about this share of `tasks`."""
    tools: list[ToolSettings] = Field(default_factory=list)
    """Added to the environment's own."""
    rewards: list[RewardSettings] = Field(default_factory=list)
    """Added to the environment's own, by their weights."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.options and not self.name:
            raise ValueError("`options` needs the `name` of an environment")
        if self.test_fraction and (self.test_tasks or not self.tasks):
            raise ValueError("`test_fraction` splits `tasks`, so it needs that key and cannot go with `test_tasks`")
        return self

    def build(self) -> Environment:
        from .composed import Composed

        environment = self._named(self.name) if self.name else Environment()
        environment.sandbox = self.sandbox or environment.sandbox
        if self.name and not (self.tasks or self.test_tasks or self.tools or self.rewards):
            return environment
        return Composed(environment, self)

    def _named(self, name: str) -> Environment:
        found = resolve("environment", name)
        environment = construct(found, self.options, f"Environment '{name}'") if callable(found) else None
        if not isinstance(environment, Environment):
            raise UserError(f"'{name}' must be a subclass of Environment, or a function that returns an instance.")
        for method in ("start", "tools", "user_reply", "score"):
            if not iscoroutinefunction(getattr(environment, method)):
                raise UserError(f"'{name}': write `{method}` as `async def`.")
        return environment
