"""One lazy registry for everything that a recipe can name."""

import hashlib
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

from .errors import UserError, suggest

Kind = Literal["agent", "benchmark", "dialect", "environment", "processor", "provider", "reward", "tool"]
T = TypeVar("T")

# A string is a `module:object` path, imported on first use.
_entries: dict[tuple[Kind, str], Any] = {}


def register(kind: Kind, name: str) -> Callable[[T], T]:
    """Decorator: make a class or function available to recipes under `name`."""

    def add(component: T) -> T:
        _entries[kind, name] = component
        return component

    return add


def register_lazy(kind: Kind, paths: dict[str, str]) -> None:
    """Name components by `module:object` without importing them."""
    for name, path in paths.items():
        _entries.setdefault((kind, name), path)


def names(kind: Kind) -> list[str]:
    installed = entry_points(group=f"tooltune.{kind}").names
    return sorted({name for entry_kind, name in _entries if entry_kind == kind} | installed)


def resolve(kind: Kind, name: str) -> Any:
    """The component with a registered name, an entry point's name, `module:object` or `file.py:object`."""
    if (entry := _entries.get((kind, name))) is not None:
        return import_object(entry) if isinstance(entry, str) else entry
    if ":" in name:
        return import_object(name)
    for installed in entry_points(group=f"tooltune.{kind}", name=name):
        return installed.load()
    raise UserError(f"Unknown {kind} '{name}'. {suggest(name, names(kind))} Name your own as 'file.py:object'.")


def import_object(path: str) -> Any:
    location, _, attribute = path.rpartition(":")
    module = import_location(location)
    if not hasattr(module, attribute):
        public = [name for name in vars(module) if not name.startswith("_")]
        raise UserError(f"{location} defines no '{attribute}'. {suggest(attribute, public)}")
    return getattr(module, attribute)


def import_location(location: str) -> ModuleType:
    """Import a module by its name or by the path of its file."""
    if location.endswith(".py"):
        return _import_file(Path(location).expanduser().resolve())
    try:
        return import_module(location)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import '{location}': {error}. Name a file by its path, ending in .py.") from None


def _import_file(file: Path) -> ModuleType:
    name = f"{file.stem}_{hashlib.sha256(bytes(file)).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, file)
        if not file.is_file() or spec is None or spec.loader is None:
            raise UserError(f"{file} does not exist.")
        sys.modules[name] = module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
