"""Confined places for model-written code, behind one interface."""

from contextlib import AbstractAsyncContextManager
from importlib import import_module

from .sandbox import Execution, Sandbox, SandboxPool
from .settings import SandboxSettings

__all__ = ["Execution", "Sandbox", "SandboxPool", "SandboxSettings", "open_sandboxes"]


def open_sandboxes(settings: SandboxSettings) -> AbstractAsyncContextManager[SandboxPool]:
    """The pool for a run. Entering it raises a UserError, with the remedy, if that sandbox cannot start here."""
    return import_module(f".{settings.name}", __name__).open_pool(settings)
