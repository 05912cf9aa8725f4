"""The batches, made from the public corpus: the first rows of each file, trimmed to whole turns."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np

from tooltune.data.chat_format import ChatFormat
from tooltune.data.conversion import write_rows
from tooltune.data.openai_format import pair_to_row, to_row
from tooltune.data.pairs import compared_sides, make_pairs
from tooltune.data.reading import read_records, read_trajectories
from tooltune.data.segment import Segment
from tooltune.data.trajectory import Message, PreferencePair, ToolCall, Trajectory
from tooltune.rollout.environment import Environment, Score, Session, Split, Task
from tooltune.rollout.tool import ToolLike, bind

from .job import GROUPS, TOOL_TURNS, TURN_TOKENS

TAU = "tau_bench/gpt-4o-airline.json"
FILES = {"drone": "openai/drone_training.jsonl", "glaive": "llamafactory/glaive_toolcall_en_demo.json", "tau": TAU}
NAMES = ("drone", "tau", "mirorl", "glaive", "dpo", "grpo")
PROMPT_TOKENS = 1000


@dataclass(frozen=True)
class Workload:
    stage: str
    rows: list[dict[str, Any]]
    recipe: dict[str, Any]
    segments: list[Segment]
    """To count the work by. For GRPO, made-up episodes of the right lengths."""

    @property
    def tokens(self) -> int:
        return sum(map(len, self.segments))

    def sample(self, tokens: int) -> "Workload":
        """Rows of typical lengths that come to about `tokens`. GRPO plays as one batch, so it stays whole."""
        count = max(1, round(len(self.rows) * tokens / self.tokens))
        if self.stage == "grpo" or count >= len(self.rows):
            return self
        sides = len(self.segments) // len(self.rows)
        by_row = [self.segments[start : start + sides] for start in range(0, len(self.segments), sides)]
        by_length = sorted(range(len(by_row)), key=lambda row: sum(map(len, by_row[row])))
        chosen = [by_length[int((place + 0.5) * len(by_row) / count)] for place in range(count)]
        whole = Path(self.recipe["dataset"])
        lines, file = whole.read_text().splitlines(keepends=True), whole.with_stem(f"{whole.stem}-sample")
        file.write_text("".join(lines[row] for row in chosen))
        recipe = self.recipe | {"dataset": str(file), "batch_size": count}
        segments = [segment for row in chosen for segment in by_row[row]]
        return Workload(self.stage, [self.rows[row] for row in chosen], recipe, segments)


def make_workload(name: str, corpus: Path, chat: ChatFormat, size: int, max_length: int, folder: Path) -> Workload:
    if name == "grpo":
        return _grpo(corpus, chat, size)
    file = folder / f"{name}.jsonl"
    if name == "dpo":
        write_rows(file, map(pair_to_row, islice(cycle(_pairs(corpus, chat, max_length)), size)))
        pairs = [PreferencePair(*record.sides) for record in read_records(file)]
        sides = [[_segment(chat, side) for side in compared_sides(pair)] for pair in pairs]
        rows = [_labelled(chosen, "chosen_") | _labelled(rejected, "rejected_") for chosen, rejected in sides]
        segments = [segment for pair in sides for segment in pair]
    else:
        whole = read_trajectories(str(corpus / FILES[name])) if name in FILES else MADE[name](corpus)
        trimmed = filter(None, (_trimmed(each, chat, max_length) for each in whole))
        write_rows(file, map(to_row, islice(trimmed, size)))
        # Reading turns MiroRL's markup into calls. The peers must get the tokens that tooltune then trains on.
        segments = [_segment(chat, each) for each in read_trajectories(str(file))]
        rows = [_labelled(segment) for segment in segments]
    recipe = {"dataset": str(file), "batch_size": len(rows), "dialect": chat.dialect.name}
    return Workload("dpo" if name == "dpo" else "sft", rows, recipe, segments)


def _segment(chat: ChatFormat, trajectory: Trajectory) -> Segment:
    (segment,) = chat.segments(trajectory)
    return segment


def _labelled(segment: Segment, prefix: str = "") -> dict[str, list[int]]:
    labels = np.where(segment.weights > 0, segment.ids, -100)
    return {f"{prefix}input_ids": segment.ids.tolist(), f"{prefix}labels": labels.tolist()}


def _trimmed(trajectory: Trajectory, chat: ChatFormat, max_length: int) -> Trajectory | None:
    for end in range(len(trajectory.messages), 0, -1):
        shorter = replace(trajectory, messages=trajectory.messages[:end])
        if shorter.messages[-1].role == "assistant" and len(_segment(chat, shorter)) <= max_length:
            return shorter
    return None


def _pairs(corpus: Path, chat: ChatFormat, max_length: int) -> Iterator[PreferencePair]:
    for pair in make_pairs(read_trajectories(str(corpus / TAU))):
        chosen, rejected = (_trimmed(side, chat, max_length) for side in (pair.chosen, pair.rejected))
        if chosen and rejected and all(map(chat.segments, compared_sides(PreferencePair(chosen, rejected)))):
            yield PreferencePair(chosen, rejected)


def _tau_with_tools(corpus: Path) -> Iterator[Trajectory]:
    return read_trajectories(str(corpus / TAU), str(corpus / "tau_bench/airline_tools.json"))


def _mirorl(corpus: Path) -> Iterator[Trajectory]:
    """Its rows are flat text, in which a role stands on a line of its own."""
    with (corpus / "miro/mirorl_testData.jsonl").open() as lines:
        for row in map(json.loads, lines):
            _, *parts = re.split(r"(?:^|\n)(system|user|assistant)\n", row["prompt_str"] + row["response_str"])
            yield Trajectory([Message(role, text) for role, text in zip(parts[::2], parts[1::2], strict=True)])


def _long(corpus: Path) -> Iterator[Trajectory]:
    rows = list(read_trajectories(str(corpus / TAU)))
    for start in range(0, len(rows), 10):
        joined = [message for row in rows[start : start + 10] for message in row.messages[1:]]
        yield Trajectory([rows[start].messages[0], *joined])


MADE = {"tau-tools": _tau_with_tools, "mirorl": _mirorl, "long": _long}


def look_up() -> str:
    """Look the booking up."""
    return '{"reservation": "ZFA04Y", "origin": "JFK", "destination": "SEA", "cabin": "economy", "bags": 2}'


class FixedTurns(Environment):
    def __init__(self, policy: str) -> None:
        self._policy = policy

    def tasks(self, split: Split) -> Sequence[Task]:
        requests = ["I want to change my flight to Seattle.", "Please cancel my booking and refund me."]
        openings = [[Message("system", self._policy), Message("user", request)] for request in requests[:GROUPS]]
        return [Task(str(number), opening) for number, opening in enumerate(openings)] if split == "train" else []

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return [look_up]

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        return Score(sum("".join(message.content for message in trajectory.messages).encode()) % 1000 / 1000, True)


def _grpo(corpus: Path, chat: ChatFormat, size: int) -> Workload:
    """The prompt is tau-bench's airline policy, cut so that the whole comes to about PROMPT_TOKENS."""
    tools = [bind(look_up).schema]
    overhead = len(chat.prompt(Trajectory(FixedTurns("").tasks("train")[0].opening, tools)))
    policy_ids = chat.tokenizer.encode(next(read_trajectories(str(corpus / TAU))).messages[0].content)
    policy = chat.tokenizer.decode(policy_ids[: PROMPT_TOKENS - overhead])
    turn = [
        Message("assistant", tool_calls=(ToolCall("look_up", {}, "0"),)),
        Message("tool", look_up(), tool_call_id="0"),
    ]
    rows, segments, random = [], [], np.random.default_rng(0)
    for task in FixedTurns(policy).tasks("train"):
        prompt, result = (
            chat.prompt(Trajectory(task.opening, tools)),
            chat.continuation(Trajectory(task.opening + turn, tools), 2),
        )
        assert result is not None
        for _ in range(size // GROUPS):
            rows.append({"prompt_ids": prompt, "result_ids": result})
            sampled = ([1] * TURN_TOKENS + [0] * len(result)) * TOOL_TURNS + [1] * TURN_TOKENS
            ids = np.array([*prompt, *random.integers(1000, size=len(sampled))], np.int32)
            segments.append(Segment(ids, np.array([0] * len(prompt) + sampled, np.float32)))
    recipe = {
        "environment": {"name": f"{__name__}:FixedTurns", "options": {"policy": policy}},
        "agent": {"max_turns": TOOL_TURNS + 1},
        "batch_size": GROUPS,
        "num_generations": size // GROUPS,
        "max_length": 2 * PROMPT_TOKENS,
        "dialect": chat.dialect.name,
    }
    return Workload("grpo", rows, recipe, segments)
