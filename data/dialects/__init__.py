"""How models write tools. A dialect is a chat template and a parser."""

from ..registry import register_lazy, resolve
from .base import Dialect

register_lazy(
    "dialect",
    {
        "mirau": f"{__name__}.builtin:Mirau",
        "mirothinker": f"{__name__}.builtin:MiroThinker",
        "native": f"{__name__}.native:Native",
    },
)

__all__ = ["Dialect", "load_dialect"]


def load_dialect(name: str) -> Dialect:
    return resolve("dialect", name)()
