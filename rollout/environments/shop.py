"""Questions about a shop: look facts up, compute, answer. Small enough for a 135M model on a laptop."""

import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from ...data.trajectory import Message, ToolCall, Trajectory
from ..environment import Environment, Score, Script, Session, Split, Task
from ..errors import ToolError
from ..rewards.answers import sole_answer
from ..tool import ToolLike
from ..tools.python import python_tools

ITEMS: dict[Split, list[str]] = {
    "train": ["apple", "bag", "ball", "basket", "bell", "belt", "blanket", "book", "boot", "bottle", "bowl", "bucket", "button", "cable", "candle", "cap", "card", "carrot", "chair", "clock", "coat", "cup", "desk", "doll", "drum", "egg", "fan", "flag", "fork", "glove", "hammer", "hat", "jacket", "jar", "key", "kite", "ladder", "lamp", "lemon", "map", "mirror", "mug", "nail", "onion", "pan", "pear", "pen", "pillow", "plate", "pot", "ring", "rope", "ruler", "shirt", "sock", "spoon", "table", "tent", "towel"],
    "test": ["anchor", "banana", "barrel", "bolt", "camera", "carpet", "curtain", "folder", "guitar", "helmet", "hook", "kettle", "magnet", "melon", "needle", "orange", "pencil", "pump", "radio", "ribbon", "saddle", "shovel", "stamp", "stool", "sweater", "tray", "trumpet", "umbrella", "wallet", "whistle"],
}


@dataclass(frozen=True)
class Kind:
    """A family of questions. `a` and `b` are items, and `n`, `m` and `paid` are numbers in the question."""

    lookups: tuple[tuple[str, str], ...]
    """The (tool, item) calls that it needs. Their results are {0}, {1} in the formula."""
    formula: str | None
    train: tuple[str, ...]
    test: tuple[str, ...]
    by_order: bool = False
    """The item and its number are not in the question, but in an order."""


KINDS = {
    "price": Kind(
        (("price", "a"),),
        None,
        ("What does one {a} cost?", "Tell me the price of one {a}.", "How much is a single {a}?", "Price of the {a}?"),
        ("What is the price of a single {a}?", "How much would one {a} cost me?"),
    ),
    "stock": Kind(
        (("stock", "a"),),
        None,
        ("How many {a}s are in stock?", "Count the {a}s we have.", "Do we have {a}s? How many?", "Stock of {a}s?"),
        ("How many {a}s do we have on the shelf?", "Tell me the number of {a}s in stock."),
    ),
    "cost": Kind(
        (("price", "a"),),
        "{n} * {0}",
        ("What do {n} {a}s cost?", "I want {n} {a}s. What do I owe?", "Total for {n} {a}s?", "How much are {n} {a}s?"),
        ("What is the total price of {n} {a}s?", "I am buying {n} {a}s. How much is that?"),
    ),
    "left": Kind(
        (("stock", "a"),),
        "{0} - {n}",
        (
            "How many {a}s are left if we sell {n}?",
            "We ship {n} {a}s. How many remain?",
            "Take {n} {a}s out of stock. What is left?",
            "After {n} {a}s are sold, how many do we have?",
        ),
        ("If {n} {a}s are sold, how many remain in stock?", "We sell {n} {a}s today. How many are left?"),
    ),
    "worth": Kind(
        (("price", "a"), ("stock", "a")),
        "{0} * {1}",
        (
            "What is our whole stock of {a}s worth?",
            "I will take all the {a}s you have. What do I owe?",
            "Total value of the {a}s in stock?",
            "How much do all our {a}s cost together?",
        ),
        ("How much are all the {a}s in stock worth?", "What is the value of every {a} we have?"),
    ),
    "basket": Kind(
        (("price", "a"), ("price", "b")),
        "{n} * {0} + {m} * {1}",
        (
            "What do {n} {a}s and {m} {b}s cost?",
            "I want {n} {a}s plus {m} {b}s. What do I owe?",
            "Total for {n} {a}s, {m} {b}s?",
            "Add up the price of {n} {a}s and {m} {b}s.",
        ),
        ("How much are {n} {a}s and {m} {b}s together?", "I am buying {n} {a}s and {m} {b}s. What is the total?"),
    ),
    "change": Kind(
        (("price", "a"),),
        "{paid} - {n} * {0}",
        (
            "I pay {paid} for {n} {a}s. What is my change?",
            "I have {paid} and buy {n} {a}s. How much money is left?",
            "{n} {a}s, please. Here is {paid}. What do I get back?",
            "What is the change from {paid} for {n} {a}s?",
        ),
        ("I hand over {paid} for {n} {a}s. How much change do I get?", "I buy {n} {a}s with {paid}. My change?"),
    ),
    "order": Kind(
        (("price", "a"),),
        "{n} * {0}",
        ("What does order {id} cost?", "Total for order {id}?", "Bill order {id}.", "What do I owe on order {id}?"),
        ("How much is order {id} in total?", "Tell me the price of order {id}."),
        by_order=True,
    ),
}


class Shop(Environment):
    """Each task has prices and stock of its own. Held-out tasks have other items, phrasings and values."""

    needs_sandbox = "python"

    def __init__(self, train_size: int = 4096, test_size: int = 128, renamed_share: float = 0.15) -> None:
        self._sizes = {"train": train_size, "test": test_size}
        self._renamed_share = renamed_share

    def tasks(self, split: Split) -> Sequence[Task]:
        return [self._task(split, number) for number in range(self._sizes[split])]

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        shop = session.task.data

        def look_up(table: str, item: str) -> int:
            if item in shop["renamed"]:
                raise ToolError(f"Now listed as: {shop['renamed'][item]}")
            if item not in shop[table]:
                raise ToolError(f"No such item: {item}")
            return shop[table][item]

        async def price(item: str) -> int:
            """The price of one item."""
            return look_up("price", item)

        async def stock(item: str) -> int:
            """How many are in stock."""
            return look_up("stock", item)

        async def order(id: int) -> dict[str, Any]:
            """What was ordered."""
            if id != shop["words"]["id"]:
                raise ToolError(f"No such order: {id}")
            return {"item": shop["words"]["a"], "count": shop["words"]["n"]}

        return [price, stock, order, *python_tools(session)]

    async def score(self, session: Session, trajectory: Trajectory) -> Score:
        return Score.of("correct", sole_answer(trajectory) == session.task.answer)

    def script(self, task: Task, random: Random) -> Script:
        kind, words = KINDS[task.data["kind"]], task.data["words"]
        if kind.by_order:
            (result,) = yield _turn([("order", {"id": words["id"]})])
            ordered = json.loads(result.content)
            words = {"a": ordered["item"], "n": ordered["count"]}
        values = yield from _look_up([(tool, words[item]) for tool, item in kind.lookups])
        answer = values[0]
        if kind.formula:
            (result,) = yield _turn([("python", {"code": kind.formula.format(*values, **words)})])
            answer = result.content.strip()
        yield Message("assistant", f"\\boxed{{{answer}}}")

    def _task(self, split: Split, number: int) -> Task:
        task_id = f"shop-{split}-{number}"
        random = Random(task_id)
        name, kind = list(KINDS.items())[number % len(KINDS)]
        first, second, new_name = random.sample(ITEMS[split], 3)
        words = {"a": first, "b": second, "n": random.randint(2, 9), "m": random.randint(2, 9)}
        words |= {"paid": random.randrange(900, 1000, 10), "id": random.randint(100, 999)}
        renamed = {first: new_name} if random.random() < self._renamed_share else {}
        listed = [renamed.get(first, first), second]
        shop = {table: {item: random.randint(11, 99) for item in listed} for table in ("price", "stock")}
        values = [shop[tool][renamed.get(words[item], words[item])] for tool, item in kind.lookups]
        # The formulas are the constants above, filled with integers.
        answer = eval(kind.formula.format(*values, **words)) if kind.formula else values[0]
        question = random.choice(getattr(kind, split)).format(**words)
        return Task(task_id, question, str(answer), shop | {"kind": name, "words": words, "renamed": renamed})


def _turn(calls: list[tuple[str, dict[str, Any]]], reasoning: str | None = None) -> Message:
    tool_calls = tuple(ToolCall(name, arguments, str(place)) for place, (name, arguments) in enumerate(calls))
    return Message("assistant", reasoning=reasoning, tool_calls=tool_calls)


def _look_up(lookups: list[tuple[str, str]]) -> Generator[Message, list[Message], list[str]]:
    """Make the lookups in one turn, and repeat those that failed under the name that the error gave."""
    results = yield _turn([(tool, {"item": item}) for tool, item in lookups])
    failed = {place: result.content.rpartition(" ")[2] for place, result in enumerate(results) if result.is_error}
    if failed:
        retried = yield _turn([(lookups[place][0], {"item": name}) for place, name in failed.items()], "Renamed.")
        results = [retried.pop(0) if result.is_error else result for result in results]
    return [result.content for result in results]
