"""`tooltune chat`."""

import sys

from .train import Overrides


def chat(source: str, /, *overrides: Overrides) -> None:
    """Talk to an agent in the terminal. /reset starts afresh, and /exit or Ctrl-D leaves.

    Args:
        source: A run folder, an adapter, an export, a recipe, or a model's folder or Hub id.
        overrides: Recipe keys, such as --environment shop or --temperature 0.
    """
    from ..ui.target import find_target

    target = find_target(source, overrides)

    from ..ui.terminal import converse

    try:
        converse(target.settings)
    except KeyboardInterrupt:
        print(file=sys.stderr)
