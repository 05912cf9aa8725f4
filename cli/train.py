"""`tooltune train`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Overrides = Annotated[str, Parameter(allow_leading_hyphen=True)]
Switch = Annotated[bool, Parameter(negative="")]


def train(recipe: Path, /, *overrides: Overrides, resume: Switch = False, dry_run: Switch = False) -> None:
    """Run a recipe: SFT, DPO, GRPO or a pipeline of them.

    Args:
        recipe: A YAML file.
        overrides: Recipe keys, such as --lora.r 64. In a pipeline, --sft.max_steps 10 reaches one stage.
        resume: Go on from the run folder's last checkpoint.
        dry_run: Check the recipe, data, sandbox and engine, and estimate memory. No weights are loaded.
    """
    from ..train.recipe import load_training

    loaded = load_training(recipe, overrides)
    if dry_run:
        from ..train.dry_run import dry_run as run
    else:
        from ..train.run import train as run
    try:
        run(loaded, resume=resume)
    except KeyboardInterrupt:
        print("Stopped. Add --resume to go on from the last checkpoint.", file=sys.stderr)
        sys.exit(130)
