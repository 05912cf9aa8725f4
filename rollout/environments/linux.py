"""Chores in a Linux folder, checked on the files that are left."""

from collections.abc import Sequence
from random import Random

from ...data.trajectory import Message
from ..environment import Script, Session, Task
from ..rewards.final_state import FinalState
from ..tool import ToolLike
from ..tools.linux import linux_tools
from .generated import Generated, calling, solution_of

WORDS = ("amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heron", "islet", "jetty", "kelp", "larch")
KINDS = ("log", "tmp", "bak", "txt", "dat")
Files = dict[str, str]


def _lines(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _task(request: str, solution: str, files: Files, written: Files, removed: Sequence[str] = ()) -> Task:
    data = {"solution": solution, "expected_files": written, "removed_files": list(removed)}
    prompt = f"{request} Work in the current folder, and leave everything else in it as it is."
    return Task("", prompt, data=data, files={path: text.encode() for path, text in files.items()})


def _clutter(random: Random, kind: str, folders: Sequence[str]) -> Files:
    """Files of this kind and of others."""
    others = [other for other in KINDS if other != kind]
    kinds = [kind] * random.randint(2, 3) + random.choices(others, k=3)
    named = zip(random.sample(WORDS, len(kinds)), kinds, strict=True)
    return {f"{random.choice(folders)}{name}.{kind}": _lines(random.sample(WORDS, 3)) for name, kind in named}


def move(random: Random) -> Task:
    kind, folder = random.choice(KINDS), random.choice(("archive", "old", "sorted"))
    files = _clutter(random, kind, [""])
    moved = [path for path in files if path.endswith(kind)]
    request, solution = (
        f"Move every .{kind} file into a new folder, {folder}.",
        f"mkdir {folder} && mv *.{kind} {folder}",
    )
    return _task(request, solution, files, {f"{folder}/{path}": files[path] for path in moved}, moved)


def delete(random: Random) -> Task:
    kind = random.choice(KINDS)
    files = _clutter(random, kind, ["", "work/", "work/drafts/"])
    request, solution = f"Delete every .{kind} file, in subfolders too.", f"find . -name '*.{kind}' -delete"
    return _task(request, solution, files, {}, [path for path in files if path.endswith(kind)])


def count(random: Random) -> Task:
    levels, name = ("INFO", "WARNING", "ERROR"), random.choice(WORDS)
    level = random.choice(levels)
    logged = [level, *random.choices(levels, k=random.randint(20, 200))]
    files = {f"{name}.log": _lines([f"{one} {random.choice(WORDS)}" for one in logged])}
    request = f"Write the number of {level} lines in {name}.log to count.txt, with nothing else."
    return _task(request, f"grep -c {level} {name}.log > count.txt", files, {"count.txt": f"{logged.count(level)}\n"})


def deduplicate(random: Random) -> Task:
    source, target = (f"{name}.txt" for name in random.sample(WORDS, 2))
    words = random.choices(WORDS, k=15)
    request = f"Write the distinct lines of {source} to {target}, in alphabetical order."
    return _task(request, f"sort -u {source} > {target}", {source: _lines(words)}, {target: _lines(sorted(set(words)))})


def configure(random: Random) -> Task:
    name, *keys = random.sample(WORDS, 6)
    before = {key: random.randint(1, 499) for key in keys}
    key, value = random.choice(keys), random.randint(500, 999)
    old, new = (
        _lines([f"{one}={set_to}" for one, set_to in values.items()]) for values in (before, before | {key: value})
    )
    request, solution = f"Set {key} to {value} in {name}.conf.", f"sed -i 's/^{key}=.*/{key}={value}/' {name}.conf"
    return _task(request, solution, {f"{name}.conf": old}, {f"{name}.conf": new})


class LinuxChores(Generated):
    needs_sandbox = "shell"
    verifier, component = FinalState(), "final_state"

    def generate(self, random: Random) -> Task:
        return random.choice((move, delete, count, deduplicate, configure))(random)

    async def tools(self, session: Session) -> Sequence[ToolLike]:
        return linux_tools(session)

    def script(self, task: Task, random: Random) -> Script:
        yield calling("execute_command", command="ls -R")
        yield calling("execute_command", command=solution_of(task))
        yield Message("assistant", "That is done.")
