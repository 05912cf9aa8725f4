"""`tooltune rollout`."""

import asyncio
import json as json_text
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from ..data.errors import UserError
from .train import Overrides


def rollout(
    recipe: Path,
    /,
    *overrides: Overrides,
    split: Literal["train", "test"] = "train",
    limit: int | None = None,
    shard: str = "0/1",
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Collect scored episodes without training. Run it again to go on where it stopped.

    Args:
        recipe: A YAML file with an environment. A training recipe's episodes go to OUTPUT_DIR-rollout.
        overrides: Recipe keys, such as --num_generations 4 or --output_dir runs/teacher.
        split: Which of the environment's tasks to play.
        limit: Play only the first so many tasks.
        shard: This machine's share of the tasks, from 0/4 to 3/4.
        json: Print the counts as JSON.
    """
    from ..rollout.job import Shard, run_job, write_verified
    from ..train.recipe import dump_recipe
    from ..ui.target import load_for_rollout

    settings, share = load_for_rollout(recipe, overrides), Shard.parse(shard)
    if settings.environment is None:
        raise UserError(f"{recipe} needs an `environment` to play.")
    if limit is not None and limit < 1:
        raise UserError("--limit must be at least 1.")
    folder = Path(settings.output_dir or "").expanduser()
    with redirect_stdout(sys.stderr):  # a user's own environment may print
        environment = settings.environment.build()
        tasks = list(environment.tasks(split))[:limit]
    job = run_job(
        settings,
        environment,
        tasks,
        folder,
        shard=share,
        to_row=lambda _, episode: episode.to_row() | {"split": split},
        recipe=dump_recipe(settings),
    )
    try:
        with redirect_stdout(sys.stderr):
            tally = asyncio.run(job)
    except KeyboardInterrupt:
        print(f"Stopped. Finished episodes are kept in {folder}, and the same command goes on.", file=sys.stderr)
        raise SystemExit(130) from None
    finally:
        verified = write_verified(folder, share)
    if json:
        counts = asdict(tally) | {"stop_reasons": dict(tally.stop_reasons), "verified": verified}
        print(json_text.dumps({"output_dir": str(folder), **counts}))
    else:
        print(f"{tally.finished} of {tally.planned} episodes are in {folder / 'episodes'}: {tally}.")
        use = "As SFT data, they" if split == "train" else "They are held out, so training refuses them. They"
        print(f"{verified} passed with every turn well formed. {use} are in {folder / 'verified'}.")
    if tally.outages:
        raise UserError(f"{tally.outages} episodes were lost to outages. Run again to play them. {tally.last_outage}")
