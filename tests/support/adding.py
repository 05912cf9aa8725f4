"""A small environment, and a teacher that solves it over the chat API."""

import re

from support.serving import calling
from tooltune.rollout.environment import Environment, Score, Task


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Adding(Environment):
    def __init__(self, count: int = 6):
        self.count = count

    def tasks(self, split):
        return [Task(f"{split}-{number}", f"Add {number} and 3.", number + 3) for number in range(self.count)]

    async def tools(self, session):
        return [add]

    async def score(self, session, trajectory):
        return Score.of("answer", trajectory.messages[-1].content == f"It is {session.task.answer}.")


def asked_number(body):
    question = next(message for message in body["messages"] if message["role"] == "user")
    return int(re.search(r"\d+", question["content"])[0])


def teach(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return {"content": f"It is {last['content']}."}
    return calling("add", {"a": asked_number(body), "b": 3}) | {"reasoning_content": "I will add."}


class Terse(Adding):
    """Rewards that differ between any two samples, so that every step has a gradient."""

    async def score(self, session, trajectory):
        return Score(-len(repr(trajectory.messages)) / 10, success=False)
