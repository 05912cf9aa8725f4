"""Playing and grading a declared set of questions."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..data.errors import UserError
from ..data.trajectory import Trajectory
from ..rollout.environment import Score, Session, Task
from ..rollout.rewards.answers import final_answer, normalize
from ..rollout.rewards.judge import Judge
from ..rollout.settings import PlaySettings
from ..rollout.tool import BoundTool, call_function
from ..rollout.tools.settings import ToolSettings, open_tools
from .benchmark import Benchmark, BenchmarkOptions
from .questions import Questions
from .rubrics import NOT_ATTEMPTED
from .summary import Outcome

_LABEL = re.compile(r"(?im)^\W*final answer[*\s]*:[*\s]*")
_LATEX = re.compile(r"\\(?:text|textbf|mathrm)\s*\{([^{}]*)\}|\\([ $%&_#])|\{(,)\}")


class QuestionBenchmark(Benchmark):
    def __init__(self, questions: Questions, options: BenchmarkOptions) -> None:
        if options.judge and not questions.rubric:
            raise UserError("This benchmark is scored by rule, so it takes no judge.")
        if not (source := options.data or questions.hub):
            raise UserError("This benchmark is not on the Hub. Name its file with --data.")
        super().__init__(list(questions.read(source)))
        self._questions, self._judge_settings = questions, options.judge
        self._listed = [ToolSettings(name=name) for name in questions.tools] or list(options.tools)
        if options.judge and questions.rubric:
            self.scorer = f"judged by {options.judge.model} ({questions.rubric.name} rubric)"
        else:
            self.scorer = questions.rule.name if questions.rule else "none"
            if questions.rubric:
                self.cautions.append("No judge ran. A judge accepts more wordings, so judged scores are higher.")

    def prepare(self, settings: PlaySettings, tasks: Sequence[Task]) -> tuple[PlaySettings, Sequence[Task]]:
        needs = {entry.build().needs_sandbox for entry in self._listed}
        self.needs_sandbox = "shell" if "shell" in needs else "python" if "python" in needs else None
        if not self._listed and not any(node.tools or node.sub_agents for _, node in settings.agent.reachable()):
            self.cautions.append("The model had no tools. List them in environment.tools or agent.tools.")
        attached = sum(task.data["attachment"] is not None for task in tasks)
        inlined = any(entry.name == "file_content" for entry in settings.agent.input_processors)
        if self.sandbox is None and (self.needs_sandbox or (attached and not inlined)):
            cause = "The tools run code" if self.needs_sandbox else f"{attached} tasks have attached files"
            raise UserError(f"{cause}, so choose a --sandbox: bubblewrap, landlock or monty.")
        return settings, [_with_attachment(task) for task in tasks]

    async def start(self) -> None:
        if self._judge_settings:
            self._judge = await self.resources.enter_async_context(Judge(self._judge_settings))
        elif self._questions.rule is None:
            raise UserError("Only a judge can grade this benchmark. Give --judge-url and --judge-model.")
        self._tools = await self.resources.enter_async_context(open_tools(self._listed))

    async def tools(self, session: Session) -> list[BoundTool]:
        return await self._tools(session)

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        task, rule, rubric = session.task, self._questions.rule, self._questions.rubric
        answer = _plain_answer(trajectory)
        if not answer or task.answer is None:
            return Score(0.0, False, {"correct": 0.0, NOT_ATTEMPTED: 1.0})
        if self._judge_settings and rubric:
            return await rubric.grade(self._judge, task, answer)
        assert rule is not None
        # A reference can hold the very marks that are stripped from answers.
        mark = 1.0 if final_answer(trajectory) == task.answer else await call_function(rule.mark, answer, task.answer)
        return Score(float(mark), mark >= 1, {"correct": float(mark)})

    def prediction(self, task: Task, trajectory: Trajectory) -> dict[str, Any]:
        return {"prediction": _plain_answer(trajectory)}

    def submission(self, predictions: Mapping[str, Sequence[str]]) -> list[dict[str, Any]]:
        names = self._questions.submission
        voted = ((task_id, _majority(answers)) for task_id, answers in predictions.items())
        return [dict(zip(names, line, strict=True)) for line in voted] if names else []

    def metrics(self, outcomes: Sequence[Outcome]) -> dict[str, float]:
        # The figures of a judged benchmark rest on the judge's verdicts.
        return self._questions.metrics(outcomes) if self._judge_settings or not self._questions.rubric else {}


def _plain_answer(trajectory: Trajectory) -> str:
    """Without a `Final answer:` label, or the LaTeX that models put inside a box."""
    answer = _LABEL.split(final_answer(trajectory) or "")[-1]
    for _ in range(2):  # escapes can stand inside \text{}
        answer = _LATEX.sub(lambda found: found[found.lastindex or 0], answer)
    return answer.strip()


def _with_attachment(task: Task) -> Task:
    attachment = task.data["attachment"]
    try:
        return replace(task, files={attachment.name: attachment.read()}) if attachment else task
    except UserError as error:
        raise UserError(f"Task {task.id}: {error}") from None


def _majority(answers: Sequence[str]) -> str:
    """The commonest answer that is not empty. A tie goes to the first."""
    votes = Counter(normalize(answer) for answer in answers if answer)
    return max(answers, key=lambda answer: votes[normalize(answer)])
