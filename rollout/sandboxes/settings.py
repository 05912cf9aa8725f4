"""The `sandbox` block of a recipe."""

from typing import Any, Literal

from pydantic import Field, model_validator

from ...data.settings import Settings

SandboxName = Literal["monty", "bubblewrap", "landlock"]
MEGABYTE = 2**20


class SandboxSettings(Settings):
    """Where model-written code runs, and each episode's limits. A bare string is taken as the name."""

    name: SandboxName = "monty"
    """`monty` runs a subset of Python anywhere. `bubblewrap` and `landlock` run CPython and a shell, on Linux."""

    timeout_seconds: float = Field(default=10, gt=0, le=86_400)
    """The time that one call may take."""

    memory_mb: int = Field(default=1024, ge=32)
    """The memory of all the episode's processes together."""

    max_processes: int = Field(default=32, ge=4, le=4096)
    """The processes and threads that an episode may have at once."""

    disk_mb: int = Field(default=64, ge=1)
    """The size of all the episode's files together."""

    max_output_chars: int = Field(default=20_000, ge=100, le=10_000_000)
    """The output that is kept from one call."""

    packages: list[str] = Field(default_factory=lambda: ["numpy", "sympy"])
    """The installed packages that CPython may import, with those they require. All others are out of sight."""

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given
