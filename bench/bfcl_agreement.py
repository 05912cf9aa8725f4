"""How often tooltune's BFCL verdicts equal the official checker's, on right and subtly wrong calls.

uv pip install --no-deps --target /tmp/bfcl bfcl-eval==2026.3.23
python bench/bfcl_agreement.py /tmp/bfcl
"""

import argparse
import asyncio
import json
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import Any

from tooltune.data.conversion import write_rows
from tooltune.data.files import read_rows
from tooltune.eval.benchmark import BenchmarkOptions
from tooltune.eval.bfcl import Bfcl
from tooltune.eval.predictions import score_predictions
from tooltune.eval.results import rows_of

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.bfcl_calls import reference_calls

Calls = list[dict[str, Any]]
CATEGORIES = ("simple", "multiple", "parallel", "parallel_multiple")


def near(value: Any, random: Random) -> Any:
    """A small change, which BFCL may or may not forgive."""
    match value:
        case bool():
            options = [not value, int(value), str(value)]
        case int() | float():
            options = [value + 1, -value, float(value), int(value), str(value), [value], value + 0.001, bool(value)]
        case str():
            options = [
                value.upper(),
                value.replace(" ", "_"),
                f"{value}.",
                f"{value}s",
                f"({value})",
                value[1:],
                [value],
            ]
        case list() if value:
            place = random.randrange(len(value))
            inner = [*value[:place], near(value[place], random), *value[place + 1 :]]
            options = [inner, inner, inner, value[::-1], value[:-1], value + value[:1], value[0], str(value), []]
        case dict() if value:
            key = random.choice(list(value))
            without = {name: item for name, item in value.items() if name != key}
            options = [value | {key: near(value[key], random)}, without, value | {"extra": 1}, json.dumps(value), {}]
        case _:
            options = [0]
    return random.choice([*options, None, ""])


def altered(calls: Calls, random: Random, schemas: list[dict[str, Any]]) -> tuple[str, Calls]:
    calls = deepcopy(calls)
    call, other = random.choice(calls), random.choice(calls)
    arguments = call["arguments"]
    key = random.choice(list(arguments) or ["none"])
    kind = random.choice(["right", "order", "value", "value", "value", "omit", "add", "name", "count", "swap"])
    if kind == "order":
        random.shuffle(calls)
    elif kind == "value":
        arguments[key] = near(arguments.get(key), random)
    elif kind == "omit":
        arguments.pop(key, None)
    elif kind == "add":
        declared = [name for schema in schemas for name in schema["parameters"]["properties"]]
        arguments.setdefault(random.choice([*declared, "extra"]), random.choice([1, "x", "", None, True, []]))
    elif kind == "name":
        call["name"] = random.choice([call["name"].replace(".", "_"), call["name"].upper(), schemas[-1]["name"]])
    elif kind == "count":
        calls = random.choice([calls[1:], [*calls, call], [call] * len(calls)])
    elif kind == "swap" and key in arguments and key in other["arguments"]:
        arguments[key], other["arguments"][key] = other["arguments"][key], arguments[key]
    return kind, calls


def official_checker(package: Path) -> Callable[..., dict[str, Any]]:
    sys.path.append(str(package))
    # The table of models imports every vendor's client, and the checker only asks it whether names keep their dots.
    table = defaultdict(lambda: SimpleNamespace(underscore_to_dot=False))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=table)
    from bfcl_eval.constants.enums import Language
    from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker

    return lambda functions, calls, truth, category: ast_checker(
        functions, [{call["name"]: call["arguments"]} for call in calls], truth, Language.PYTHON, category, "any"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, help="the folder that bfcl-eval is installed in")
    parser.add_argument("--per-task", type=int, default=20)
    options = parser.parse_args()
    check, data, random = official_checker(options.package), options.package / "bfcl_eval" / "data", Random(0)
    files = [data / f"BFCL_v4_{category.replace('simple', 'simple_python')}.json" for category in CATEGORIES]
    functions = {row.data["id"]: row.data["function"] for file in files for row in read_rows(file)}
    keys = (file.parent / "possible_answer" / file.name for file in files)
    truths = {row.data["id"]: row.data["ground_truth"] for file in keys for row in read_rows(file)}
    benchmark, cases = Bfcl(BenchmarkOptions(str(data)), CATEGORIES), {}
    for task in benchmark.tasks("test"):
        for sample in range(options.per_task):
            cases[task.id, sample] = altered(reference_calls(task, random.choice), random, functions[task.id])
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        predictions, folder = Path(scratch, "predictions.jsonl"), Path(scratch, "scored")
        write_rows(predictions, ({"id": task, "tool_calls": calls} for (task, _), (_, calls) in cases.items()))
        asyncio.run(score_predictions(benchmark, "bfcl", str(predictions), folder))
        for row in rows_of(folder):
            task = row["task_id"]
            kind, calls = cases[task, row["sample"]]
            try:
                theirs = check(functions[task], calls, truths[task], row["group"])["valid"]
            except (AttributeError, KeyError, TypeError):
                counts["the official checker raised an error"] += 1
                continue
            counts["accepted by the official checker"] += theirs
            counts["agreed"] += theirs == row["success"]
            if theirs != row["success"]:
                print(f"{task} ({kind}): official {theirs}, tooltune {row['success']}: {json.dumps(calls):.300}")
    print(f"{len(cases)} predictions on {len(functions)} tasks: {dict(counts)}")
    print(f"Agreement: {counts['agreed'] / len(cases):.3%}")


if __name__ == "__main__":
    main()
