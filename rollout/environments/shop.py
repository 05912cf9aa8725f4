"""Questions about a shop: look facts up, compute, answer. Small enough for a 135M model on a laptop."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from ...data.trajectory import Message, ToolCall, Trajectory
from ..environment import Environment, Score, Script, Session, Split, Task
from ..errors import ToolError
from ..rewards.answers import sole_answer
from ..tool import ToolLike
from ..tools.python import python_tools

ITEMS: dict[Split, str] = {
    "train": "apple bag ball basket bell belt blanket book boot bottle bowl bucket button cable candle cap card carrot "
    "chair clock coat cup desk doll drum egg fan flag fork glove hammer hat jacket jar key kite ladder lamp lemon "
    "map mirror mug nail onion pan pear pen pillow plate pot ring rope ruler shirt sock spoon table tent towel "
    # Names of several tokens, which have to be copied rather than recalled.
    "apricot bagel beaker chisel crayon doormat duvet easel funnel gasket goblet kayak ladle lentil mallet mitten "
    "napkin nutmeg papaya parsnip quince radish sandal sieve skillet spanner tassel teapot thimble tripod trowel "
    "turnip walnut whisk wrench zipper abacus anvil bugle cumin fennel kiwi lychee mango okra poncho sorbet tofu",
    "test": "anchor banana barrel bolt camera carpet curtain folder guitar helmet hook kettle magnet melon needle "
    "orange pencil pump radio ribbon saddle shovel stamp stool sweater tray trumpet umbrella wallet whistle",
}


@dataclass(frozen=True)
class Kind:
    """A family of questions, with its phrasings."""

    lookups: tuple[str, ...]
    formula: str
    """Of the lookups' results and `n`, a number that the question or the order gives."""
    train: tuple[str, ...]
    test: tuple[str, ...]


KINDS = {
    "aisle": Kind(
        ("aisle",),
        "{aisle}",
        (
            "Where is {item}?",
            "Tell me the aisle of {item}.",
            "Which aisle has {item}?",
            "Where do we keep {item}?",
            "I cannot find {item}.",
            "What aisle is {item} in?",
        ),
        ("Where can I find {item}?", "In which aisle is {item}?"),
    ),
    "cost": Kind(
        ("price",),
        "{n} * {price}",
        (
            "What do {n} of {item} cost?",
            "I want {n} of {item}. What do I owe?",
            "Tell me the price for {n} of {item}.",
            "How much is it to buy {n} of {item}?",
            "Total up {n} of {item} for me.",
            "I will take {n} of {item}. What is the bill?",
        ),
        ("What is the total for {n} of {item}?", "I am buying {n} of {item}. How much is that?"),
    ),
    "left": Kind(
        ("stock",),
        "{stock} - {n}",
        (
            "How many {item} are left if we sell {n}?",
            "We ship {n} of {item}. How many remain?",
            "Take {n} of {item} out of stock. What is left?",
            "After {n} of {item} are sold, how many remain?",
            "If we lose {n} of {item}, how many are in stock?",
            "A customer took {n} of {item}. Count what is left.",
        ),
        ("If {n} of {item} are sold, how many are left?", "We sell {n} of {item} today. How many remain in stock?"),
    ),
    "worth": Kind(
        ("price", "stock"),
        "{price} * {stock}",
        (
            "What is our whole stock of {item} worth?",
            "Tell me the value of all our {item}.",
            "Total value of {item} in stock?",
            "How much is all the {item} we have worth?",
            "Give me the value of the stock of {item}.",
            "What is the full value of our {item} stock?",
        ),
        ("What is all our {item} worth?", "What is the value of the whole stock of {item}?"),
    ),
    "order": Kind(
        ("price",),
        "{n} * {price}",
        (
            "What does order {id} cost?",
            "Tell me the total for order {id}.",
            "Bill order {id}.",
            "How much is order {id}?",
            "I am paying for order {id}. How much?",
            "What is the price of order {id}?",
        ),
        ("What do I owe on order {id}?", "What is the total of order {id}?"),
    ),
}


class Shop(Environment):
    """Each task has prices and stock of its own. Held-out tasks have other items, phrasings and values.

    `mental_shares` gives, by kind of question, the share of scripted solutions that do the sum without Python, as a
    large teacher would. They are right, but a small model that copies the habit is not, and only a reward tells it so.
    """

    needs_sandbox = "python"

    def __init__(
        self,
        train_size: int = 4096,
        test_size: int = 128,
        renamed_share: float = 0.2,
        mental_shares: dict[str, float] | None = None,
    ) -> None:
        self._sizes = {"train": train_size, "test": test_size}
        self._renamed_share, self._mental_shares = renamed_share, mental_shares or {}

    def tasks(self, split: Split) -> Sequence[Task]:
        return [self._task(split, number) for number in range(self._sizes[split])]

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        shop = session.task.data

        def look_up(table: str, item: str) -> dict[str, int]:
            if item in shop["renamed"]:
                raise ToolError(f'Now listed as "{shop["renamed"][item]}"')
            if item not in shop[table]:
                raise ToolError(f"No such item: {item}")
            return {table: shop[table][item]}

        async def price(item: str) -> dict[str, int]:
            """The price of one item."""
            return look_up("price", item)

        async def stock(item: str) -> dict[str, int]:
            """How many are in stock."""
            return look_up("stock", item)

        async def aisle(item: str) -> dict[str, int]:
            """Where an item is."""
            return look_up("aisle", item)

        async def order(id: int) -> dict[str, Any]:
            """What was ordered."""
            if id != shop["id"]:
                raise ToolError(f"No such order: {id}")
            return {"item": shop["item"], "count": shop["n"]}

        return [price, stock, aisle, order, *python_tools(session)]

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        return Score.of("correct", sole_answer(trajectory) == session.task.answer)

    def script(self, task: Task, random: Random) -> Script:
        shop = task.data
        kind, item, count = KINDS[shop["kind"]], shop["item"], shop["n"]
        plan = kind.formula.format(n=count, **{tool: tool for tool in kind.lookups})
        if shop["kind"] == "order":
            (result,) = yield _turn("order", [("order", {"id": shop["id"]})])
            plan, (item, count) = None, json.loads(result.content).values()
        results = yield _turn(plan, [(tool, {"item": item}) for tool in kind.lookups])
        if results[0].is_error:
            item = results[0].content.split('"')[1]
            results = yield _turn(None, [(tool, {"item": item}) for tool in kind.lookups])
        facts = {name: fact for result in results for name, fact in json.loads(result.content).items()}
        answer = kind.formula.format(n=count, **facts)
        if random.random() < self._mental_shares.get(shop["kind"], 0):
            answer = task.answer
        elif not answer.isdigit():
            (result,) = yield _turn(None, [("python", {"code": answer})])
            answer = result.content.strip()
        yield Message("assistant", f"\\boxed{{{answer}}}")

    def _task(self, split: Split, number: int) -> Task:
        task_id = f"shop-{split}-{number}"
        random = Random(task_id)
        name, kind = list(KINDS.items())[number % len(KINDS)]
        item, new_name = random.sample(ITEMS[split].split(), 2)
        renamed = {item: new_name} if random.random() < self._renamed_share else {}
        facts = {table: random.randint(11, 99) for table in ("price", "stock", "aisle")}
        asked = {"n": random.randint(2, 9), "id": random.randint(100, 999)}
        # The formulas are the constants above, filled with integers.
        answer = eval(kind.formula.format(**facts, **asked))
        question = random.choice(getattr(kind, split)).format(item=f'"{item}"', **asked)
        tables = {table: {renamed.get(item, item): fact} for table, fact in facts.items()}
        return Task(task_id, question, str(answer), tables | asked | {"kind": name, "item": item, "renamed": renamed})


def _turn(reasoning: str | None, calls: list[tuple[str, dict[str, Any]]]) -> Message:
    tool_calls = tuple(ToolCall(name, arguments, str(place)) for place, (name, arguments) in enumerate(calls))
    return Message("assistant", reasoning=reasoning, tool_calls=tool_calls)
