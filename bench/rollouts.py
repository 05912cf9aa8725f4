"""What the episode loop and a sandbox cost, with a script in the model's place.

    python bench/rollouts.py [--sandbox NAME ...] [--concurrency 256] [--calls 10000]

Exits with an error if an episode fails, or if a process, descriptor or temporary file is left behind.
"""

import argparse
import asyncio
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any, get_args

import psutil

from tooltune.data.errors import UserError
from tooltune.data.trajectory import Message, ToolCall, Trajectory
from tooltune.rollout.environment import Environment, Score, Script, Session, Task
from tooltune.rollout.loop import Player
from tooltune.rollout.players import play_all
from tooltune.rollout.policy import ScriptedPolicy
from tooltune.rollout.sandboxes import SandboxSettings, open_sandboxes
from tooltune.rollout.sandboxes.settings import MEGABYTE, SandboxName
from tooltune.rollout.tool import ToolLike
from tooltune.rollout.tools.python import python_tools

CALLS_PER_EPISODE = 10


class RunningTotal(Environment):
    """The answer is right only if the episode's own variable lasted through all its calls."""

    def __init__(self, sandbox: SandboxSettings, concurrency: int) -> None:
        self.sandbox = sandbox
        self.live = self.most_live = 0
        self.sandboxes_mb = 0
        self._concurrency, self._all_live = concurrency, asyncio.Event()

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        # The first episodes wait for each other, so that all their sandboxes are alive at once.
        await session.sandbox.run_python("total = 0")
        self.live += 1
        self.most_live = max(self.most_live, self.live)
        if self.live == self._concurrency and not self._all_live.is_set():
            self.sandboxes_mb = sandbox_memory_mb()
            self._all_live.set()
        await self._all_live.wait()
        return python_tools(session)

    def script(self, task: Task, random: Random) -> Script:
        results: list[Message] = []
        for _ in range(CALLS_PER_EPISODE):
            call = ToolCall(name="python", arguments={"code": f"total += {task.id}\ntotal"})
            results = yield Message("assistant", "", tool_calls=[call])
        yield Message("assistant", results[0].content)

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        self.live -= 1
        right = trajectory.messages[-1].content == str(CALLS_PER_EPISODE * int(session.task.id))
        return Score(float(right), right)


def sandbox_memory_mb() -> int | None:
    try:
        return sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True)) // MEGABYTE
    except (psutil.AccessDenied, AttributeError):  # Only root may look into a keeper, and only Linux has this figure.
        return None


async def latency(settings: SandboxSettings) -> dict[str, float]:
    """Medians. A fresh sandbox is timed from being asked for to its first result, with nothing started ahead."""
    fresh, warm = [], []
    async with open_sandboxes(settings) as pool:
        for _ in range(40):
            started = time.perf_counter()
            async with pool.open() as sandbox:
                await sandbox.run_python("x = 1")
                fresh.append(time.perf_counter() - started)
                for _ in range(25):
                    started = time.perf_counter()
                    await sandbox.run_python("x + 1")
                    warm.append(time.perf_counter() - started)
    return {
        "fresh_sandbox_ms": round(1000 * statistics.median(fresh), 1),
        "warm_call_ms": round(1000 * statistics.median(warm), 2),
    }


async def load(settings: SandboxSettings, concurrency: int, calls: int) -> dict[str, Any]:
    episodes = max(concurrency, -(-calls // CALLS_PER_EPISODE))
    attempts = ((Task(str(number), "Add it up."), 0) for number in range(episodes))
    environment = RunningTotal(settings, concurrency)
    this, resident, correct, made = psutil.Process(), [], 0, 0
    started = time.perf_counter()
    async with environment:
        player = Player(environment, ScriptedPolicy(environment))
        async for episode in play_all(player, attempts, seed=0, concurrency=concurrency):
            if episode.outage:
                sys.exit(episode.outage)
            correct += bool(episode.score and episode.score.success)
            made += sum(message.role == "tool" for message in episode.trajectory.messages)
            resident.append(this.memory_info().rss / MEGABYTE)
    return {
        "episodes": episodes,
        "failed_episodes": episodes - correct,
        "most_at_once": environment.most_live,
        "tool_calls": made,
        "calls_per_second": round(made / (time.perf_counter() - started)),
        "own_mb_by_quarter": [round(resident[(episodes - 1) * quarter // 4], 1) for quarter in range(1, 5)],
        "sandboxes_mb": environment.sandboxes_mb,
    }


async def measure(name: SandboxName, concurrency: int, calls: int) -> dict[str, Any]:
    settings, this = SandboxSettings(name=name), psutil.Process()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        result = {"sandbox": name} | await latency(settings)
        descriptors = this.num_fds()
        result |= await load(settings, concurrency, calls)
        result["leaked_processes"] = len(this.children(recursive=True))
        result["leaked_descriptors"] = this.num_fds() - descriptors
        result["leaked_files"] = len(list(Path(tempfile.gettempdir()).iterdir()))
    tempfile.tempdir = None
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sandbox", nargs="+", choices=get_args(SandboxName), default=get_args(SandboxName))
    parser.add_argument("--concurrency", type=int, default=256)
    parser.add_argument("--calls", type=int, default=10_000)
    arguments = parser.parse_args()
    for name in arguments.sandbox:
        try:
            result = asyncio.run(measure(name, arguments.concurrency, arguments.calls))
        except UserError as error:
            sys.exit(str(error))
        print(json.dumps(result), flush=True)
        if any(count > 0 for key, count in result.items() if key.startswith(("failed", "leaked"))):
            sys.exit(f"{name}: an episode failed or something leaked")


if __name__ == "__main__":
    main()
