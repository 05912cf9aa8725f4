"""A talkative tiny model, a small environment and data, and runs that are disturbed at a chosen moment."""

import json
import os
import re
import shutil
import sys

from tooltune.data.errors import UserError
from tooltune.data.trajectory import Message
from tooltune.rollout.environment import Environment, Score, Task
from tooltune.rollout.errors import Outage

CHATTER = "support.training:Chatter"
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]


class Chatter(Environment):
    """Two turns, scored by the length of the last, so that a random model's rewards vary."""

    def __init__(self, constant_below: int = 0, outages_below: int = 0, failing_rank: str = "", tests: int = 4):
        self.constant_below, self.outages_below, self.failing_rank = constant_below, outages_below, failing_rank
        self.sizes = {"train": 8, "test": tests}

    def tasks(self, split):
        return [Task(f"{split}-{n}", f"Say something about {n}.", n) for n in range(self.sizes[split])]

    async def user_reply(self, session, trajectory):
        return "And then?" if sum(message.role == "user" for message in trajectory.messages) == 1 else None

    async def score(self, session, trajectory):
        sys.audit("score", session.task.id)
        if self.failing_rank == os.environ.get("RANK"):
            raise UserError("The verifier is broken here.")
        if session.task.answer < self.outages_below:
            raise Outage("The judge is down.")
        length = 0 if session.task.answer < self.constant_below else len(trajectory.messages[-1].content)
        return Score(length % 5 / 4, length % 5 > 1, {"length": length})

    def script(self, task, random):
        yield Message("assistant", "Well " * task.answer)
        yield Message("assistant", "So.")


def save_talker(folder, architecture="llama"):
    """A random model that often ends its turn."""
    from support.models import build_tiny_model, tiny_tokenizer

    model = build_tiny_model(architecture)
    model.lm_head.weight.data[tiny_tokenizer().eos_token_id] *= 6
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def changed_model(model, folder, change):
    """A copy, with `change` applied to the mapping of its weights."""
    from safetensors.torch import load_file, save_file

    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def conversation(number, ending):
    call = {"id": "0", "type": "function", "function": {"name": "add", "arguments": {"n": number}}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Add {number}."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "0", "content": "ok"},
        {"role": "assistant", "content": ending},
    ]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def write_trajectories(file, count=10):
    return write_rows(
        file, [{"messages": conversation(n, "done " * n * n + "."), "tools": TOOLS} for n in range(count)]
    )


def write_pairs(file, count=6):
    rows = [{"chosen": conversation(n, "Done. " * n + "Yes."), "rejected": conversation(n, "No")} for n in range(count)]
    return write_rows(file, [row | {"tools": TOOLS} for row in rows])


def run(keys, resume=False):
    from tooltune.train.recipe import build_recipe
    from tooltune.train.run import train

    return train(build_recipe(json.loads(json.dumps(keys, default=str))), resume=resume)


def main(arguments):
    """The command line, in this process. Only a failure raises SystemExit."""
    from tooltune import cli

    try:
        cli.main(arguments)
    except SystemExit as ending:
        if ending.code:
            raise


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def column(folder, name):
    return [row[name] for row in metrics(folder) if name in row]


def adapter_weights(folder):
    from safetensors.torch import load_file

    return load_file(folder / "adapter_model.safetensors")


def distance(first, second):
    """The largest difference between two adapters."""
    first, second = adapter_weights(first), adapter_weights(second)
    assert {name: weight.shape for name, weight in first.items()} == {n: w.shape for n, w in second.items()}
    return max((first[name] - second[name]).abs().max().item() for name in first)


def when(pattern, action, count=1):
    """Call `action` just before the `count`th audited event that matches, such as 'open .*/trainer_state.json'."""

    def hook(event, arguments):
        nonlocal count
        if count > 0 and event in ("open", "os.rename", "os.remove", "score"):
            count -= bool(re.search(pattern, f"{event} {arguments[0]}"))
            if not count:
                action()

    sys.addaudithook(hook)
