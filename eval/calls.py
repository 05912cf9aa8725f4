"""Benchmarks of one turn, whose calls are compared with the expected ones and never run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from ..data.errors import UserError
from ..data.findings import is_malformed_call
from ..data.reading import read_records
from ..data.trajectory import Tool, Trajectory
from ..rollout.environment import Score, Session, Task
from ..rollout.loop import AgentSettings
from ..rollout.rewards.calls import ExpectedCalls
from ..rollout.rewards.reward import played_messages
from ..rollout.settings import PlaySettings
from ..rollout.tool import BoundTool
from .benchmark import Benchmark, BenchmarkOptions
from .failures import RIGHT_TOOLS


class CallBenchmark(Benchmark):
    """A task's `answer` lists the calls, each with a `name`, and its `data["tools"]` is what the model is offered."""

    async def accepts(self, session: Session, first_turn: Trajectory) -> bool:
        raise NotImplementedError

    def prepare(self, settings: PlaySettings, tasks: Sequence[Task]) -> tuple[PlaySettings, Sequence[Task]]:
        # Rollback, retries and the agent's own tools would change what is measured.
        kept = {key: getattr(settings.agent, key) for key in ("system_prompt", "prompts", "variables", "context")}
        return settings.model_copy(update={"agent": AgentSettings.model_validate(kept | {"max_turns": 1})}), tasks

    def schemas(self, task: Task) -> list[Tool]:
        return task.data["tools"]

    async def tools(self, session: Session) -> list[BoundTool]:
        async def leave_unrun(arguments: dict[str, Any]) -> str:
            return "The call was recorded and not run."

        return [BoundTool(schema, leave_unrun) for schema in self.schemas(session.task)]

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        played = played_messages(session.task, trajectory)
        if not played:
            return Score(0.0, False)
        end = len(trajectory.messages) - len(played) + 1 + is_malformed_call(played, 0)
        passed = await self.accepts(session, replace(trajectory, messages=trajectory.messages[:end]))
        made, expected = (call.name for call in played[0].tool_calls), (call["name"] for call in session.task.answer)
        return Score(float(passed), passed, {RIGHT_TOOLS: float(Counter(made) == Counter(expected))})

    def prediction(self, task: Task, trajectory: Trajectory) -> dict[str, Any]:
        for turn in played_messages(task, trajectory)[:1]:
            if turn.tool_calls:
                return {"tool_calls": [{"name": call.name, "arguments": call.arguments} for call in turn.tool_calls]}
            return {"prediction": turn.content}
        return {"prediction": ""}


class NextCall(CallBenchmark):
    """Each turn that calls a tool is a task: given all that came before it, make the same calls.

    Play it with the settings from `prepare`, which end an episode after its first turn.
    """

    scorer = "exact calls"

    def __init__(self, trajectories: Iterable[Trajectory]) -> None:
        tasks = [task for row, trajectory in enumerate(trajectories) for task in _turns(row, trajectory)]
        if not tasks:
            raise UserError("No assistant turn in these trajectories calls a tool, so there is nothing to predict.")
        super().__init__(tasks)

    @classmethod
    def load(cls, options: BenchmarkOptions) -> Self:
        if options.data is None:
            raise UserError("next-call needs --data: a file of held-out trajectories.")
        return cls(record.sides[0] for record in read_records(options.data, options.schemas))

    async def accepts(self, session: Session, first_turn: Trajectory) -> bool:
        return bool(await ExpectedCalls().grade(session, first_turn))


def _turns(row: int, trajectory: Trajectory) -> Iterator[Task]:
    history = [replace(message, train=message.role != "assistant") for message in trajectory.messages]
    tools = list({tool.name: tool for tool in trajectory.tools}.values())
    for turn, message in enumerate(trajectory.messages):
        if turn and message.tool_calls and message.train:
            if not tools:
                raise UserError(f"Row {row + 1} calls a tool and has no schemas. Give them with --tools FILE.")
            calls = [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls]
            data = {"tools": tools, "expected_calls": calls, "variables": trajectory.variables}
            yield Task(f"{row}:{turn}", history[:turn], calls, data)
