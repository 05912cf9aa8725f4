"""The error that users see without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """Something the user can put right. The message names the cause and, where there is one, the remedy."""


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, or all of them when none is near."""
    names = sorted(choices)
    if nearest := get_close_matches(wrong, names, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}."
