"""How fast `tooltune ui` opens and filters a large run, while a writer adds a step to it every half second.

    python bench/episode_index.py --episodes 100000

The episodes are scripted shop episodes, repeated with drawn ids and outcomes. Requests go to a real server process.
"""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from random import Random
from statistics import median
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

import httpx
import psutil

from tooltune.rollout.players import open_player
from tooltune.rollout.settings import PlaySettings
from tooltune.train.run_folder import RunFolder

GROUPS, GROUP_SIZE = 8, 8
QUERIES = {
    "open": {},
    "last page": {"order": "lowest_reward", "offset": 10**9},
    "steps": {"min_step": 20, "max_step": 120},
    "reward": {"max_reward": 0.1, "order": "longest"},
    "stop reason": {"stop_reason": "truncated"},
    "tool": {"tool": "python"},
    "rare text": {"text": "task-1234"},
    "text in every episode": {"text": "\\boxed{"},
    "all filters": {"min_step": 20, "max_reward": 0.5, "stop_reason": "finished", "tool": "price", "text": "item"},
}


async def scripted_rows() -> list[dict[str, Any]]:
    environment = {"name": "shop", "sandbox": "monty"}
    settings = PlaySettings.model_validate(
        {"model": "none", "environment": environment, "engine": {"name": "scripted"}}
    )
    async with open_player(settings) as player:
        return [(await player.play(task)).to_row() for task in list(player.environment.tasks("train"))[:200]]


def write_step(folder: RunFolder, step: int, rows: list[dict[str, Any]]) -> None:
    random = Random(step)
    tasks = [random.choice(rows) | {"task_id": f"task-{random.randrange(20_000)}"} for _ in range(GROUPS)]
    episodes = [
        task
        | {"sample": sample, "reward": random.random(), "completion_tokens": random.randrange(500)}
        | {"stop_reason": "truncated" if random.random() < 0.1 else "finished"}
        for task in tasks
        for sample in range(GROUP_SIZE)
    ]
    folder.write_episodes("train", step, episodes)
    folder.log({"step": step, "loss": random.random()})


@contextmanager
def serving(root: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    command = [sys.executable, "-m", "tooltune.cli", "ui", str(root / "runs"), "--port", "0"]
    environ = os.environ | {"TOOLTUNE_CACHE": str(root / "cache")}
    with subprocess.Popen(command, env=environ, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = re.findall(r"http://\S+", server.stderr.readline())[0]
            with httpx.Client(base_url=f"{address}/api", timeout=120, trust_env=False) as client:
                yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.rglob("*")) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    rows, steps = asyncio.run(scripted_rows()), -(-arguments.episodes // (GROUPS * GROUP_SIZE))
    with TemporaryDirectory() as scratch:
        root = Path(scratch)
        folder = RunFolder(root / "runs/large", writes=True)
        folder.path.mkdir(parents=True)
        for step in range(1, steps + 1):
            write_step(folder, step, rows)
        with serving(root) as (client, server):

            def ask(filters: dict[str, Any]) -> dict[str, Any]:
                return client.get("episodes", params={"run": "large"} | filters).raise_for_status().json()

            def cpu_seconds() -> float:
                return sum(server.cpu_times()[:2])

            client.get("runs")
            started, cpu = time.perf_counter(), cpu_seconds()
            while (found := ask({}))["indexed"] < 1:
                pass
            print(
                f"Indexed {found['total']:,} episodes ({megabytes(folder.path):.0f} MB) in "
                f"{time.perf_counter() - started:.1f} s ({cpu_seconds() - cpu:.1f} s of CPU), "
                f"into {megabytes(root / 'cache'):.0f} MB"
            )
            stop = Event()

            def train() -> None:
                for step in count(steps + 1):
                    write_step(folder, step, rows)
                    if stop.wait(0.5):
                        return

            (writer := Thread(target=train, daemon=True)).start()
            print(f"{'':24}{'matches':>10}{'median ms':>12}{'worst ms':>12}{'CPU ms':>10}")
            for name, filters in QUERIES.items():
                times, cpu = [], cpu_seconds()
                for _ in range(arguments.repeats):
                    started = time.perf_counter()
                    if not filters:
                        client.get("runs").raise_for_status()
                    found = ask(filters)
                    times.append(1000 * (time.perf_counter() - started))
                mean_cpu = 1000 * (cpu_seconds() - cpu) / arguments.repeats
                print(f"{name:24}{found['total']:>10,}{median(times):>12.0f}{max(times):>12.0f}{mean_cpu:>10.0f}")
            stop.set()
            writer.join()


if __name__ == "__main__":
    main()
