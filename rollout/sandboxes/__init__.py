"""Confined places for model-written code, behind one interface."""

import resource
from contextlib import AbstractAsyncContextManager
from importlib import import_module

from ...data.errors import UserError
from .sandbox import Execution, Sandbox, SandboxPool
from .settings import SandboxSettings

__all__ = ["Execution", "Sandbox", "SandboxPool", "SandboxSettings", "open_sandboxes", "why_unavailable"]

OPEN_FILES = 10_240  # Each episode holds a few, and the usual limit of 1,024 would be gone by 256 episodes.


def open_sandboxes(settings: SandboxSettings) -> AbstractAsyncContextManager[SandboxPool]:
    """The pool for a run. Entering it raises a UserError, with the remedy, if that sandbox cannot start here."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, OPEN_FILES) if hard >= 0 else OPEN_FILES, hard))
    return import_module(f".{settings.name}", __name__).open_pool(settings)


async def why_unavailable(settings: SandboxSettings) -> str | None:
    """The reason and the remedy, or None if the sandbox starts."""
    try:
        async with open_sandboxes(settings):
            return None
    except UserError as error:
        return str(error)
