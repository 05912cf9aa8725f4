"""Run recipes/learning.yaml over several seeds, each beside a control with shuffled rewards."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import cyclopts

from tooltune.cli.init import RECIPES
from tooltune.eval.statistics import difference_interval, success_interval
from tooltune.rollout.episode_files import episode_files, read_rows
from tooltune.train.recipe import load_training, stages_of
from tooltune.train.run import train

ARMS = {"grpo": ("GRPO", "tab:blue"), "shuffled": ("Shuffled rewards", "tab:orange")}


def run_seed(seed: int, folder: Path) -> None:
    pipeline = load_training(RECIPES / "learning.yaml", [f"--seed={seed}", f"--output_dir={folder}"])
    train(pipeline, resume=True)
    control = {"shuffle_rewards": True, "output_dir": str(folder / "shuffled")}
    train(stages_of(pipeline)[-1].model_copy(update=control), resume=True)


def solved(run: Path) -> list[float]:
    """By task, in the last held-out evaluation."""
    last = [file for file in episode_files(run) if file.name.startswith("eval")][-1]
    return [float(row["success"]) for row in sorted(read_rows(last), key=lambda row: row["task_id"])]


def table_row(folder: Path) -> str:
    cold = solved(folder / "sft")
    cells = [
        folder.name.removeprefix("seed-"),
        "{:.0%} ({:.0%} to {:.0%})".format(fmean(cold), *success_interval(cold, len(cold))),
    ]
    for arm in ARMS:
        after = solved(folder / arm)
        gains = [new - old for new, old in zip(after, cold, strict=True)]
        points = [100 * share for share in (fmean(gains), *difference_interval(gains))]
        cells += [f"{fmean(after):.0%}", "{:+.0f} ({:+.0f} to {:+.0f})".format(*points)]
    stages = json.loads((folder / "summary.json").read_text())["stages"]
    return f"| {' | '.join(cells)} | {sum(stage['seconds'] for stage in stages.values()) / 60:.0f} min |"


def curve(run: Path, metric: str) -> dict[int, float]:
    return {row["step"]: row[metric] for row in read_rows(run / "metrics.jsonl") if metric in row}


def draw(folders: list[Path], picture: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (loss, reward, success) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    loss.set(title="Cold start: training loss", xlabel="SFT step", yscale="log")
    reward.set(title="Training reward", xlabel="GRPO step", ylim=(0, 1.02))
    success.set(title="Held-out success, with 95% intervals", xlabel="GRPO step", ylim=(0, 1.02))
    for place, folder in enumerate(folders):
        loss.plot(*zip(*curve(folder / "sft", "loss").items(), strict=True), color="gray", alpha=0.7)
        cold = solved(folder / "sft")
        for arm, (label, colour) in ARMS.items():
            style: dict[str, Any] = {"color": colour, "alpha": 0.8, "label": None if place else label}
            reward.plot(*zip(*curve(folder / arm, "reward").items(), strict=True), **style)
            rates = {0: fmean(cold)} | curve(folder / arm, "eval_success")
            bounds = [success_interval([rate] * len(cold), len(cold)) for rate in rates.values()]
            errors = [
                [abs(pair[side] - rate) for pair, rate in zip(bounds, rates.values(), strict=True)] for side in (0, 1)
            ]
            success.errorbar([step + 0.15 * place for step in rates], list(rates.values()), errors, marker=".", **style)
    success.legend(title="One line a seed", loc="lower right")
    figure.savefig(picture, dpi=100)


def main(
    output_dir: Path,
    /,
    *,
    seeds: Annotated[tuple[int, ...], cyclopts.Parameter(consume_multiple=True)] = (0, 1, 2),
    picture: Path | None = None,
) -> None:
    """Train what is not yet trained, then print the scores with 95% intervals.

    Args:
        output_dir: Gets a folder for each seed.
        seeds: Each decides the demonstrations, the adapter's start and the episodes.
        picture: Where to draw the curves. This needs matplotlib.
    """
    folders = [output_dir / f"seed-{seed}" for seed in seeds]
    for seed, folder in zip(seeds, folders, strict=True):
        run_seed(seed, folder)
    print(f"| Seed | Cold start | GRPO | Gain | Shuffled rewards | Gain | Time |\n{'|---' * 7}|")
    print(*map(table_row, folders), sep="\n")
    if picture:
        draw(folders, picture)


cyclopts.run(main)
