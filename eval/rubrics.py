"""Scorers that ask a judge. The wording is tooltune's own, so scores can differ from those of other harnesses."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ..rollout.environment import Score, Task
from ..rollout.errors import Outage
from ..rollout.rewards.answers import normalize
from ..rollout.rewards.judge import CORRECTNESS, Judge

NOT_ATTEMPTED = "not_attempted"

_HLE = (
    "Find the final answer that `answer` commits to, and decide whether it is the same as `reference`. A number may "
    "differ by a small error of rounding. Do not work on `question` yourself or argue with the reference. If there is "
    "no final answer, or it is ambiguous, it is incorrect."
)
_CHINESE = (
    "请对照 `reference`，判断 `answer` 有没有答对 `question`。只看意思，不看措辞、语言和格式，也不要自己重新解题。"
    "问题要求的各个部分缺一不可；列出几个候选、拒绝作答或者与参考答案矛盾，都算答错。"
)
_XBENCH = f"{_CHINESE}先写出 `answer` 给出的最终答案，再用一句话说明理由。数值允许有细微的舍入误差。"
_SIMPLEQA = (
    "Grade `answer` to `question` against `reference`. It is CORRECT if it holds the facts of the reference that the "
    "question asks for and contradicts none of them, whatever its wording or hedging; a number must agree to the "
    "reference's last significant figure. It is INCORRECT if any of it contradicts the reference. It is NOT_ATTEMPTED "
    "if it neither gives those facts nor contradicts them. End your reply with a line that holds one of those three "
    "words alone."
)
_SIMPLEQA_VERDICT = re.compile(r"\W*(?:verdict\W+)?(correct|incorrect|not[ _]attempted)\W*", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\{(prompt|response_reference|ground_truth|response)\}")


@dataclass(frozen=True)
class Rubric:
    name: str
    grade: Callable[[Judge, Task, str], Awaitable[Score]]
    """Raises Outage where the judge gives no verdict."""


def yes_or_no(name: str, instructions: str, *, strict_first: bool = False) -> Rubric:
    """With `strict_first`, an answer that is the reference itself is right without a request."""

    async def grade(judge: Judge, task: Task, answer: str) -> Score:
        matches = strict_first and _is_the_reference(answer, task)
        return Score.of("correct", matches or await judge.passes(instructions, _fields(task, answer)))

    return Rubric(name, grade)


async def _three_way(judge: Judge, task: Task, answer: str) -> Score:
    if _is_the_reference(answer, task):
        return Score.of("correct", True)
    reply = await judge.ask(_SIMPLEQA, _fields(task, answer))
    if not (verdict := _SIMPLEQA_VERDICT.fullmatch(reply.rpartition("\n")[2])):
        raise _no_verdict(reply)
    if verdict[1].lower().startswith("not"):
        return Score(0.0, False, {"correct": 0.0, NOT_ATTEMPTED: 1.0})
    return Score.of("correct", verdict[1].lower() == "correct")


async def _by_the_rows_own_prompt(judge: Judge, task: Task, answer: str) -> Score:
    row = task.data["row"]
    # The template points at the quoted fields, so that the answer never becomes part of the instructions.
    template = _PLACEHOLDER.sub(r"(the quoted field `\1`)", row["judge_prompt_template"])
    fields = {
        "prompt": task.data["question"],
        "response_reference": row.get("response_reference") or task.answer,
        "ground_truth": row.get("ground_truth_finance", row.get("ground_truth")) or "",
        "response": answer,
    }
    reply = await judge.ask(f"{row['judge_system_prompt']}\n\n{template}", fields)
    for key in ("answer_score", "score"):
        if marks := re.findall(rf'(?<!\\)"{key}"\s*:[\s\["]*(\d+(?:\.\d+)?)', reply):
            if float(marks[-1]) in (0, 1):
                return Score.of("correct", float(marks[-1]) == 1)
            break
    raise _no_verdict(reply)


def _is_the_reference(answer: str, task: Task) -> bool:
    # GAIA's rule drops punctuation, so it would take "15 million" for "1.5 million".
    return normalize(answer) == normalize(task.answer)


def _fields(task: Task, answer: str) -> dict[str, str]:
    return {"question": task.data["question"], "reference": task.answer, "answer": answer}


def _no_verdict(reply: str) -> Outage:
    return Outage(f"The judge gave no verdict: {reply[-200:]!r}")


EQUIVALENCE = yes_or_no("equivalence", CORRECTNESS, strict_first=True)
BROWSECOMP = yes_or_no("BrowseComp", CORRECTNESS)
BROWSECOMP_ZH = yes_or_no("BrowseComp-ZH", _CHINESE)
HLE = yes_or_no("HLE", _HLE)
XBENCH = yes_or_no("xBench", _XBENCH)
SIMPLEQA = Rubric("SimpleQA", _three_way)
ROWS_OWN = Rubric("each row's own", _by_the_rows_own_prompt)
