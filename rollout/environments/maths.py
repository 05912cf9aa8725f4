"""Word problems in GSM8K's format, solved with Python."""

import re
from collections.abc import Sequence
from dataclasses import replace
from random import Random

from ...data.trajectory import Message
from ..environment import Script, Session, Task
from ..rewards.correctness import MathAnswer, accepted_answers
from ..tool import ToolLike
from ..tools.python import python_tools
from .generated import Generated, calling, solution_of

INSTRUCTION = "\n\nGive the final answer in \\boxed{}."
_STEP = re.compile(r"<<([^<>=]+)=[^<>]*>>")
PLACES = ("depot", "workshop", "market stall", "school", "harbour store", "museum shop")
THINGS = ("bolts", "candles", "tiles", "notebooks", "apples", "batteries", "stamps", "bricks")


class Maths(Generated):
    needs_sandbox = "python"
    verifier, component = MathAnswer(), "math"

    def generate(self, random: Random) -> Task:
        place, things = random.choice(PLACES), random.choice(THINGS)
        count = random.randint(200, 9000)
        story, steps = [f"A {place} has {count} {things}."], []
        for change in random.sample(("delivery", "loss", "growth"), random.randint(1, 3)):
            if change == "delivery":
                boxes, each = random.randint(3, 90), random.randint(6, 240)
                story.append(f"Then {boxes} boxes arrive, with {each} {things} in each.")
                working, count = f"{count}+{boxes}*{each}", count + boxes * each
            elif change == "loss":
                days = random.randint(2, 14)
                daily = random.randint(2, count // days - 1)
                story.append(f"Then it uses {daily} {things} a day for {days} days.")
                working, count = f"{count}-{daily}*{days}", count - daily * days
            else:
                factor = random.randint(2, 9)
                story.append(f"Then it buys more, until it has {factor} times as many as just before.")
                working, count = f"{count}*{factor}", count * factor
            steps.append(f"<<{working}={count}>>")
        question = " ".join([*story, f"How many {things} does it have in the end?"])
        return Task("", question, "\n".join([*steps, f"#### {count}"]))

    def adopt(self, task: Task) -> Task:
        if isinstance(task.answer, str) and "####" in task.answer:
            working, _, answer = task.answer.rpartition("####")
            task = replace(task, answer=answer.strip(), data=task.data | {"solution": working})
        prompt = task.prompt + INSTRUCTION if isinstance(task.prompt, str) else task.prompt
        return super().adopt(replace(task, prompt=prompt))

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return python_tools(session)

    def script(self, task: Task, random: Random) -> Script:
        for working in _STEP.findall(solution_of(task)):
            yield calling("python", code=f"print({working})")
        yield Message("assistant", f"The answer is \\boxed{{{accepted_answers(task)[0]}}}.")
