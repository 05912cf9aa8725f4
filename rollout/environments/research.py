"""Questions that take several hops through a library of made-up documents."""

import json
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from random import Random

from ...data.errors import UserError
from ...data.trajectory import Message
from ..environment import Script, Session, Split, Task
from ..rewards.correctness import Answer
from ..tool import ToolLike
from ..tools.documents import Library
from ..tools.research import Pages, ResearchTools
from .generated import Generated, calling

INSTRUCTION = " Search the library, and give the name alone in \\boxed{}."
SYLLABLES = [consonant + vowel for consonant in "bdfghklmnprstvz" for vowel in "aeiou"]
KINDS = ("ship", "yard", "town", "river", "lake")
# From each kind to the next: how a page states the link, and how a question asks for it.
LINKS = (
    ("It was built by the yard", "the yard that built {}"),
    ("It works in the town", "the town of {}"),
    ("It stands on the river", "the river at {}"),
    ("It flows into the lake", "the lake that is fed by {}"),
)
FILLERS = (
    "The oldest record of it dates from {}.",
    "A survey of {} describes it at length.",
    "It was first photographed in {}.",
    "Most papers about it were lost in the fire of {}.",
    "A painting of it was sold in {}.",
    "The spelling of its name was settled in {}.",
)


class _Shelf(ResearchTools):
    texts: dict[str, str]

    @asynccontextmanager
    async def open_pages(self) -> AsyncIterator[Pages]:
        yield Library(self.texts)


class Research(Generated):
    verifier, component = Answer(), "answer"

    def generate(self, random: Random) -> Task:
        hops = random.randint(2, 3)
        first = random.randint(0, len(LINKS) - hops)
        # With five syllables, two tasks are all but sure to share no name.
        names = ["".join(random.choices(SYLLABLES, k=5)).title() for _ in range(hops + 1)]
        subject, pages = f"the {KINDS[first]} {names[0]}", {}
        for place, (name, following) in enumerate(pairwise(names), first):
            statement, asking = LINKS[place]
            filler = " ".join(line.format(random.randint(1840, 1990)) for line in random.sample(FILLERS, 5))
            pages[f"{name}.md"] = f"# {name}\n\n{name} is a {KINDS[place]}. {filler} {statement} {following}."
            subject = asking.format(subject)
        data = {"pages": pages, "start": names[0], "first": first}
        return Task("", f"What is the name of {subject}?", names[-1], data)

    def adopt(self, task: Task) -> Task:
        if "pages" not in task.data:
            raise UserError("`research` makes its own tasks. For yours, drop the name and list the `documents` tools.")
        return replace(task, prompt=f"{task.prompt}{INSTRUCTION}")

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks[split]

    @cached_property
    def _tasks(self) -> dict[Split, Sequence[Task]]:
        return {"train": super().tasks("train"), "test": super().tasks("test")}

    async def start(self) -> None:
        tasks = [*self.tasks("train"), *self.tasks("test")]
        texts = {path: text for task in tasks for path, text in task.data["pages"].items()}
        self._tools = await self.resources.enter_async_context(_Shelf(texts=texts).open())

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return await self._tools(session)

    def script(self, task: Task, random: Random) -> Script:
        name = task.data["start"]
        for place in range(task.data["first"], task.data["first"] + len(task.data["pages"])):
            statement, asking = LINKS[place]
            found = json.loads((yield calling("google_search", q=name))[0].content)["organic"]
            link = next(result["link"] for result in found if result["title"] == name)
            read = yield calling("scrape_and_extract_info", url=link, info_to_extract=asking.format(name))
            name = re.findall(rf"{statement} (\w+)", read[0].content)[0]
        yield Message("assistant", f"It is \\boxed{{{name}}}.")
