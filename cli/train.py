"""`tooltune train`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

Overrides = Annotated[str, Parameter(allow_leading_hyphen=True)]


def train(recipe: Path, /, *overrides: Overrides, resume: bool = False) -> None:
    """Run a recipe: SFT, DPO, GRPO or a pipeline of them.

    Args:
        recipe: A YAML file.
        overrides: Recipe keys, such as --lora.r 64. In a pipeline, --sft.max_steps 10 reaches one stage.
        resume: Go on from the run folder's last checkpoint.
    """
    from ..train.recipe import load_training

    loaded = load_training(recipe, overrides)

    from ..train.run import train as run

    run(loaded, resume=resume)
    print(f"The adapter is in {Path(loaded.output_dir or '') / 'adapter'}", file=sys.stderr)
